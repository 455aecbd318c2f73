"""Step through `y[n, lanes]`, with many series side by side in the vector lanes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from jaxcp.backend import tuning
from jaxcp.backend.reductions import MAX, Reduction, Score, Terms
from jaxcp.base.arrays import at

_Sums = tuple[Array, ...]


class _Search(NamedTuple):
    sums: _Sums
    best: Array
    location: Array
    time: Array


def _no_sums(terms: Terms, y: Array) -> _Sums:
    return tuple(map(jnp.zeros_like, terms(y[0])))


def _added(sums: _Sums, terms: _Sums) -> _Sums:
    return tuple(map(jnp.add, sums, terms))


class Sequential:
    """The schedule that is fastest on a CPU."""

    @staticmethod
    def length(y: Array) -> int:
        """How many points a series has."""
        return len(y)

    @staticmethod
    def table_points() -> int:
        """How many points a table should hold, if it is to be passed over many times."""
        return tuning.CPU_TABLE_POINTS

    @staticmethod
    def apply(kernel: Callable[..., PyTree], columns: PyTree, shared: PyTree) -> PyTree:
        """Run `kernel` on arrays whose last axis runs over the series, as that of its results does."""
        return kernel(Sequential, columns, shared)

    @staticmethod
    def reduce(terms: Terms, reductions: Sequence[Reduction], y: Array) -> tuple[Array, ...]:
        """Combine the terms of all values."""

        def step(totals: _Sums, value: Array) -> tuple[_Sums, None]:
            triples = zip(reductions, totals, terms(value))
            return tuple(reduction.combine(total, term) for reduction, total, term in triples), None

        start = tuple(
            jnp.full_like(term, reduction.identity) for reduction, term in zip(reductions, terms(y[0]))
        )
        totals, _ = lax.scan(step, start, y, unroll=tuning.UNROLL)
        return totals

    @staticmethod
    def scores(terms: Terms, score: Score, y: Array, later: _Sums | None = None) -> Array:
        """Score each index from the sums of the terms from there to the end, and any sums of `later` terms."""

        def step(sums: _Sums, value: Array) -> tuple[_Sums, Array]:
            sums = _added(sums, terms(value))
            return sums, score(value, *sums)

        _, scores = lax.scan(step, later or _no_sums(terms, y), y, reverse=True)
        return scores

    @staticmethod
    def best(
        terms: Terms, score: Score, y: Array, slack: float, later: _Sums | None = None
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
        search, _ = lax.scan(step, start, y, reverse=True, unroll=tuning.UNROLL)
        return search.best, search.location

    @staticmethod
    def best_reordered(terms: Terms, score: Score, y: Array, order: Array) -> Array:
        """The largest of `scores` for `y[order]`."""

        def step(carry: tuple[_Sums, Array], index: Array) -> tuple[tuple[_Sums, Array], None]:
            (sums, best), value = carry, at(y, index)
            sums = _added(sums, terms(value))
            return (sums, MAX.combine(best, score(value, *sums))), None

        start = _no_sums(terms, y), jnp.full_like(y[0], -np.inf)
        (_, best), _ = lax.scan(step, start, order, reverse=True, unroll=tuning.UNROLL)
        return best
