"""Detectors compared at a matched false-positive rate."""

import dataclasses
import inspect
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxcp.backend.entry import entry_point
from jaxcp.backend.snapshots import Reader
from jaxcp.base import checks, tables
from jaxcp.base.callables import HostKey
from jaxcp.base.random import as_threefry
from jaxcp.noise import Noise
from jaxcp.simulation import rates, scoring, tallies
from jaxcp.simulation.calibration import block_size, check_enough_nulls
from jaxcp.simulation.checkpoint import Totals
from jaxcp.simulation.runner import run_stages
from jaxcp.simulation.stages import Absorb, Chunking, Stage, check_reps
from jaxcp.simulation.trials import Detector, Verdict, simulate_chunk

_CALIBRATION, _EVALUATION = 0, 1  # two independent streams of draws


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(tables.Tabular):
    """Error rates for each noise, length and detector. Standard errors include the threshold's."""

    rows: list[tables.Row]
    """`noise`, `n`, `detector`; `threshold`, `fpr`, `power` and `power_anywhere`, each with an `_se`; and
    `num_invalid`, the scored series that the detector could not judge. The rates leave those out."""
    differences: list[tables.Row]
    """For each pair in a cell, `detector` minus `baseline` in the three rates, with paired `_se`s."""

    def _table(self) -> tuple[list[tables.Row], None]:
        return self.rows, None


class Uncalibrated(NamedTuple):
    """What `uncalibrated` returns."""

    detector: Detector


def uncalibrated(detector: Detector) -> Uncalibrated:
    """Mark a detector for `compare` to score by its own `.detected`, with no threshold set for it."""
    return Uncalibrated(detector)


