"""Means and their standard errors from streams of outcomes, in float64. A metric may be an array."""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcp.base.types import AnyArray, Number
from jaxcp.simulation import quantiles
from jaxcp.simulation.checkpoint import Outcomes, Totals

Index = int | tuple[int, ...] | None  # of an entry of a metric; None for a scalar


class Summary(NamedTuple):
    """One entry of a metric, over the replications in which it was valid."""

    mean: float
    std_error: float
    num_valid: int


class Moments(NamedTuple):
    """Of one metric's valid values in a chunk."""

    num_valid: Number
    total: Number
    squares: Number  # of the deviations from their mean

    @classmethod
    def of(cls, values: AnyArray) -> "Moments":
        """NaN is left out."""
        if isinstance(values, np.ndarray) and values.ndim == 1:  # NumPy sums pairwise only without `where`
            values = values[values == values]
            num_valid, is_valid = len(values), True
        else:
            is_valid = values == values
            num_valid = is_valid.sum(0)
        total = values.sum(0, where=is_valid)
        return cls(num_valid, total, ((values - total / num_valid) ** 2).sum(0, where=is_valid))


class Extras(NamedTuple):
    """What a sweep gathers besides the moments."""

    num_kept: int
    has_quantiles: bool


Reduced = dict[str, tuple[Moments, quantiles.Sketch | None]]


def _widened(outcomes: Mapping[str, AnyArray], metric: str) -> AnyArray:
    """In float64, and NaN where not valid. A `valid` that is an array holds entry by entry, if the shapes allow."""
    values = outcomes[metric].astype(np.float64)
    if "valid" not in outcomes or metric == "valid":
        return values
    is_invalid = outcomes["valid"] == 0
    if is_invalid.shape != values.shape[: is_invalid.ndim]:
        is_invalid = is_invalid.reshape(len(values), -1).any(1)
    return values.__array_namespace__().where(is_invalid.T, np.nan, values.T).T


def absorb(extras: Extras, totals: Totals, outcomes: Outcomes, first: int) -> None:
    """Merge a chunk on the host."""
    for metric in outcomes:
        values = _widened(outcomes, metric)
        kept = totals.setdefault(f"samples/{metric}", np.empty((0, *values.shape[1:])))
        if len(kept) < extras.num_kept:  # a new run, or an extended one
            room = np.full((extras.num_kept - len(kept), *values.shape[1:]), np.nan)
            kept = totals[f"samples/{metric}"] = np.concatenate([kept, room])
        if extras.num_kept:
            kept[first : first + len(values)] = values
        if extras.has_quantiles:
            quantiles.absorb(totals, metric, values)
        with np.errstate(invalid="ignore"):
            merge(totals, {metric: (Moments.of(values), None)})


def reduce(outcomes: dict[str, Array], is_wanted: Array) -> Reduced:
    """Each metric's moments, on a device."""
    return {metric: (Moments.of(values), None) for metric, values in _wanted(outcomes, is_wanted).items()}


def reduce_with_quantiles(outcomes: dict[str, Array], is_wanted: Array) -> Reduced:
    """The same, and each metric's sketch."""
    wanted = _wanted(outcomes, is_wanted)
    return {metric: (Moments.of(values), quantiles.reduce(values)) for metric, values in wanted.items()}


def _wanted(outcomes: dict[str, Array], is_wanted: Array) -> dict[str, Array]:
    return {metric: jnp.where(is_wanted, _widened(outcomes, metric).T, np.nan).T for metric in outcomes}


def merge(totals: Totals, chunk: Reduced) -> None:
    """Add to each metric's count, sum and sum of squared deviations, by Chan's update."""
    for metric, (fresh, sketch) in chunk.items():
        moments = totals.setdefault(f"moments/{metric}", np.zeros((len(fresh), *np.shape(fresh.total))))
        count, total, _ = moments
        with np.errstate(invalid="ignore"):
            weight = count * fresh.num_valid / (count + fresh.num_valid)
            between = np.where(weight > 0, (fresh.total / fresh.num_valid - total / count) ** 2 * weight, 0)
            moments += fresh.num_valid, fresh.total, fresh.squares + between
        if sketch is not None:
            quantiles.merge(totals, metric, sketch)


def summaries(totals: Totals) -> dict[str, dict[Index, Summary]]:
    """The mean so far of each entry of each metric."""
    found = {}
    for name in (name for name in totals if name.startswith("moments/")):
        count, total, squares = totals[name].reshape(len(Moments._fields), -1)
        with np.errstate(invalid="ignore", divide="ignore"):
            std_error = np.where(count > 1, np.sqrt(squares / (count - 1) / count), np.nan)
            entries = map(Summary, (total / count).tolist(), std_error.tolist(), count.astype(int).tolist())
        found[name.removeprefix("moments/")] = dict(zip(_indices(totals[name].shape[1:]), entries))
    return found


def _indices(shape: tuple[int, ...]) -> list[Index]:
    return [*np.ndindex(shape)] if len(shape) > 1 else [*range(*shape)] if shape else [None]
