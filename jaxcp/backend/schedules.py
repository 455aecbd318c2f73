"""Two ways to walk over time, so that each formula is written once.

A kernel is a function `(schedule, y, shared)` with time first in `y`. `Sequential` steps through
`y[n, lanes]`, with many series side by side in the vector lanes, which is fastest on a CPU. `Parallel`
treats all of `y[n]` at once under `vmap`, which suits GPUs, long series and differentiation.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcp.backend.batching import RowFunction, in_chunks, on_flat_batch
from jaxcp.backend.cpu.fusion import fused
from jaxcp.base.arrays import at, at_least

LANES = 64
_FEWEST_LANES = 32  # LLVM does not vectorise shorter loops
_FEWEST_TO_PAD = 4
_LONGEST_ALONE = 1024  # with so few series, only short ones are worth a scalar loop
_LONGEST_SEQUENTIAL = 16_384  # beyond it, running float32 sums drift and the lanes outgrow the cache
_CPU_CHUNK_POINTS = 2**16
_SUM_BLOCK = 32
_UNROLL = 4

Terms = Callable[[Array], tuple[Array, ...]]  # a value -> what it adds to each total
Score = Callable[..., Array]  # (a value, *the totals from it to the end) -> its score


class Reduction(NamedTuple):
    """An associative way to combine terms."""

    identity: float
    combine: Callable[[Array, Array], Array]
    whole: Callable[[Array], Array]


def counter_type(y: Array) -> Any:
    """The type to count the points of `y` in. Floats are faster than integers, as long as they are exact."""
    return jnp.float32 if len(y) <= 2**24 else jnp.int32


SUM = Reduction(0, jnp.add, jnp.sum)
TALLY = Reduction(0, jnp.add, lambda ones: jnp.sum(ones.astype(counter_type(ones))))
# A comparison is one instruction; jnp.maximum spends three more on propagating NaN.
MAX = Reduction(-np.inf, lambda a, b: lax.select(b > a, b, a), partial(jnp.max, initial=-np.inf))
MIN = Reduction(np.inf, lambda a, b: lax.select(b < a, b, a), partial(jnp.min, initial=np.inf))


class Sequential:
    """Scan over time."""

    @staticmethod
    def apply(kernel: "Kernel", columns: Any, shared: Any) -> Any:
        """Run `kernel` on arrays whose last axis runs over the series, as that of its results does."""
        return kernel(Sequential, columns, shared)

    @staticmethod
    def reduce(terms: Terms, reductions: Sequence[Reduction], y: Array) -> tuple[Array, ...]:
        """Combine the terms of all values."""

        def step(totals: tuple[Array, ...], value: Array) -> tuple[tuple[Array, ...], None]:
            return tuple(r.combine(a, b) for r, a, b in zip(reductions, totals, terms(value))), None

        start = tuple(jnp.full_like(term, r.identity) for r, term in zip(reductions, terms(y[0])))
        return lax.scan(step, start, y, unroll=_UNROLL)[0]

    @staticmethod
    def scores(terms: Terms, score: Score, y: Array) -> Array:
        """Score each index from the sums of the terms from there to the end."""

        def step(sums: tuple[Array, ...], value: Array) -> tuple[tuple[Array, ...], Array]:
            sums = tuple(map(jnp.add, sums, terms(value)))
            return sums, score(value, *sums)

        return lax.scan(step, tuple(map(jnp.zeros_like, terms(y[0]))), y, reverse=True)[1]

    @staticmethod
    def best(terms: Terms, score: Score, y: Array, slack: float) -> tuple[Array, Array]:
        """The largest of `scores`, and the first index whose score is at least `slack` times it."""

        def step(carry: Any, value: Array) -> tuple[Any, None]:
            sums, best, where, index = carry
            sums = tuple(map(jnp.add, sums, terms(value)))
            current = score(value, *sums)
            where = jnp.where(current >= best * slack, index, where)
            return (sums, MAX.combine(best, current), where, index - 1), None

        sums = tuple(map(jnp.zeros_like, terms(y[0])))
        start = sums, jnp.full_like(y[0], -np.inf), jnp.zeros_like(y[0], "int32"), jnp.int32(len(y) - 1)
        return lax.scan(step, start, y, reverse=True, unroll=_UNROLL)[0][1:3]

    @staticmethod
    def best_reordered(terms: Terms, score: Score, y: Array, order: Array) -> Array:
        """The largest of `scores` for `y[order]`."""

        def step(carry: Any, index: Array) -> tuple[Any, None]:
            value = at(y, index)
            sums = tuple(map(jnp.add, carry[0], terms(value)))
            return (sums, MAX.combine(carry[1], score(value, *sums))), None

        start = tuple(map(jnp.zeros_like, terms(y[0]))), jnp.full_like(y[0], -np.inf)
        return lax.scan(step, start, order, reverse=True, unroll=_UNROLL)[0][1]


class Parallel:
    """The operations of `Sequential`, on all of time at once."""

    @staticmethod
    def apply(kernel: "Kernel", columns: Any, shared: Any) -> Any:
        return jax.vmap(lambda series: kernel(Parallel, series, shared), -1, -1)(columns)

    @staticmethod
    def reduce(terms: Terms, reductions: Sequence[Reduction], y: Array) -> tuple[Array, ...]:
        return tuple(r.whole(term).astype(term.dtype) for r, term in zip(reductions, terms(y)))

    @staticmethod
    def scores(terms: Terms, score: Score, y: Array) -> Array:
        return score(y, *(suffix_sums(jnp.broadcast_to(term, y.shape)) for term in terms(y)))

    @staticmethod
    def best(terms: Terms, score: Score, y: Array, slack: float) -> tuple[Array, Array]:
        scores = Parallel.scores(terms, score, y)
        best = jnp.max(scores)
        return best, jnp.min(jnp.where(scores >= best * slack, jnp.arange(len(y), dtype="int32"), len(y)))

    @staticmethod
    def best_reordered(terms: Terms, score: Score, y: Array, order: Array) -> Array:
        return jnp.max(Parallel.scores(terms, score, y[order]))


Schedule = type[Sequential] | type[Parallel]
Kernel = Callable[[Schedule, Any, Any], Any]


def suffix_sums(x: Array) -> Array:
    """`sum(x[t:])` for each t, by blocks: accurate on long series, and faster than `cumsum` on a CPU."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return lax.cumsum(x, reverse=True)
    n = len(x)
    if n <= _SUM_BLOCK:
        return jnp.matmul(x, np.tri(n, dtype=x.dtype), precision="highest")
    blocks = jnp.pad(x, (0, -n % _SUM_BLOCK)).reshape(-1, _SUM_BLOCK)
    within = jax.vmap(suffix_sums)(blocks)
    later = jnp.pad(suffix_sums(within[1:, 0]), (0, 1))
    return (within + later[:, None]).ravel()[:n]