@entry_point
def compare(
    key: Array,
    detectors: Mapping[str, Detector | Uncalibrated],
    noises: Mapping[str, Noise],
    lengths: Sequence[int],
    *,
    shift: float | None = 1.0,
    from_end: int = 15,
    tolerance: int = 8,
    alpha: float = 0.05,
    num_reps: int = 10_000,
    num_nulls: int | None = None,
    null_noise: Noise | None = None,
    pad_to: Sequence[int] = (),
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Comparison:
    """Set each detector's threshold to the same false-positive rate, then measure its power.

    All detectors see the same series, and each shifted series is a fresh null with the shift added.

    Args:
        key: A random key.
        detectors: Name -> a function `(y)` or `(key, y)` whose result has `.statistic` and `.location`.
            Wrap one in `uncalibrated` to score its own `.detected`.
        noises: Name -> a function `(key, shape)`.
        lengths: The lengths of the series.
        shift: The size of the change, in noise sd. None measures false positives only.
        from_end: How many points the change affects.
        tolerance: `power` counts detections within this many points; `power_anywhere` counts all.
        alpha: The false-positive rate to match.
        num_reps: Fresh null series, and shifted ones, in each cell.
        num_nulls: Null series behind each threshold; `num_reps` by default.
        null_noise: Set all thresholds on this noise, not on each noise itself.
        pad_to: Pad each series with NaN to the smallest of these lengths that holds it, so that lengths
            share a compiled program. The detectors must skip NaN, as the built-in ones do.
        chunk_size: About how many series are in flight at once; on a GPU, no more than its memory holds.
            It never changes the draws.
        mesh: The devices to use; all by default.
        checkpoint: A file to save progress to, and to resume from if it exists. A larger `num_reps`
            extends it. A larger `num_nulls` moves the thresholds, so the run then starts again.
        progress: Show a bar on standard error once the run has taken two seconds.
    """
    key = checks.as_key(key)
    functions, is_calibrated = _unwrap(detectors, noises, null_noise)
    lengths = _checked_lengths(lengths, shift, from_end, tolerance)
    num_nulls = num_reps if num_nulls is None else num_nulls
    checks.PROBABILITY.check_scalar(alpha=alpha)
    check_reps(num_reps=num_reps, num_nulls=num_nulls)
    if is_calibrated.any():
        check_enough_nulls(alpha, num_nulls=num_nulls)

    names = {name: bool(flag) for name, flag in zip(detectors, is_calibrated)}
    host_key, chunking = HostKey.of(key), Chunking.checked(mesh, chunk_size)
    settings = {
        "kind": "compare",
        "key": host_key.data,
        "detectors": names,
        "noises": dict(noises),
        "lengths": lengths,
        "shift": shift,
        "from_end": from_end,
        "tolerance": tolerance,
        "alpha": alpha,
        "num_reps": int(num_reps),
        "num_nulls": int(num_nulls),
        "null_noise": null_noise,
        "pad_to": list(pad_to),
    }
    plan = _Plan(host_key, functions, names, shift, from_end, tolerance, alpha, pad_to)
    cells = []
    null_stages: dict[tuple[str | None, int], int] = {}
    for (noise_name, noise), n in itertools.product(noises.items(), lengths):
        cell = {"noise": noise_name, "n": n}
        source = noise_name if null_noise is None else None, n
        if is_calibrated.any() and source not in null_stages:
            null_stages[source] = plan.add_nulls(cell, noise if null_noise is None else null_noise, num_nulls)
        null_stage = null_stages.get(source)
        cells.append((cell, null_stage, plan.add_scoring(cell, noise, num_reps, null_stage)))

    restart_on = "num_nulls" if null_stages else None
    totals = run_stages(
        plan.stages, chunking, checkpoint, settings, show_progress=progress, restart_on=restart_on
    )
    result = Comparison([], [])
    for cell, null_stage, scoring_stage in cells:
        _report(result, cell, list(names), plan.thresholds(totals, null_stage), totals[scoring_stage])
    return result


@dataclasses.dataclass
class _Plan:
    """The stages of a comparison. Adding one gives its index."""

    key: HostKey
    verdicts: list[Verdict]
    is_calibrated: dict[str, bool]
    shift: float | None
    from_end: int
    tolerance: int
    alpha: float
    pad_to: Sequence[int]
    stages: list[Stage] = dataclasses.field(default_factory=list)
    reader: Reader = dataclasses.field(default_factory=Reader)
    known: dict[int, tuple[Totals, rates.Thresholds]] = dataclasses.field(default_factory=dict)

    def add_nulls(self, cell: tables.Row, noise: Noise, count: int) -> int:
        keep_tail = partial(rates.absorb_tail, self.alpha, count)

        def tally(_: list[Totals], own: Totals) -> tallies.Tally:
            return tallies.Tail(rates.tail_size(self.alpha, count), own)

        return self._add(cell, noise, count, _CALIBRATION, None, lambda _: keep_tail, tally)

    def add_scoring(self, cell: tables.Row, noise: Noise, count: int, null_stage: int | None) -> int:
        names = list(self.is_calibrated)

        def rule(totals: list[Totals]) -> scoring.Rule:
            levels = self.thresholds(totals, null_stage).levels
            return scoring.Rule(self._calibrated_mask, levels, cell["n"] - self.from_end, self.tolerance)

        def absorber(totals: list[Totals]) -> Absorb:
            return partial(scoring.absorb, names, rule(totals))

        def tally(totals: list[Totals], own: Totals) -> tallies.Tally:
            return tallies.Summed(scoring.score, partial(scoring.merge, names), own, rule(totals))

        return self._add(cell, noise, count, _EVALUATION, self.shift, absorber, tally)

    def thresholds(self, totals: list[Totals], null_stage: int | None) -> rates.Thresholds:
        if null_stage is None:
            return rates.Thresholds.unset(len(self.verdicts))
        tails = totals[null_stage]
        # Reading them off sorts the tails, so it is done once.
        if null_stage not in self.known or self.known[null_stage][0] is not tails:
            self.known[null_stage] = tails, rates.thresholds_from(tails, self.alpha, self._calibrated_mask)
        return self.known[null_stage][1]

    @property
    def _calibrated_mask(self) -> np.ndarray:
        return np.array(list(self.is_calibrated.values()))

    def _add(
        self,
        cell: tables.Row,
        noise: Noise,
        count: int,
        stream: int,
        shift: float | None,
        absorber: Callable[[list[Totals]], Absorb],
        tally: Callable[[list[Totals], Totals], tallies.Tally],
    ) -> int:
        n, key = cell["n"], as_threefry(self.key.key)  # noises and detectors are handed keys of that kind
        width = min((padded for padded in self.pad_to if padded >= n), default=n)
        source = self.reader.snapshot(noise, key, (block_size(width), width))
        verdicts = [self.reader.snapshot(verdict, key, np.zeros(width)) for verdict in self.verdicts]
        onset = n - self.from_end
        simulate = partial(simulate_chunk, self.key, verdicts, n, width, onset, source, stream, shift)
        self.stages.append(
            Stage(cell, [source, *verdicts], count, block_size(width), simulate, absorber, tally)
        )
        return len(self.stages) - 1


def _unwrap(
    detectors: Mapping[str, Detector | Uncalibrated], noises: Mapping[str, Noise], null_noise: Noise | None
) -> tuple[list[Verdict], np.ndarray]:
    for name, functions in (("detectors", detectors), ("noises", noises)):
        if not isinstance(functions, Mapping) or not functions:
            raise ValueError(f"{name} must be a dict from names to functions, with at least one entry")
    bare = {name: d.detector if isinstance(d, Uncalibrated) else d for name, d in detectors.items()}
    checks.check_callable("(y) or (key, y)", **{f"detectors[{name!r}]": d for name, d in bare.items()})
    checks.check_noise(**{f"noises[{name!r}]": noise for name, noise in noises.items()})
    if null_noise is not None:
        checks.check_noise(null_noise=null_noise)
    is_calibrated = np.array([not isinstance(d, Uncalibrated) for d in detectors.values()])
    return [Verdict(detector, _takes_key(detector)) for detector in bare.values()], is_calibrated


def _takes_key(detector: Detector) -> bool:
    parameters = inspect.signature(detector).parameters.values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) == 2


