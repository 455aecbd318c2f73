"""Read the results off a checkpoint, without the functions that made it."""

import ast
import contextlib
import dataclasses
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxcp.base import tables
from jaxcp.simulation import checkpoint, moments, rates
from jaxcp.simulation.checkpoint import Totals


class Estimate(NamedTuple):
    """A mean, rate or threshold."""

    value: float
    std_error: float


@dataclasses.dataclass(frozen=True, repr=False)
class SavedRun(tables.Tabular):
    """What a checkpoint holds so far."""

    rows: list[tables.Row]
    """`stage`, `cell`, `done`, `metric`, `value` and `std_error`; for `compare` also `detector`, and for an
    array `index`. A rate's error leaves out the threshold's. Files of version 1 name no cell:
    their stages come in the grid's order."""
    settings: dict[str, str]
    """The arguments of the run, as text."""

    def _table(self) -> tuple[list[tables.Row], list[str] | None]:
        return self.rows, list(max(self.rows, key=len, default=())) or None


def read_checkpoint(path: str | os.PathLike[str]) -> SavedRun:
    """The results in a checkpoint of `sweep` or `compare`: finished, still running, or refused for resuming."""
    contents = checkpoint.read(Path(path))
    is_comparison = "detectors" in contents.settings
    rows = []
    for index, stage in enumerate(contents.stages):
        for (metric, entry), estimate in estimates(stage.totals, contents.settings).items():
            row: tables.Row = {"stage": index, "cell": stage.cell, "done": stage.done}
            if is_comparison:
                row["detector"] = _detector_name(contents.settings, entry)
            elif entry is not None:
                row["index"] = entry
            rows.append(row | {"metric": metric, **estimate._asdict()})
    return SavedRun(rows, contents.settings)


def estimates(totals: Totals, settings: dict[str, str]) -> dict[tuple[str, moments.Index], Estimate]:
    """What any stage's totals amount to, by metric and by the index of its entry or detector."""
    found: dict[tuple[str, moments.Index], Estimate] = {
        (metric, index): Estimate(summary.mean, summary.std_error)
        for metric, entries in moments.summaries(totals).items()
        for index, summary in entries.items()
    }
    if "used" in totals:
        alpha = float(settings["alpha"].removesuffix(")").rpartition("(")[2])  # may be `np.float64(0.05)`
        thresholds = rates.thresholds_from(totals, alpha, np.ones(len(totals["used"]), bool))
        for detector, pair in enumerate(zip(thresholds.levels[1], thresholds.std_error)):
            found["threshold", detector] = Estimate(*map(float, pair))
    for metric in (name for name in rates.METRICS if f"{name}/hits" in totals):
        exact = rates.Thresholds.unset(totals[f"{metric}/hits"].shape[1])
        rate, covariance = rates.rates_from(totals, metric, exact)
        for detector, variance in enumerate(np.diag(covariance)):
            found[metric, detector] = Estimate(float(rate[detector]), math.sqrt(max(variance, 0)))
    return found


def _detector_name(settings: dict[str, str], index: Any) -> object:
    with contextlib.suppress(ValueError, SyntaxError):  # a name need not be a literal
        return list(ast.literal_eval(settings["detectors"]))[index]
    return index
