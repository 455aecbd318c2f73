"""Detectors compared at a matched false-positive rate."""

import dataclasses
import itertools
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Literal

import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxcp.backend.entry import entry_point
from jaxcp.base import checks, tables
from jaxcp.base.callables import HostKey
from jaxcp.noise import Noise
from jaxcp.simulation import rates
from jaxcp.simulation.alternatives import Alternative, Case, cases_of
from jaxcp.simulation.calibration import check_enough_nulls
from jaxcp.simulation.checkpoint import Totals
from jaxcp.simulation.detectors import Detector, Uncalibrated
from jaxcp.simulation.plan import Plan
from jaxcp.simulation.runner import run_stages
from jaxcp.simulation.stages import Chunking, check_reps

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_USUAL_SHIFT = 1.0


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(tables.Tabular):
    """Error rates for each noise, length, change and detector. Standard errors include the threshold's."""

    rows: list[tables.Row]
    """`noise`, `n`, `detector`; `threshold`, `fpr`, `power` and `power_anywhere`, each with an `_se`; and
    `num_invalid`, the scored series that the detector could not judge. The rates leave those out. A list of
    shifts adds `shift`. Alternatives add `alternative`, and the mean `f1` and `covering` with their `_se`s."""
    differences: list[tables.Row]
    """For each pair in a cell, `detector` minus `baseline` in each rate and score, with paired `_se`s."""

    def _table(self) -> tuple[list[tables.Row], None]:
        return self.rows, None

    def plot(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        metrics: str | Sequence[str] | None = None,
        x: str | None = None,
    ) -> "Figure":
        """Draw each detector's rates with 95% intervals, save to `path` if given, and return the figure.

        Args:
            path: A file, such as `power.pdf`.
            metrics: The rates or scores to draw. By default `power`; `power_anywhere` if a detector gives
                no locations, and `fpr` if nothing changed.
            x: `"shift"`, `"n"`, `"noise"` or `"alternative"`. The others that vary get panels.
        """
        from jaxcp.facade.plots.estimates import plot_comparison

        return plot_comparison(self.rows, path, metrics, x)