def _checked_lengths(lengths: Sequence[int], shift: float | None, from_end: int, tolerance: int) -> list[int]:
    if np.ndim(lengths) != 1 or not len(lengths):
        raise ValueError(f"lengths must be a list of at least one series length, got {lengths!r}")
    lengths = np.asarray(lengths).tolist()
    checks.check_static_count(from_end=from_end)
    checks.check_static_count(minimum=0, tolerance=tolerance)
    for n in lengths:
        checks.check_static_count(lengths=n)
    if shift is not None:
        checks.FINITE.check_scalar(shift=shift)
        if from_end >= min(lengths):
            raise ValueError(
                f"from_end must be less than the shortest of lengths, {min(lengths)}; got {from_end}"
            )
    return lengths


def _report(
    result: Comparison, cell: tables.Row, names: list[str], thresholds: rates.Thresholds, totals: Totals
) -> None:
    size = len(names)
    unmeasured = np.full(size, np.nan), np.zeros((size, size))
    estimates = {
        metric: rates.rates_from(totals, metric, thresholds) if f"{metric}/hits" in totals else unmeasured
        for metric in rates.METRICS
    }

    def contrast(indices: list[int], weights: list[int]) -> tables.Row:
        row = {}
        for metric, (rate, covariance) in estimates.items():
            variance = weights @ covariance[np.ix_(indices, indices)] @ weights
            row[metric] = float(rate[indices] @ weights)
            row[f"{metric}_se"] = np.nan if np.isnan(row[metric]) else float(np.sqrt(max(variance, 0)))
        return row

    for i, name in enumerate(names):
        threshold = {
            "threshold": float(thresholds.levels[1, i]),
            "threshold_se": float(thresholds.std_error[i]),
        }
        invalid = {"num_invalid": int(totals["num_invalid"][i])}
        result.rows.append({**cell, "detector": name, **threshold, **contrast([i], [1]), **invalid})
    for i, j in itertools.combinations(range(size), 2):
        result.differences.append(
            {**cell, "detector": names[i], "baseline": names[j], **contrast([i, j], [1, -1])}
        )
