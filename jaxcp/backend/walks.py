"""Walk through `y[n, lanes]` from its end, keeping running sums. Every schedule that steps through time does so."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcp.backend.loops import sums_down_rows
from jaxcp.backend.reductions import MAX, SUM, Reduction, Score, Terms
from jaxcp.base.arrays import at

Sums = tuple[Array, ...]


class _Search(NamedTuple):
    sums: Sums
    best: Array
    location: Array
    time: Array


def _no_sums(terms: Terms, y: Array) -> Sums:
    return tuple(map(jnp.zeros_like, terms(y[0])))


def _added(sums: Sums, terms: Sums) -> Sums:
    return tuple(map(jnp.add, sums, terms))


def scores(terms: Terms, score: Score, y: Array, later: Sums | None = None) -> Array:
    """Score each index from the sums of the terms from there to the end, and any sums of `later` terms."""

    def step(sums: Sums, value: Array) -> tuple[Sums, Array]:
        sums = _added(sums, terms(value))
        return sums, score(value, *sums)

    return lax.scan(step, later or _no_sums(terms, y), y, reverse=True)[1]


def best(
    terms: Terms, score: Score, y: Array, slack: float, later: Sums | None = None, *, unroll: int
) -> tuple[Array, Array]:
    """The largest of `scores`, and the first index whose score is at least `slack` times it."""

    def step(search: _Search, value: Array) -> tuple[_Search, None]:
        sums = _added(search.sums, terms(value))
        current = score(value, *sums)
        location = jnp.where(current >= search.best * slack, search.time, search.location)
        return _Search(sums, MAX.combine(search.best, current), location, search.time - 1), None

    start = _Search(
        sums=later or _no_sums(terms, y),
        best=jnp.full_like(y[0], -np.inf),
        location=jnp.zeros_like(y[0], "int32"),
        time=jnp.int32(len(y) - 1),
    )
    search, _ = lax.scan(step, start, y, reverse=True, unroll=unroll)
    return search.best, search.location


def sums_after_stretches(
    reduce: Callable[[Terms, Sequence[Reduction], Array], Sums], terms: Terms, y: Array
) -> Sums:
    """The `later` sums of each lane, where the lanes are the stretches of one series. `reduce` is a schedule's."""
    totals = reduce(terms, [SUM] * len(terms(y[0])), y)
    return tuple(sums_down_rows(jnp.pad(total[1:], (0, 1)), reverse=True) for total in totals)


def best_of_stretches(bests: Array, places: Array, length: int, slack: float) -> tuple[Array, Array]:
    """`best` of one series, from that of each of its stretches of `length` points."""
    largest, time = bests.max(), places + length * jnp.arange(len(places), dtype="int32")
    return largest, jnp.min(jnp.where(bests >= largest * slack, time, length * len(places)))


def best_reordered(terms: Terms, score: Score, y: Array, order: Array, *, unroll: int) -> Array:
    """The largest of `scores` for `y[order]`."""

    def step(carry: tuple[Sums, Array], index: Array) -> tuple[tuple[Sums, Array], None]:
        (sums, largest), value = carry, at(y, index)
        sums = _added(sums, terms(value))
        return (sums, MAX.combine(largest, score(value, *sums))), None

    start = _no_sums(terms, y), jnp.full_like(y[0], -np.inf)
    (_, largest), _ = lax.scan(step, start, order, reverse=True, unroll=unroll)
    return largest
