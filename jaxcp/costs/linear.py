"""The cost of a line, by the recursive residuals of Brown, Durbin and Evans (1975)."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcp.base.special import compensated_add
from jaxcp.base.types import Number
from jaxcp.costs.base import Cost


class LineStats(NamedTuple):
    """The line is kept as its offset from the last point and its slope, which both stay small."""

    last: Number = 0.0
    offset: Number = 0.0
    slope: Number = 0.0
    squares: Number = 0.0
    squares_lost: Number = 0.0  # to rounding


class Linear(Cost):
    """The sum of squared deviations from the segment's least-squares line. Time counts observed points."""

    in_squared_units: ClassVar = True
    ignores_level: ClassVar = True
    num_parameters: ClassVar = 2

    def empty(self) -> LineStats:
        return LineStats()

    def add(self, stats: LineStats, x: Array, count: Array) -> LineStats:
        forecast_error = jnp.where(count == 0, 0, (x - stats.last) - stats.offset - stats.slope)
        weight = 1 / ((count + 1) * (count + 2))
        residual = forecast_error * count * (count - 1) * weight  # what the new line leaves of it
        squares, squares_lost = compensated_add(stats.squares, stats.squares_lost, forecast_error * residual)
        return LineStats(
            last=jnp.broadcast_to(x, residual.shape),
            offset=-residual,
            slope=stats.slope + 6 * weight * forecast_error,
            squares=squares,
            squares_lost=squares_lost,
        )

    def score(self, stats: LineStats, count: Array) -> Array:
        return jnp.asarray(stats.squares)
