"""How large a shock would the guard catch?"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from statistics import NormalDist
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxcp.backend.devices import device_for
from jaxcp.base import checks
from jaxcp.base.tables import Cell, Row, format_cell, format_table
from jaxcp.facade.report import Report
from jaxcp.facade.tables.frames import TableLike
from jaxcp.facade.wave.panel import Layout, read_panel
from jaxcp.facade.wave.randomization import FEWEST_EARLIER_PERIODS, typical_unit
from jaxcp.waves.guard import FEWEST_PERIODS, wave_test

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_EARLIER = 100  # periods of history in a simulated wave; more would add time, and little power
_MOST_SIZES = 24
_SIZE_RATIO = 2**0.5


@dataclasses.dataclass(frozen=True, repr=False)
class WavePlan(Report):
    """The guard's power against a lasting shock to one cell, from the middle of the wave on."""

    detectable_shock: float | None
    """The smallest shock caught with probability `power`; None if no size is."""
    relative: bool
    """Whether shocks are a share of each geo's mean outcome, rather than in the outcome's unit."""
    power: float
    num_periods: int
    false_alarm_rate: float
    curve: list[Row]
    """`shock` and `power` at each size tried."""
    note: str
    _opening: list[str] = dataclasses.field(compare=False)

    def _shown(self, shock: float) -> str:
        return f"{100 * shock:.3g}%" if self.relative else format_cell(shock)

    def _summary(self) -> str:
        caught = (
            "no shock"
            if self.detectable_shock is None
            else f"a shock of {self._shown(self.detectable_shock)} to one cell"
        )
        rows = [{"shock": self._shown(row["shock"]), "caught": f"{row['power']:.0%}"} for row in self.curve]
        headline = (
            f"Over {self.num_periods} periods the guard catches {caught} {self.power:.0%} of the time, "
            f"with {self.false_alarm_rate:.1%} false alarms."
        )
        return "\n".join([*self._opening, "", *filter(None, [headline, self.note]), format_table(rows)])

    def _table(self) -> tuple[list[Row], None]:
        return self.curve, None

    def _draw(self, figure: "Figure") -> None:
        from jaxcp.facade.plots.waves import draw_plan

        draw_plan(figure, self)


def plan_wave(
    pre_period: TableLike,
    *,
    num_periods: int,
    cell_sizes: Sequence[int] | None = None,
    power: float = 0.8,
    alpha: float = 0.05,
    relative: bool | None = None,
    num_waves: int = 400,
    seed: int = 0,
    **layout: Cell,
) -> WavePlan:
    """Simulate waves from data without treatment, assigning its geos to cells afresh each time.

    Args:
        pre_period: A wave dict or long table whose cells have the planned sizes. Where it shows a test
            window, by spend or by `start`, only the periods before that are used.
        num_periods: The planned number of test periods.
        cell_sizes: The number of geos in each cell, for a table that has no cells yet. They may leave geos over.
        power: The wanted chance of catching the shock.
        alpha: The guard's false-alarm rate.
        relative: Whether a shock scales with each geo's mean; by default, if all those are positive.
        num_waves: Simulated waves for each size of shock.
        seed: For the simulation.
        layout: The long table's keywords, as for `wave_stationarity_check`.
    """
    checks.check_static_count(minimum=FEWEST_PERIODS, num_periods=num_periods)
    checks.check_static_count(num_waves=num_waves)
    checks.PROBABILITY.check_scalar(power=power, alpha=alpha)
    panel = read_panel(pre_period, Layout(**layout), has_cells=cell_sizes is None)
    history = panel.y[:, : panel.is_test.argmax() or None]
    has_data = np.isfinite(history).any(1)
    history, cell = history[has_data], panel.cell[has_data]
    num_geos, length = history.shape
    if cell_sizes is not None:
        cell = _cells_of(cell_sizes, num_geos)
    if length < FEWEST_PERIODS or np.isinf(history).any():
        raise ValueError(
            f"pre_period must hold at least {FEWEST_PERIODS} periods before the test, and no infinity"
        )
    means = np.nanmean(history, 1)
    relative = bool((means > 0).all()) if relative is None else relative
    unit = typical_unit(history)
    y, level = history / unit, means[:, None] / unit

    rng, notes = np.random.default_rng(seed), []
    geos = rng.permuted(np.tile(np.arange(num_geos), (num_waves, 1)), axis=1)[:, : len(cell)]
    if length >= num_periods:
        # The periods that a wave leaves over serve as its history.
        times = (rng.integers(0, length - num_periods + 1, (num_waves, 1)) + np.arange(length)) % length
    else:
        times = rng.integers(0, length, (num_waves, num_periods))
        y = level + (y - level) * (length / (length - 1)) ** 0.5  # a resample varies less than its source
        notes.append(
            f"The {length} pre-periods were resampled, so any drift over a longer wave is not allowed for."
        )
    waves, earlier = np.split(
        y[geos[:, :, None], times[:, None, : num_periods + _MOST_EARLIER]], [num_periods], -1
    )
    guard = partial(
        wave_test,
        cell=cell,
        history=earlier if earlier.shape[-1] >= FEWEST_EARLIER_PERIODS else None,
        alpha=alpha,
        max_breaks=1,
    )
    is_hit = cell == rng.choice(np.unique(cell), (num_waves, 1))
    pattern = (is_hit * (means[geos] if relative else 1) / unit)[..., None] * (
        np.arange(num_periods) >= num_periods // 2
    )

    @device_for(waves.size)
    def caught(shock: float) -> float:
        found = guard(jax.random.key(seed), waves + shock * pattern)
        if not found.valid.any():
            raise ValueError("this design has too few geos, cells or periods for the guard to reach alpha")
        return float(found.detected.mean())

    curve = [{"shock": 0.0, "power": caught(0.0)}]
    shock = float(np.median(np.nanstd(history, 1) / (np.abs(means) if relative else 1))) / 32
    while len(curve) <= _MOST_SIZES and curve[-1]["power"] < max(power, 0.97):
        curve.append({"shock": shock, "power": caught(shock)})
        shock *= _SIZE_RATIO
    shocks, powers = zip(*(row.values() for row in curve))
    enough = next((index for index, reached in enumerate(powers) if reached >= power), None)
    pair = slice(max((enough or 0) - 1, 0), (enough or 0) + 1)
    # Power rises with the shock about as a Normal distribution function does.
    wanted, *around = (NormalDist().inv_cdf(min(max(p, 1e-3), 1 - 1e-3)) for p in (power, *powers[pair]))
    smallest = None if enough is None else float(np.interp(wanted, around, shocks[pair]))
    return WavePlan(smallest, relative, power, num_periods, powers[0], curve, " ".join(notes), panel.opening)


def _cells_of(sizes: Sequence[int], num_geos: int) -> np.ndarray:
    if np.ndim(sizes) != 1 or len(sizes) < 2:
        raise ValueError(f"cell_sizes must list the sizes of at least two cells, got {sizes!r}")
    for size in sizes:
        checks.check_static_count(cell_sizes=size)
    if sum(sizes) > num_geos:
        raise ValueError(f"cell_sizes add up to {sum(sizes):,} geos, but only {num_geos:,} have data")
    return np.repeat(np.arange(len(sizes)), sizes)
