"""Loops over time."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from jaxcp.backend import tuning
from jaxcp.backend.cpu.fusion import fused
from jaxcp.backend.mapped import largest_mapped
from jaxcp.backend.platforms import by_platform, known_platform
from jaxcp.base.arrays import at, filled, merge_leading_axes, num_rows

Carry = TypeVar("Carry")
Output = TypeVar("Output")
Step = Callable[[Carry, PyTree], tuple[Carry, Output]]


def loop_nest(function: Callable[..., Output]) -> Callable[..., Output]:
    """Mark a function whose loops have steps so cheap that their own cost would tell."""
    return fused(function)


def tight_scan(step: Step[Carry, Output], carry: Carry, xs: PyTree) -> tuple[Carry, Output]:
    """`lax.scan` for a step that is cheap and elementwise: a `loop_nest` on a CPU, and unrolled on a GPU."""
    return by_platform(carry, xs, cpu=loop_nest(partial(lax.scan, step)), gpu=_unrolled_scan(step))


def _unrolled_scan(
    step: Step[Carry, Output], reverse: bool = False, is_long_step: bool = False
) -> Callable[[Carry, PyTree], tuple[Carry, Output]]:
    unroll = long_steps_at_once() if is_long_step else tuning.GPU_UNROLL
    return partial(lax.scan, step, reverse=reverse, unroll=unroll)


def entry(stacked: PyTree, index: Array) -> PyTree:
    """One entry of each leaf's first axis."""
    return jax.tree.map(lambda leaf: at(leaf, index), stacked)


def with_entry(stacked: PyTree, index: Array, new: PyTree) -> PyTree:
    """Each leaf with that entry replaced, which inside a loop happens in place."""

    def replaced(leaf: Array, value: Array) -> Array:
        return lax.dynamic_update_index_in_dim(leaf, value, index, 0, allow_negative_indices=False)

    return jax.tree.map(replaced, stacked, new)


class Shelf(NamedTuple):
    """Stacked entries that a loop both reads and replaces.

    A new entry is held back until the next use. If a step wrote after reading, XLA might copy the whole stack.
    """

    stacked: PyTree
    held_index: Array
    held: PyTree

    @classmethod
    def of(cls, stacked: PyTree) -> "Shelf":
        first = filled(jax.tree.leaves(stacked)[0], 0, (), "int32")
        return cls(stacked, first, entry(stacked, first))

    def get(self, index: Array) -> PyTree:
        return entry(with_entry(*self), index)

    def put(self, index: Array, new: PyTree) -> "Shelf":
        return Shelf(with_entry(*self), index, new)


def spare_steps(n: int) -> int:
    """How many steps `long_scan` adds to `n`."""
    return 0 if n <= tuning.LONGEST_UNBLOCKED else -n % tuning.STEPS_A_BLOCK


def elementwise_scan(
    step: Step[Carry, Output], carry: Carry, xs: PyTree, *, reverse: bool = False, is_long_step: bool = False
) -> tuple[Carry, Output]:
    """`long_scan` for a step that reduces nothing, so that a GPU can take many in one kernel.

    There the last carry has been through no spare steps. Of long steps it takes fewer, to compile sooner.
    """
    on_gpu = _unrolled_scan(step, reverse, is_long_step)
    return by_platform(carry, xs, cpu=partial(long_scan, step, reverse=reverse), gpu=on_gpu)


def long_steps_at_once() -> int:
    """How many steps of some dozens of operations each make one kernel."""
    return tuning.GPU_UNROLL_OF_LONG_STEPS


def in_whole_long_steps(values: Array) -> Array:
    """With zeros on the last axis, if any, so that a GPU's `elementwise_scan` of long steps has no remainder."""
    if not values.ndim:
        return values
    num_spare = -values.shape[-1] % long_steps_at_once()
    return jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, num_spare)])


def is_bound_by_memory() -> bool:
    """Whether each pass over an array counts, as on a GPU. It is false while the platform is still open."""
    return known_platform.value == "gpu"


