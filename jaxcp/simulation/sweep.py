"""A trial, replicated in every cell of a grid."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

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
from jaxcp.simulation.grids import Cells, Grid
from jaxcp.simulation.quantiles import estimates
from jaxcp.simulation.runner import run_stages
from jaxcp.simulation.stages import Chunking, Stage, check_reps

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROW_FIELDS = ("metric", "mean", "std_error", "num_valid", "num_invalid")

Trial = Callable[..., PyTree]  # (key, **cell) -> named metrics


@dataclasses.dataclass(frozen=True, repr=False)
class SweepResult(tables.Tabular):
    """The mean of each metric in each cell."""

    rows: list[tables.Row]
    """The cell's values, then `metric`, `mean`, `std_error`, `num_valid` and `num_invalid`, then quantiles such
    as `q50`. A metric that is an array has a row for each entry, which `index` names."""
    samples: dict[str, np.ndarray] | None
    """With `keep=True`, each metric's replications as `[*grid axes, num_reps, ...]`; NaN where not valid.
    A list of cells is one axis."""

    def _table(self) -> tuple[list[tables.Row], None]:
        return self.rows, None

    def plot(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        metrics: str | Sequence[str] | None = None,
        x: str | None = None,
        by: str | None = None,
    ) -> "Figure":
        """Draw the means with 95% intervals, save to `path` if given, and return the Matplotlib figure.

        Args:
            path: A file, such as `study.pdf`.
            metrics: Those to draw, each in its own panels. By default all but `valid`.
            x: The axis of the grid to draw along. By default an array's `index`, or else the longest numeric one.
            by: The axis to tell apart by colour; by default the last other one. The rest get panels.
        """
        from jaxcp.facade.plots.estimates import plot_sweep

        return plot_sweep(self.rows, path, metrics, x, by)


class _Cell(Pytree):
    """A trial with one cell's values. With a `size`, the trial is batched."""

    trial: Trial
    values: tables.Row
    size: int | None

    def __call__(self, key: Array, index: Array) -> dict[str, Array]:
        shape = () if self.size is None else (self.size,)
        outcome = self.trial(jax.random.fold_in(key, index), *shape, **self.values)
        return _metrics(outcome, shape, has_index_axis="index" in self.values)


@entry_point
def sweep(
    key: Array,
    trial: Trial,
    grid: Grid,
    *,
    num_reps: int,
    quantiles: Sequence[float] = (),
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
        trial: `trial(key, **cell)` returns a dict or NamedTuple of numbers or arrays.
        grid: A dict of lists, which are crossed, or a list of cells, each a dict. A dict in place of an
            axis's list names its values. Floats and arrays are traced; other values are static.
        num_reps: Replications in each cell.
        quantiles: Also estimate these quantiles of each metric, such as `[0.5, 0.95]`, in bounded memory.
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
    levels = _levels_by_column(quantiles)
    cells, chunking = Cells.of(grid, [*_ROW_FIELDS, *levels]), Chunking.checked(mesh, chunk_size)
    settings = {
        "kind": "sweep",
        "key": HostKey.of(key).data,
        "grid": cells.given,
        "num_reps": int(num_reps),
        "keep": keep,
        "batched or block_size": batched and block_size,
    }
    settings |= {"quantiles": "some"} if levels else {}  # a sketch serves any of them
    key = key if batched else as_threefry(key)  # the one generator whose draws `vmap` leaves alone
    host_key, reader = HostKey.of(key), Reader()
    absorb = partial(moments.absorb, moments.Extras(num_reps if keep else 0, bool(levels)))
    reduce = moments.reduce_with_quantiles if levels else moments.reduce

    def tally(_: list[Totals], own: Totals) -> tallies.Tally:
        return tallies.Summed(reduce, moments.merge, own)

    def stage_of(labels: tables.Row, values: tables.Row) -> Stage:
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

        return Stage(
            labels, [cell], num_reps, size, lambda _: simulate, lambda _: absorb, None if keep else tally
        )

    stages = [*map(stage_of, cells.labels, cells.values)]
    totals = run_stages(stages, chunking, checkpoint, settings, show_progress=progress)
    rows = _rows(cells, totals, num_reps, levels)
    return SweepResult(rows, _samples(totals, cells.shape) if keep else None)


def _levels_by_column(quantiles: Sequence[float]) -> dict[str, float]:
    levels = np.ravel(np.asarray(quantiles, float))
    checks.SHARE.check(quantiles=levels)
    return {f"q{100 * level:.10g}": level for level in levels.tolist()}


def _block(shared: tuple[HostKey, Traceable], first: Array) -> dict[str, Array]:
    key, (cell, size) = shared[0].key, shared[1].value
    return jax.vmap(partial(cell, key))(first + jnp.arange(size, dtype=first.dtype))


def _whole_block(shared: tuple[HostKey, Traceable], first: Array) -> dict[str, Array]:
    key, (cell, _) = shared[0].key, shared[1].value
    return cell(key, first)


def _metrics(outcome: PyTree, shape: tuple[int, ...], has_index_axis: bool) -> dict[str, Array]:
    outcome = outcome._asdict() if hasattr(outcome, "_asdict") else outcome
    if not isinstance(outcome, Mapping) or not outcome or not all(isinstance(name, str) for name in outcome):
        raise ValueError(f"trial must return a dict of named metrics, got {type(outcome).__name__}")
    metrics = {name: jnp.asarray(value) for name, value in outcome.items() if value is not None}
    for name, value in metrics.items():
        if value.shape[: len(shape)] != shape or jnp.iscomplexobj(value) or not value.size:
            expected = f"have a first axis of {shape[0]} replications, and " if shape else ""
            raise ValueError(
                f"trial's metric {name!r} must {expected}hold real numbers; got {value.dtype}{list(value.shape)}"
            )
    if has_index_axis and any(value.shape != shape for value in metrics.values()):
        raise ValueError(
            "grid must not use the name index, which numbers the entries of a metric that is an array"
        )
    return metrics


def _rows(cells: Cells, totals: list[Totals], num_reps: int, levels: dict[str, float]) -> list[tables.Row]:
    summaries = [*map(moments.summaries, totals)]
    has_arrays = any(None not in entries for cell in summaries for entries in cell.values())
    rows = []
    for labels, own_totals, own_summaries in zip(cells.labels, totals, summaries):
        for metric, entries in own_summaries.items():
            found = (
                estimates(own_totals, metric, [*levels.values()]) if levels else np.empty((len(entries), 0))
            )
            for (index, summary), values in zip(entries.items(), found.tolist()):
                row = (
                    labels | {"metric": metric} | ({"index": index} if has_arrays else {}) | summary._asdict()
                )
                rows.append(row | {"num_invalid": num_reps - summary.num_valid} | dict(zip(levels, values)))
    return rows


def _samples(totals: list[Totals], grid_shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """Where a cell lacks a metric, or has a shorter array of it, NaN fills the rest."""
    samples = {}
    for name in dict.fromkeys(name for cell in totals for name in cell if name.startswith("samples/")):
        kept = {index: cell[name] for index, cell in enumerate(totals) if name in cell}
        num_axes = max(values.ndim for values in kept.values())
        kept = {index: np.expand_dims(own, (*range(own.ndim, num_axes),)) for index, own in kept.items()}
        shape = np.max([values.shape for values in kept.values()], 0)
        stacked = np.full((len(totals), *shape), np.nan)
        for index, values in kept.items():
            stacked[index][tuple(slice(size) for size in values.shape)] = values
        samples[name.removeprefix("samples/")] = stacked.reshape(*grid_shape, *shape)
    return samples
