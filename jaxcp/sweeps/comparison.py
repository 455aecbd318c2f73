"""Detectors compared at a matched false-positive rate."""

import dataclasses
import inspect
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxcp import tables
from jaxcp.calibration import block_size, check_enough_nulls
from jaxcp.core import checks
from jaxcp.core.callables import HostKey, Traceable
from jaxcp.noise import Noise
from jaxcp.sweeps import rates
from jaxcp.sweeps.checkpoint import Checkpoint, Totals
from jaxcp.sweeps.runner import Outcomes, Runner, Stage, check_reps
from jaxcp.sweeps.simulation import simulate_chunk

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


class _Uncalibrated(NamedTuple):
    detector: Callable[..., Any]


def uncalibrated(detector: Callable[..., Any]) -> Any:
    """Mark a detector for `compare` to score by its own `.detected`, with no threshold set for it."""
    return _Uncalibrated(detector)


def compare(
    key: Array,
    detectors: Mapping[str, Any],
    noises: Mapping[str, Noise],
    lengths: Iterable[int],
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
        chunk_size: About how many series are in flight at once. It never changes the draws.
        mesh: The devices to use; all by default.
        checkpoint: A file to save progress to, and to resume from if it exists.
        progress: Show a bar on standard error once the run has taken two seconds.
    """
    host_key = HostKey.of(checks.as_key(key))
    functions, is_calibrated = _unwrap(detectors, noises, null_noise)
    lengths = _checked_lengths(lengths, shift, from_end, tolerance)
    num_nulls = num_reps if num_nulls is None else num_nulls
    checks.PROBABILITY.check_scalar(alpha=alpha)
    check_reps(num_reps=num_reps, num_nulls=num_nulls)
    if is_calibrated.any():
        check_enough_nulls(alpha, num_nulls=num_nulls)

    names = {name: bool(flag) for name, flag in zip(detectors, is_calibrated)}
    settings = {"kind": "compare", "key": host_key.data, "detectors": names, "noises": dict(noises)}
    settings |= {
        "lengths": lengths,
        "shift": shift,
        "from_end": from_end,
        "tolerance": tolerance,
        "alpha": alpha,
    }
    settings |= {
        "num_reps": num_reps,
        "num_nulls": num_nulls,
        "null_noise": null_noise,
        "pad_to": list(pad_to),
    }
    nulls_per_length = num_nulls * int(is_calibrated.any()) * (len(noises) if null_noise is None else 1)
    total_reps = len(lengths) * (nulls_per_length + len(noises) * num_reps)

    result = Comparison([], [])
    with Runner(mesh, chunk_size, Checkpoint(checkpoint, settings), total_reps, progress) as runner:
        thresholds_by_source: dict[tuple[str | None, int], rates.Thresholds] = {}
        for (noise_name, noise), n in itertools.product(noises.items(), lengths):
            width = min((padded for padded in pad_to if padded >= n), default=n)
            simulate = partial(simulate_chunk, runner.mesh, host_key, functions, n, width, n - from_end)
            source = noise_name if null_noise is None else None, n
            if not is_calibrated.any():
                thresholds_by_source[source] = rates.Thresholds.unset(len(names))
            elif source not in thresholds_by_source:
                nulls = partial(simulate, noise if null_noise is None else null_noise, _CALIBRATION, None)
                keep_tail = partial(rates.absorb_tail, alpha, num_nulls)
                tails = runner.run(Stage(num_nulls, block_size(width), nulls, keep_tail))
                thresholds_by_source[source] = rates.thresholds_from(tails, alpha, is_calibrated)
            thresholds = thresholds_by_source[source]
            score = partial(_absorb_scores, names, thresholds, n - from_end, tolerance)
            scored = Stage(num_reps, block_size(width), partial(simulate, noise, _EVALUATION, shift), score)
            _report(result, {"noise": noise_name, "n": n}, list(names), thresholds, runner.run(scored))
    return result


def _unwrap(detectors: Any, noises: Any, null_noise: Any) -> tuple[Traceable, np.ndarray]:
    for name, functions in (("detectors", detectors), ("noises", noises)):
        if not isinstance(functions, Mapping) or not functions:
            raise ValueError(f"{name} must be a dict from names to functions, with at least one entry")
    bare = {name: d.detector if isinstance(d, _Uncalibrated) else d for name, d in detectors.items()}
    checks.check_callable("(y) or (key, y)", **{f"detectors[{name!r}]": d for name, d in bare.items()})
    checks.check_noise(**{f"noises[{name!r}]": noise for name, noise in noises.items()})
    if null_noise is not None:
        checks.check_noise(null_noise=null_noise)
    is_calibrated = np.array([not isinstance(d, _Uncalibrated) for d in detectors.values()])
    return Traceable.of([(d, _takes_key(d)) for d in bare.values()]), is_calibrated


def _takes_key(detector: Callable[..., Any]) -> bool:
    parameters = inspect.signature(detector).parameters.values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) == 2


def _checked_lengths(lengths: Any, shift: float | None, from_end: int, tolerance: int) -> list[int]:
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


def _absorb_scores(
    is_calibrated: dict[str, bool],
    thresholds: rates.Thresholds,
    onset: int,
    tolerance: int,
    totals: Totals,
    outcomes: Outcomes,
    _first: int,
) -> None:
    calibrated = np.array(list(is_calibrated.values()))
    for name in np.array(list(is_calibrated))[~calibrated & (outcomes["detected"][0] < 0)]:
        raise ValueError(f"detectors[{str(name)!r}] is uncalibrated, so its result must have .detected")
    usable = ~calibrated | ~np.isnan(thresholds.levels[1])

    def fires(prefix: str) -> tuple[np.ndarray, np.ndarray]:
        above = outcomes[prefix + "statistic"] > thresholds.levels[:, None]
        valid = outcomes[prefix + "valid"] & usable
        totals["num_invalid"] = totals.get("num_invalid", 0) + (~valid).sum(0)
        return np.where(calibrated, above, outcomes[prefix + "detected"] > 0), valid

    rates.count_hits(totals, "fpr", *fires(""))
    if "shifted valid" in outcomes:
        hits, valid = fires("shifted ")
        location = outcomes["shifted location"]
        is_near = (abs(location - onset) <= tolerance) & (location >= 0)
        # A detector that gives no locations has no `power`, rather than a power of zero.
        rates.count_hits(totals, "power", hits & is_near, valid & (location >= 0).any(0))
        rates.count_hits(totals, "power_anywhere", hits, valid)


def _report(
    result: Comparison, cell: tables.Row, names: list[str], thresholds: rates.Thresholds, totals: Totals
) -> None:
    size = len(names)
    unmeasured = np.full(size, np.nan), np.zeros((size, size))
    estimates = {
        metric: rates.rates_from(totals, metric, thresholds) if f"{metric}/hits" in totals else unmeasured
        for metric in ("fpr", "power", "power_anywhere")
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