def decaying_sums(decay: Array, terms: Array) -> Array:
    """`x[t] = decay * x[t - 1] + terms[t]`, with time first."""

    def in_turn(decay: Array, terms: Array) -> Array:
        return lax.scan(lambda last, term: (decay * last + term,) * 2, jnp.zeros_like(terms[0]), terms)[1]

    def at_once(decay: Array, terms: Array) -> Array:
        spans = jnp.full_like(terms, decay), terms
        return lax.associative_scan(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), spans)[1]

    return lax.platform_dependent(decay, terms, cpu=fused(in_turn), default=at_once)


def run_kernel(kernel: Kernel, y: Array, shared: Any = ()) -> Any:
    """Run `kernel` on each series of `y[..., n]`, with the schedule that suits the device and the size."""
    y = at_least(1, y)
    n = y.shape[-1]

    def parallel(rows: Array, shared: Any) -> Any:
        return jax.vmap(lambda series: kernel(Parallel, series, shared))(rows)

    def sequential(rows: Array, shared: Any) -> Any:
        # Missing values change no answer. These spare the unrolled loops a remainder, and fill the lanes.
        spare_lanes = max(_FEWEST_LANES - len(rows), 0) if len(rows) >= _FEWEST_TO_PAD else 0
        padded = jnp.pad(rows.T, ((0, -n % _UNROLL), (0, spare_lanes)), constant_values=np.nan)
        results = kernel(Sequential, padded, shared)
        return jax.tree.map(lambda leaf: (leaf[:n].T if leaf.ndim == 2 else leaf)[: len(rows)], results)

    def on_cpu(rows: Array, shared: Any) -> Any:
        def chunked(function: RowFunction, size: int, rows: Array, shared: Any) -> Any:
            return in_chunks(lambda chunk: function(chunk, shared), rows, size)

        if len(rows) and n <= (_LONGEST_SEQUENTIAL if len(rows) >= _FEWEST_TO_PAD else _LONGEST_ALONE):
            return fused(partial(chunked, sequential, LANES))(rows, shared)
        return chunked(parallel, max(1, _CPU_CHUNK_POINTS // n), rows, shared)

    return on_flat_batch(
        partial(lax.platform_dependent, cpu=on_cpu, default=parallel),
        y.shape[:-1],
        y,
        shared,
        differentiable=parallel,
    )
