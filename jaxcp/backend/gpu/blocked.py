"""Cut `y[n]` into blocks of time, and walk through all of them at once. Under `vmap`, that suits a GPU.

Each walk is unrolled, so that it is one kernel whose running sums stay in registers.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcp.backend import tuning, walks
from jaxcp.backend.parallel import Parallel
from jaxcp.backend.reductions import SUM, Reduction, Score, Terms


def _in_blocks(y: Array) -> Array:
    """As `[steps, blocks]`, filled up with missing values."""
    num_blocks = math.ceil(len(y) / tuning.GPU_UNROLL)
    steps = math.ceil(len(y) / num_blocks)
    return jnp.pad(y, (0, num_blocks * steps - len(y)), constant_values=jnp.nan).reshape(num_blocks, steps).T


def _reduce(terms: Terms, reductions: Sequence[Reduction], y: Array) -> tuple[Array, ...]:
    """Over the first axis, as one operation, so that `y` is read once."""
    values = tuple(jnp.broadcast_to(term, y.shape) for term in terms(y))
    if tuple(reductions) == (SUM, SUM) and values[0].dtype == values[1].dtype == y.dtype:
        # XLA would store what the two terms share. As the parts of one complex number it stores nothing.
        total = lax.complex(*values).sum(0)
        return total.real, total.imag
    identities = tuple(np.array(each.identity, value.dtype) for each, value in zip(reductions, values))

    def combine(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
        return tuple(each.combine(*pair) for each, pair in zip(reductions, zip(a, b)))

    return lax.reduce(values, identities, combine, (0,))


def _from_one_kernel(bests: Array, places: Array) -> tuple[Array, Array]:
    """XLA would store every score for two results. For the parts of one complex number it stores none."""
    pair = lax.optimization_barrier(lax.complex(bests, places.astype(bests.dtype)))
    return pair.real, pair.imag.astype(places.dtype)


class Blocked(Parallel):
    """The operations of `Sequential`, which describes them."""

    reduce = staticmethod(_reduce)

    @staticmethod
    def best(terms: Terms, score: Score, y: Array, slack: float) -> tuple[Array, Array]:
        blocks = _in_blocks(y)
        later = walks.sums_after_stretches(_reduce, terms, blocks) if blocks.shape[1] > 1 else None
        by_block = walks.best(terms, score, blocks, slack, later, unroll=True)
        return walks.best_of_stretches(*_from_one_kernel(*by_block), len(blocks), slack)
