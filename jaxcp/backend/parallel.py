"""Treat all of `y[n]` at once, under `vmap`. That suits differentiation, and the longest series."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxcp.backend import walks
from jaxcp.backend.arithmetic import stored
from jaxcp.backend.reductions import Reduction, Score, Terms
from jaxcp.base.arrays import suffix_sums


class Parallel:
    """The operations of `Sequential`, which describes them."""

    @staticmethod
    def length(y: Array) -> int:
        return len(y)

    @staticmethod
    def reduce(terms: Terms, reductions: Sequence[Reduction], y: Array) -> tuple[Array, ...]:
        return tuple(
            reduction.whole(term).astype(term.dtype) for reduction, term in zip(reductions, terms(y))
        )

    @staticmethod
    def scores(terms: Terms, score: Score, y: Array) -> Array:
        sums = (suffix_sums(jnp.broadcast_to(term, y.shape)) for term in terms(y))
        return score(y, *sums)

    @staticmethod
    def best(terms: Terms, score: Score, y: Array, slack: float) -> tuple[Array, Array]:
        scores = stored(Parallel.scores(terms, score, y))
        return walks.best_of_stretches(scores, jnp.zeros(len(y), "int32"), 1, slack)