@entry_point
def compare(
    key: Array,
    detectors: Mapping[str, Detector | Uncalibrated],
    noises: Mapping[str, Noise],
    lengths: Sequence[int],
    *,
    shift: float | Sequence[float] | Literal["auto"] | None = "auto",
    alternatives: Mapping[str, Alternative] | None = None,
    num_channels: int | None = None,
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

    All detectors see the same series, and each changed series is made from a fresh null.

    Args:
        key: A random key.
        detectors: Name -> any of jaxcp's, with options bound by `functools.partial`; an online detector; or
            your own function `(y)` or `(key, y)`. That returns `.statistic` and `.location`, or takes a `penalty`
            and returns `.is_change`. Wrap one in `uncalibrated` to score its own decision.
        noises: Name -> a function `(key, shape)`.
        lengths: The lengths of the series.
        shift: The size of a step in noise sds, or a list of them. By default 1, unless there are
            `alternatives`. None measures false positives only.
        alternatives: Name -> a function `(y)` or `(key, y)` of one null series, which returns the changed series
            and the mask of its changes. Or one of `jaxcp.signals`, which runs at its own length alone.
        num_channels: Draw each series as `[num_channels, n]`. A shift moves all channels.
        from_end: How many points a shift affects.
        tolerance: `power` is the share of changes found within this many points, which is also the margin of
            `f1`. `power_anywhere` is the share of changed series with any detection.
        alpha: The false-positive rate to match.
        num_reps: Fresh null series, and changed ones, in each cell.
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
    _check_functions(detectors, noises, null_noise)
    lengths = _checked_lengths(lengths)
    if isinstance(shift, str):
        checks.check_choice(("auto",), shift=shift)
        shift = _USUAL_SHIFT if alternatives is None else None
    cases = cases_of(shift, alternatives, lengths)
    _check_placing(cases, lengths, from_end, tolerance)
    num_nulls = num_reps if num_nulls is None else num_nulls
    checks.PROBABILITY.check_scalar(alpha=alpha)
    check_reps(num_reps=num_reps, num_nulls=num_nulls)
    chunking = Chunking.checked(mesh, chunk_size)
    plan = Plan(HostKey.of(key), int(from_end), int(tolerance), alpha, pad_to, num_channels)
    plan.take(detectors, lengths[0])
    if plan.is_calibrated.any():
        check_enough_nulls(alpha, num_nulls=num_nulls)

    settings = {
        "kind": "compare",
        "key": plan.key.data,
        "detectors": dict(zip(detectors, plan.is_calibrated.tolist())),
        "noises": dict(noises),
        "lengths": lengths,
        "shift": shift if np.isscalar(shift) else np.asarray(shift).tolist(),
        "from_end": from_end,
        "tolerance": tolerance,
        "alpha": alpha,
        "num_reps": int(num_reps),
        "num_nulls": int(num_nulls),
        "null_noise": null_noise,
        "pad_to": list(pad_to),
    }
    settings |= {} if alternatives is None else {"alternatives": list(alternatives)}
    settings |= {} if num_channels is None else {"num_channels": int(num_channels)}

    cells = []
    null_stages: dict[tuple[str | None, int], int] = {}
    for (noise_name, noise), n in itertools.product(noises.items(), lengths):
        cell = {"noise": noise_name, "n": n}
        source = noise_name if null_noise is None else None, n
        if plan.is_calibrated.any() and source not in null_stages:
            null_stages[source] = plan.add_nulls(cell, noise if null_noise is None else null_noise, num_nulls)
        null_stage = null_stages.get(source)
        add_scoring = partial(plan.add_scoring, cell, noise, num_reps, null_stage)
        unchanged = [add_scoring(Case({}, None))] if cases[0].labels else []
        for case in (case for case in cases if case.suits(n)):
            cells.append((cell | case.labels, null_stage, [*unchanged, add_scoring(case)]))

    restart_on = "num_nulls" if null_stages else None
    totals = run_stages(
        plan.stages, chunking, checkpoint, settings, show_progress=progress, restart_on=restart_on
    )
    result, metrics = Comparison([], []), rates.RATES if alternatives is None else rates.METRICS
    for cell, null_stage, scoring_stages in cells:
        counts: Totals = {}
        for stage in scoring_stages:
            rates.add_counts(counts, totals[stage])
        _report(result, cell, list(detectors), metrics, plan.thresholds(totals, null_stage), counts)
    return result


def _check_functions(detectors: object, noises: Mapping[str, Noise], null_noise: Noise | None) -> None:
    for name, functions in (("detectors", detectors), ("noises", noises)):
        if not isinstance(functions, Mapping) or not functions:
            raise ValueError(f"{name} must be a dict from names to functions, with at least one entry")
    checks.check_noise(**{f"noises[{name!r}]": noise for name, noise in noises.items()})
    if null_noise is not None:
        checks.check_noise(null_noise=null_noise)


def _checked_lengths(lengths: Sequence[int]) -> list[int]:
    if np.ndim(lengths) != 1 or not len(lengths):
        raise ValueError(f"lengths must be a list of at least one series length, got {lengths!r}")
    lengths = np.asarray(lengths).tolist()
    for n in lengths:
        checks.check_static_count(lengths=n)
    return lengths


def _check_placing(cases: list[Case], lengths: list[int], from_end: int, tolerance: int) -> None:
    checks.check_static_count(from_end=from_end)
    checks.check_static_count(minimum=0, tolerance=tolerance)
    if from_end >= min(lengths) and any(isinstance(case.change, float) for case in cases):
        raise ValueError(
            f"from_end must be less than the shortest of lengths, {min(lengths)}; got {from_end}"
        )


def _report(
    result: Comparison,
    cell: tables.Row,
    names: list[str],
    metrics: Sequence[str],
    thresholds: rates.Thresholds,
    totals: Totals,
) -> None:
    size = len(names)
    unmeasured = np.full(size, np.nan), np.zeros((size, size))
    estimates = {
        metric: rates.rates_from(totals, metric, thresholds) if f"{metric}/hits" in totals else unmeasured
        for metric in metrics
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
