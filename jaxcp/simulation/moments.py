"""Means and their standard errors from streams of outcomes, in float64."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxcp.base.types import AnyArray, Number
from jaxcp.simulation.checkpoint import Outcomes, Totals


class Summary(NamedTuple):
    """One metric over the replications in which it was valid."""

    mean: float
    std_error: float
    num_valid: int


class Moments(NamedTuple):
    """Of one metric's valid values in a chunk."""

    num_valid: Number
    total: Number
    squares: Number  # of the deviations from their mean

    @classmethod
    def of(cls, values: AnyArray, num_valid: Number, where: Array | bool = True) -> "Moments":
        total = values.sum(where=where)
        return cls(num_valid, total, ((values - total / num_valid) ** 2).sum(where=where))


def _widened(outcomes: Mapping[str, AnyArray], metric: str) -> AnyArray:
    """In float64, and NaN where the replication is not valid."""
    values = outcomes[metric].astype(np.float64)
    if "valid" not in outcomes or metric == "valid":
        return values
    return values.__array_namespace__().where(outcomes["valid"] == 0, np.nan, values)


def absorb(num_kept: int, totals: Totals, outcomes: Outcomes, first: int) -> None:
    """Merge a chunk on the host, and keep its values if there is a `num_kept`."""
    for metric in outcomes:
        values = _widened(outcomes, metric)
        kept = totals.setdefault(f"samples/{metric}", np.empty(0))
        if len(kept) < num_kept:  # a new run, or an extended one
            kept = totals[f"samples/{metric}"] = np.pad(
                kept, (0, num_kept - len(kept)), constant_values=np.nan
            )
        if num_kept:
            kept[first : first + len(values)] = values
        values = values[values == values]
        with np.errstate(invalid="ignore"):
            merge(totals, {metric: Moments.of(values, len(values))})


def reduce(outcomes: dict[str, Array], is_wanted: Array) -> dict[str, Moments]:
    """Each metric's moments, on a device."""
    found = {}
    for metric in outcomes:
        values = _widened(outcomes, metric)
        is_counted = is_wanted & (values == values)
        found[metric] = Moments.of(values, is_counted.sum(), is_counted)
    return found


def merge(totals: Totals, chunk: dict[str, Moments]) -> None:
    """Add to each metric's count, sum and sum of squared deviations, by Chan's update."""
    for metric, fresh in chunk.items():
        moments = totals.setdefault(f"moments/{metric}", np.zeros(len(fresh)))
        if not fresh.num_valid:
            continue
        count, total, _ = moments
        with np.errstate(invalid="ignore"):
            weight = count * fresh.num_valid / (count + fresh.num_valid)
            between = (fresh.total / fresh.num_valid - total / count) ** 2 * weight if count else 0
            moments += fresh.num_valid, fresh.total, fresh.squares + between


def summaries(totals: Totals) -> dict[str, Summary]:
    """Each metric's mean so far."""
    found = {}
    for name in (name for name in totals if name.startswith("moments/")):
        count, total, squares = totals[name].tolist()
        mean = total / count if count else math.nan
        std_error = math.sqrt(squares / (count - 1) / count) if count > 1 else math.nan
        found[name.removeprefix("moments/")] = Summary(mean, std_error, int(count))
    return found
