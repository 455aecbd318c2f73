"""Means and their standard errors from streams of outcomes, in float64."""

import math
from typing import NamedTuple

import numpy as np

from jaxcp.simulation.checkpoint import Outcomes, Totals


class Summary(NamedTuple):
    """One metric over the replications in which it was valid."""

    mean: float
    std_error: float
    num_valid: int


def absorb(num_kept: int, totals: Totals, outcomes: Outcomes, first: int) -> None:
    """Merge a chunk into each metric's count, sum and sum of squared deviations, by Chan's update."""
    for metric, raw in outcomes.items():
        values = raw.astype(np.float64)
        if "valid" in outcomes and metric != "valid":
            values[outcomes["valid"] == 0] = np.nan
        kept = totals.setdefault(f"samples/{metric}", np.empty(0))
        if len(kept) < num_kept:  # a new run, or an extended one
            kept = totals[f"samples/{metric}"] = np.pad(
                kept, (0, num_kept - len(kept)), constant_values=np.nan
            )
        if num_kept:
            kept[first : first + len(values)] = values
        moments = totals.setdefault(f"moments/{metric}", np.zeros(3))
        values = values[values == values]
        if len(values):
            count, total, _ = moments
            with np.errstate(invalid="ignore"):
                mean = values.mean()
                within = np.square(values - mean).sum()
                weight = count * len(values) / (count + len(values))
                between = (mean - total / count) ** 2 * weight if count else 0
                moments += len(values), values.sum(), within + between


def summaries(totals: Totals) -> dict[str, Summary]:
    """Each metric's mean so far."""
    found = {}
    for name in (name for name in totals if name.startswith("moments/")):
        count, total, squares = totals[name].tolist()
        mean = total / count if count else math.nan
        std_error = math.sqrt(squares / (count - 1) / count) if count > 1 else math.nan
        found[name.removeprefix("moments/")] = Summary(mean, std_error, int(count))
    return found
