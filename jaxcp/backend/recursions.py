"""Run a recursion over all pairs of times on many series: point by point on a CPU, and in blocks on a GPU."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from jaxcp.backend import tuning
from jaxcp.backend.chunks import vmap_in_chunks
from jaxcp.backend.cpu.fusion import fused
from jaxcp.backend.deferred import by_platform_lazily
from jaxcp.backend.platforms import knowing, known_platform
from jaxcp.base.arrays import num_rows

Carry = TypeVar("Carry")
Rows = TypeVar("Rows")
Result = TypeVar("Result")
PassBack = Literal["own", "gradient"] | None  # a recursion written out, or JAX's reverse mode


class Blocking(NamedTuple):
    """How to take time."""

    width: int  # points a step
    num_stages: int  # each is compiled for only as many earlier times as it has


def stages_of(num_blocks: int, num_stages: int) -> list[slice]:
    """The blocks of each. Early blocks have few times before them, so early stages are narrow."""
    bounds = sorted({math.ceil(num_blocks * stage / num_stages) for stage in range(num_stages + 1)})
    return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]


def stored_by_row(rows: Array, others: Result) -> tuple[Array, Result]:
    """The results of an unrolled walk, as one kernel's outputs. Each user would otherwise repeat a part of it."""
    each_row, others = lax.optimization_barrier((list(rows), others))
    return jnp.stack(each_row), others


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bundle:
    """Arrays as one, so that a loop saves them for a pass back in one kernel, and not in one for each."""

    flat: Array
    _unravel: Callable[[Array], PyTree] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, arrays: PyTree) -> "Bundle":
        return cls(*ravel_pytree(arrays))

    @property
    def arrays(self) -> PyTree:
        return self._unravel(self.flat)


def scan_recomputing(
    step: Callable[[Carry, PyTree], tuple[Carry, PyTree]], carry: Carry, xs: PyTree
) -> tuple[Carry, PyTree]:
    """`lax.scan` whose gradient keeps only each step's carry."""

    @partial(jax.checkpoint, prevent_cse=False)
    def from_saved(saved: Bundle, x: PyTree) -> tuple[Carry, PyTree]:
        return step(saved.arrays, x)

    return lax.scan(lambda carry, x: from_saved(Bundle.of(carry), x), carry, xs)


def takes_rows_in_turn() -> bool:
    """Whether `map_recursions` holds only one row in memory while it runs `stepwise`."""
    return known_platform.value == "cpu"


def map_recursions(
    stepwise: Callable[[Rows], Result],
    blockwise: Callable[[Rows, Blocking], tuple[Result, Array]],
    rows: Rows,
    n: int,
    *,
    pass_back: PassBack = None,
) -> Result:
    """`stepwise` or `blockwise` of each row of `n` points.

    `blockwise` also says whether it was accurate. If any row was not, the whole batch is taken point by point.
    With a `pass_back`, it keeps a state for each block.
    """
    num_cells = num_rows(rows) * n * n
    is_brief = num_cells <= tuning.GPU_FEW_CELLS and pass_back is None
    width = tuning.GPU_WIDE_BLOCK if is_brief else tuning.GPU_NARROW_BLOCK
    # A gradient's stages would each take long to compile.
    is_staged = num_cells >= tuning.GPU_CELLS_WORTH_STAGING and pass_back != "gradient"
    blocking = Blocking(width, tuning.GPU_STAGES if is_staged else 1)
    stepwise = jax.jit(stepwise)

    def on_gpu(rows: Rows) -> Result:
        num_states = 0 if pass_back is None else n // width
        if is_staged:
            num_states //= 2  # early ones are narrow
        points_each = n * max(width, num_states)
        results, is_accurate = vmap_in_chunks(lambda row: blockwise(row, blocking), rows, points_each)
        point_by_point = partial(vmap_in_chunks, stepwise, rows, n * math.isqrt(n))
        return lax.cond(is_accurate.all(), lambda: results, point_by_point)

    return by_platform_lazily(rows, cpu=knowing("cpu", fused(partial(lax.map, stepwise))), gpu=on_gpu)