def prefers_associative_scan(n: int) -> bool:
    """Whether `n` cheap steps are sooner done in log n rounds. Not while the platform is open."""
    return known_platform.value == "gpu" and n > tuning.GPU_LONGEST_WALKED


def in_whole_blocks(values: Array) -> Array:
    """With those steps as zeros, which spares a chain of scans a copy at each link."""
    return jnp.pad(values, [(0, spare_steps(len(values)))] + [(0, 0)] * (values.ndim - 1))


def long_scan(
    step: Step[Carry, Output], carry: Carry, xs: PyTree, *, reverse: bool = False
) -> tuple[Carry, Output]:
    """`lax.scan` in blocks of time, since with several cores JAX 0.12 fuses no loop that touches large arrays.

    The last carry has also been through `spare_steps` on zeros.
    """
    n = num_rows(xs)
    if n <= tuning.LONGEST_UNBLOCKED:
        return lax.scan(step, carry, xs, reverse=reverse)
    before, after = (spare_steps(n), 0) if reverse else (0, spare_steps(n))

    def split(leaf: Array) -> Array:
        padded = jnp.pad(leaf, [(before, after)] + [(0, 0)] * (leaf.ndim - 1))
        return padded.reshape(len(padded) // tuning.STEPS_A_BLOCK, tuning.STEPS_A_BLOCK, *leaf.shape[1:])

    def join(leaf: Array) -> Array:
        return merge_leading_axes(leaf, 2)[before : before + n]

    scan_block = partial(lax.scan, step, reverse=reverse)
    carry, outputs = lax.scan(scan_block, carry, jax.tree.map(split, xs), reverse=reverse)
    return carry, jax.tree.map(join, outputs)


@partial(jax.custom_jvp, nondiff_argnums=(0, 3))
def sum_of_terms(
    term: Callable[[Array, PyTree], Array], zeros: Array, count: Array, most: int, arrays: PyTree
) -> Array:
    """The sum of `term(index, arrays)`, which must be zero from `count` on. `most` is a static bound on that."""
    return lax.fori_loop(0, largest_mapped(count), lambda index, total: total + term(index, arrays), zeros)


@sum_of_terms.defjvp
def _sum_of_terms_jvp(
    term: Callable[[Array, PyTree], Array], most: int, primals: PyTree, tangents: PyTree
) -> tuple[Array, Array]:
    """Only a loop of fixed length can be reversed."""
    zeros, count, arrays = primals
    needed = largest_mapped(count)

    @jax.checkpoint
    def term_or_zeros(index: Array, arrays: PyTree) -> Array:
        return lax.cond(index < needed, term, lambda *_: zeros, index, arrays)

    def total(arrays: PyTree) -> Array:
        return lax.fori_loop(0, most, lambda index, total: total + term_or_zeros(index, arrays), zeros)

    return jax.jvp(total, (arrays,), (tangents[2],))


def sums_down_rows(rows: Array, *, reverse: bool = False) -> Array:
    """`cumsum` over the first axis of a small matrix."""

    def in_turn(rows: Array) -> Array:
        return lax.scan(
            lambda total, row: (total + row,) * 2, jnp.zeros_like(rows[0]), rows, reverse=reverse
        )[1]

    return by_platform(rows, cpu=in_turn, gpu=partial(lax.cumsum, reverse=reverse))


def decaying_sums(decay: Array, terms: Array) -> Array:
    """`x[t] = decay * x[t - 1] + terms[t]`, with time first."""

    def in_turn(decay: Array, terms: Array) -> Array:
        def step(last: Array, term: Array) -> tuple[Array, Array]:
            total = decay * last + term
            return total, total

        return tight_scan(step, jnp.zeros_like(terms[0]), terms)[1]

    def at_once(decay: Array, terms: Array) -> Array:
        def join(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
            (earlier_decay, earlier_sum), (later_decay, later_sum) = earlier, later
            return earlier_decay * later_decay, later_decay * earlier_sum + later_sum

        return lax.associative_scan(join, (jnp.full_like(terms, decay), terms))[1]

    return by_platform(decay, terms, cpu=in_turn, gpu=at_once)
