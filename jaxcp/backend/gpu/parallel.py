"""Treat all of `y[n]` at once, under `vmap`. That suits GPUs, long series and differentiation."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxcp.backend import tuning
from jaxcp.backend.reductions import Reduction, Score, Terms
from jaxcp.base.arrays import suffix_sums


class Parallel:
    """The operations of `Sequential`, which describes them."""

    @staticmethod
    def length(y: Array) -> int:
        return len(y)

    @staticmethod
    def table_points() -> int:
        return tuning.GPU_TABLE_POINTS

    @staticmethod
    def apply(kernel: Callable[..., PyTree], columns: PyTree, shared: PyTree) -> PyTree:
        return jax.vmap(lambda series: kernel(Parallel, series, shared), in_axes=-1, out_axes=-1)(columns)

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
        scores = Parallel.scores(terms, score, y)
        best, time = jnp.max(scores), jnp.arange(len(y), dtype="int32")
        return best, jnp.min(jnp.where(scores >= best * slack, time, len(y)))

    @staticmethod
    def best_reordered(terms: Terms, score: Score, y: Array, order: Array) -> Array:
        return jnp.max(Parallel.scores(terms, score, y[order]))
