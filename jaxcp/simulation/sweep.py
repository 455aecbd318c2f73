"""A trial, replicated in every cell of a grid."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jaxtyping import PyTree

from jaxcp.backend import devices
from jaxcp.backend.entry import entry_point
from jaxcp.backend.snapshots import Reader
from jaxcp.base import checks, tables
from jaxcp.base.callables import HostKey, Traceable
from jaxcp.base.pytrees import Pytree
from jaxcp.base.random import as_threefry
from jaxcp.simulation import moments, tallies
from jaxcp.simulation.checkpoint import Totals
from jaxcp.simulation.runner import run_stages
from jaxcp.simulation.stages import Chunking, Stage, check_reps

_ROW_FIELDS = ("metric", "mean", "std_error", "num_valid", "num_invalid")

Trial = Callable[..., PyTree]  # (key, **cell) -> named metrics


@dataclasses.dataclass(frozen=True, repr=False)
class SweepResult(tables.Tabular):
    """The mean of each metric in each cell."""

    rows: list[tables.Row]
    """The cell's values, then `metric`, `mean`, `std_error`, `num_valid` and `num_invalid`."""
    samples: dict[str, np.ndarray] | None
    """With `keep=True`, each metric's replications as `[*grid axes, num_reps]`; NaN where not valid."""

    def _table(self) -> tuple[list[tables.Row], None]:
        return self.rows, None


class _Cell(Pytree):
    """A trial with one cell's values. With a `size`, the trial is batched."""

    trial: Trial
    values: tables.Row
    size: int | None

    def __call__(self, key: Array, index: Array) -> dict[str, Array]:
        shape = () if self.size is None else (self.size,)
        return _metrics(self.trial(jax.random.fold_in(key, index), *shape, **self.values), shape)


@entry_point
def sweep(
    key: Array,
    trial: Trial,
    grid: Mapping[str, Iterable[object]],
    *,
    num_reps: int,
    batched: bool = False,
    keep: bool = False,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    block_size: int = 256,
    progress: bool = True,
) -> SweepResult:
    """Average a trial over many replications in every cell of a grid.

    A replication's key depends on `key` and its index alone, so all cells share their draws. A NaN
    metric is left out of its mean and counted apart, as is every metric of a replication whose
    `"valid"` is false.

    Args:
        key: A random key.
        trial: `trial(key, **cell)` returns a dict or NamedTuple of scalars.
        grid: A dict of lists, which are crossed. Floats are traced; other values are static.
        num_reps: Replications in each cell.
        batched: Call `trial(key, size, **cell)`, which returns arrays of `size` replications. They can
            share permutations, but must be uncorrelated for the standard error to hold.
        keep: Return every replication, at 8 bytes each.
        chunk_size: About how many replications are in flight at once. By default it suits the trial's
            largest array, and a GPU takes no more than its memory holds. It never changes the draws.
        mesh: The devices to use; all by default.
        checkpoint: A file to save progress to, and to resume from if it exists. A larger `num_reps`
            extends it.
        block_size: The `size` of a batched trial. It does change the draws.
        progress: Show a bar on standard error once the run has taken two seconds.
    """
    key = checks.as_key(key)
    checks.check_callable("(key, **cell)", trial=trial)
    check_reps(num_reps=num_reps, block_size=block_size)
    axes, chunking = _axes(grid), Chunking.checked(mesh, chunk_size)
    cells = [dict(zip(axes, values)) for values in itertools.product(*axes.values())]
    settings = {
        "kind": "sweep",
        "key": HostKey.of(key).data,
        "grid": axes,
        "num_reps": int(num_reps),
        "keep": keep,
        "batched or block_size": batched and block_size,
    }
    key = key if batched else as_threefry(key)  # the one generator whose draws `vmap` leaves alone
    host_key, reader = HostKey.of(key), Reader()
    absorb = partial(moments.absorb, num_reps if keep else 0)

    def tally(_: list[Totals], own: Totals) -> tallies.Tally:
        return tallies.Summed(moments.reduce, moments.merge, own)

    def stage_of(values: tables.Row) -> Stage:
        cell = reader.snapshot(
            _Cell(trial, values, block_size if batched else None), key, np.zeros((), "uint32")
        )
        size = block_size
        if not batched:
            size = min(
                devices.replications_side_by_side(cell.fingerprint.largest_array),
                num_reps,
                chunk_size or num_reps,
            )
        shared = host_key, Traceable.of((cell, size))

        def simulate(map_blocks: devices.MapBlocks, firsts: Array) -> dict[str, Array]:
            return map_blocks(_whole_block if batched else _block, shared, firsts)

        return Stage(values, [cell], num_reps, size, simulate, lambda _: absorb, None if keep else tally)

    totals = run_stages([*map(stage_of, cells)], chunking, checkpoint, settings, show_progress=progress)
    rows = [
        values | dict(zip(_ROW_FIELDS, (metric, *summary, num_reps - summary.num_valid)))
        for values, cell_totals in zip(cells, totals)
        for metric, summary in moments.summaries(cell_totals).items()
    ]
    return SweepResult(rows, _samples(totals, axes, num_reps) if keep else None)


def _axes(grid: object) -> dict[str, list[object]]:
    if not isinstance(grid, Mapping):
        raise ValueError(f"grid must be a dict of lists, got {type(grid).__name__}")
    axes = {}
    for name, values in grid.items():
        if not isinstance(name, str) or name in _ROW_FIELDS:
            raise ValueError(f"grid's names must be text other than {', '.join(_ROW_FIELDS)}; got {name!r}")
        if getattr(values, "ndim", None) in (0, 1):
            values = values.tolist()
        if isinstance(values, str | Mapping | set) or not isinstance(values, Iterable):
            raise ValueError(f"grid[{name!r}] must be a list of values, got {values!r}")
        axes[name] = list(values)
        if not axes[name]:
            raise ValueError(f"grid[{name!r}] must hold at least one value")
    return axes


def _block(shared: tuple[HostKey, Traceable], first: Array) -> dict[str, Array]:
    key, (cell, size) = shared[0].key, shared[1].value
    return jax.vmap(partial(cell, key))(first + jnp.arange(size, dtype=first.dtype))


def _whole_block(shared: tuple[HostKey, Traceable], first: Array) -> dict[str, Array]:
    key, (cell, _) = shared[0].key, shared[1].value
    return cell(key, first)


def _metrics(outcome: PyTree, shape: tuple[int, ...]) -> dict[str, Array]:
    outcome = outcome._asdict() if hasattr(outcome, "_asdict") else outcome
    if not isinstance(outcome, Mapping) or not outcome or not all(isinstance(name, str) for name in outcome):
        raise ValueError(f"trial must return a dict of named metrics, got {type(outcome).__name__}")
    metrics = {name: jnp.asarray(value) for name, value in outcome.items()}
    for name, value in metrics.items():
        if value.shape != shape or jnp.iscomplexobj(value):
            expected = f"have shape {shape}, one real number a replication" if shape else "be a real scalar"
            raise ValueError(f"trial's metric {name!r} must {expected}; got {value.dtype}{list(value.shape)}")
    return metrics


def _samples(totals: list[Totals], axes: dict[str, list[object]], num_reps: int) -> dict[str, np.ndarray]:
    names = dict.fromkeys(name for cell in totals for name in cell if name.startswith("samples/"))
    shape, absent = (*map(len, axes.values()), num_reps), np.full(num_reps, np.nan)
    return {
        name.removeprefix("samples/"): np.stack([cell.get(name, absent) for cell in totals]).reshape(shape)
        for name in names
    }
