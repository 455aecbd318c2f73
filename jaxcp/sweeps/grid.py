"""A trial, replicated in every cell of a grid."""

import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxcp import tables
from jaxcp.core import checks, devices
from jaxcp.core.callables import HostKey, Traceable
from jaxcp.core.fusion import equations
from jaxcp.sweeps.checkpoint import Checkpoint, Totals
from jaxcp.sweeps.runner import Outcomes, Runner, Stage, check_reps

_ROW_FIELDS = ("metric", "mean", "std_error", "num_valid", "num_invalid")
_BLOCK_ELEMENTS = 2**19
_WIDEST_BLOCK = 4096


@dataclasses.dataclass(frozen=True, repr=False)
class SweepResult(tables.Tabular):
    """The mean of each metric in each cell."""

    rows: list[tables.Row]
    """The cell's values, then `metric`, `mean`, `std_error`, `num_valid` and `num_invalid`."""
    samples: dict[str, np.ndarray] | None
    """With `keep=True`, each metric's replications as `[*grid axes, num_reps]`; NaN where not valid."""

    def _table(self) -> tuple[list[tables.Row], None]:
        return self.rows, None


class _Cell(NamedTuple):
    trial: Callable[..., Any]
    values: dict[str, Any]
    block_size: int


def sweep(
    key: Array,
    trial: Callable[..., Any],
    grid: Mapping[str, Iterable[Any]],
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
            largest array. It never changes the draws.
        mesh: The devices to use; all by default.
        checkpoint: A file to save progress to, and to resume from if it exists.
        block_size: The `size` of a batched trial. It does change the draws.
        progress: Show a bar on standard error once the run has taken two seconds.
    """
    host_key = HostKey.of(checks.as_key(key))
    checks.check_callable("(key, **cell)", trial=trial)
    check_reps(num_reps=num_reps, block_size=block_size)
    axes = _axes(grid)
    cells = [dict(zip(axes, values)) for values in itertools.product(*axes.values())]
    settings = {"kind": "sweep", "key": host_key.data, "grid": axes, "num_reps": num_reps, "keep": keep}
    saved = Checkpoint(checkpoint, {**settings, "batched or block_size": batched and block_size})

    with Runner(mesh, chunk_size, saved, num_reps * len(cells), progress) as runner:
        totals = []
        for values in cells:
            size = block_size if batched else min(_fitting_width(host_key, trial, values), num_reps)
            if chunk_size is not None and not batched:
                size = min(size, chunk_size)
            shared = host_key, Traceable.of(_Cell(trial, values, size))
            simulate = partial(devices.map_blocks, _whole_block if batched else _block, runner.mesh, shared)
            absorb = partial(_absorb, num_reps if keep else 0)
            totals.append(runner.run(Stage(num_reps, size, simulate, absorb)))

    rows = [row for values, cell_totals in zip(cells, totals) for row in _rows(values, cell_totals, num_reps)]
    return SweepResult(rows, _samples(totals, axes, num_reps) if keep else None)


def _axes(grid: Any) -> dict[str, list[Any]]:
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


@jax.jit
def _replicate(key: Array, call: Traceable) -> dict[str, Array]:
    trial, values = call.value
    return _metrics(trial(key, **values), ())


def _fitting_width(key: HostKey, trial: Callable[..., Any], values: dict[str, Any]) -> int:
    """How many replications can run side by side with their largest array still in the cache."""
    traced = _replicate.trace(key.key, Traceable.of((trial, values))).jaxpr
    sizes = (getattr(out.aval, "size", 1) for equation in equations(traced.jaxpr) for out in equation.outvars)
    fitting = max(1, _BLOCK_ELEMENTS // max(1, max(sizes, default=1)))
    return min(_WIDEST_BLOCK, 2 ** int(math.log2(fitting)))


def _block(shared: tuple[HostKey, Traceable], first: Array) -> dict[str, Array]:
    key, cell = shared[0].key, shared[1].value
    call = Traceable.of((cell.trial, cell.values))
    indices = first + jnp.arange(cell.block_size, dtype=first.dtype)
    return jax.vmap(lambda index: _replicate(jax.random.fold_in(key, index), call))(indices)


def _whole_block(shared: tuple[HostKey, Traceable], first: Array) -> dict[str, Array]:
    key, cell = shared[0].key, shared[1].value
    outcome = cell.trial(jax.random.fold_in(key, first), cell.block_size, **cell.values)
    return _metrics(outcome, (cell.block_size,))


def _metrics(outcome: Any, shape: tuple[int, ...]) -> dict[str, Array]:
    outcome = outcome._asdict() if hasattr(outcome, "_asdict") else outcome
    if not isinstance(outcome, Mapping) or not outcome or not all(isinstance(name, str) for name in outcome):
        raise ValueError(f"trial must return a dict of named metrics, got {type(outcome).__name__}")
    metrics = {name: jnp.asarray(value) for name, value in outcome.items()}
    for name, value in metrics.items():
        if value.shape != shape or jnp.iscomplexobj(value):
            expected = f"have shape {shape}, one real number a replication" if shape else "be a real scalar"
            raise ValueError(f"trial's metric {name!r} must {expected}; got {value.dtype}{list(value.shape)}")
    return metrics


def _absorb(num_kept: int, totals: Totals, outcomes: Outcomes, first: int) -> None:
    """Merge a chunk into each metric's count, sum and sum of squared deviations, in float64."""
    for metric, raw in outcomes.items():
        values = raw.astype(np.float64)
        if "valid" in outcomes and metric != "valid":
            values[outcomes["valid"] == 0] = np.nan
        if f"moments/{metric}" not in totals:
            totals[f"moments/{metric}"], totals[f"samples/{metric}"] = np.zeros(3), np.full(num_kept, np.nan)
        if num_kept:
            totals[f"samples/{metric}"][first : first + len(values)] = values
        values = values[values == values]
        if len(values):
            count, total, _ = moments = totals[f"moments/{metric}"]
            with np.errstate(invalid="ignore"):
                mean = values.mean()
                between = (
                    (mean - total / count) ** 2 * count * len(values) / (count + len(values)) if count else 0
                )
                moments += len(values), values.sum(), np.square(values - mean).sum() + between


def _rows(values: dict[str, Any], totals: Totals, num_reps: int) -> Iterable[tables.Row]:
    for name, moments in totals.items():
        kind, metric = name.split("/", 1)
        if kind == "moments":
            count, total, squares = moments.tolist()
            mean = total / count if count else math.nan
            std_error = math.sqrt(squares / (count - 1) / count) if count > 1 else math.nan
            yield {
                **values,
                **dict(zip(_ROW_FIELDS, (metric, mean, std_error, int(count), num_reps - int(count)))),
            }


def _samples(totals: list[Totals], axes: dict[str, list[Any]], num_reps: int) -> dict[str, np.ndarray]:
    names = dict.fromkeys(name for cell in totals for name in cell if name.startswith("samples/"))
    shape, absent = (*map(len, axes.values()), num_reps), np.full(num_reps, np.nan)
    return {
        name.removeprefix("samples/"): np.stack([cell.get(name, absent) for cell in totals]).reshape(shape)
        for name in names
    }
