"""The cost of a line in time."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcp.backend.snapshots import revised
from jaxcp.costs.base import Mergeable, Part, Points
from jaxcp.costs.levels import Level, contrast_weight, shares


class LineStats(NamedTuple):
    """A segment's least-squares line, which passes through its means."""

    mean: Level
    mean_time: Level
    slope: Array
    time_squares: Array  # about the mean time; the slope's precision
    squares: Array  # about the line


class _Slopes(NamedTuple):
    """Two parts hold three estimates of one slope: each part's own, and that from one's means to the other's."""

    pooled: Array
    precision: Array
    disagreement: Array  # their weighted sum of squares, which is what one line costs more than two

    @classmethod
    def of(cls, earlier: Part, later: Part) -> "_Slopes":
        a, b, weight = earlier.stats, later.stats, contrast_weight(earlier, later)
        rise, run = b.mean.above(a.mean), b.mean_time.above(a.mean_time)
        precision = a.time_squares + b.time_squares + weight * run * run
        inverse = 1 / jnp.where(precision > 0, precision, 1)
        share_a, share_b = a.time_squares * inverse, b.time_squares * inverse
        miss_a, miss_b = rise - a.slope * run, rise - b.slope * run
        within = share_a * b.time_squares * (a.slope - b.slope) ** 2
        return cls(
            pooled=share_a * a.slope + share_b * b.slope + weight * run * inverse * rise,
            precision=precision,
            disagreement=within + weight * (share_a * miss_a**2 + share_b * miss_b**2),
        )


class Linear(Mergeable):
    """The sum of squared deviations from the segment's least-squares line. A missing point takes up its time."""

    in_squared_units: ClassVar = True
    ignores_level: ClassVar = True
    split_never_raises: ClassVar = True
    is_pointwise: ClassVar = True
    num_parameters: ClassVar = 2

    def of_points(self, points: Points) -> LineStats:
        zeros, time = jnp.zeros_like(points.x), revised(points.time, "the time of a line")
        return LineStats(Level.of(points.x), Level.of(time), slope=zeros, time_squares=zeros, squares=zeros)

    def merge(self, earlier: Part, later: Part) -> LineStats:
        a, b, slopes = earlier.stats, later.stats, _Slopes.of(earlier, later)
        return LineStats(
            mean=a.mean.merged(b.mean, *shares(earlier, later)),
            mean_time=a.mean_time.merged(b.mean_time, *shares(earlier, later)),
            slope=slopes.pooled,
            time_squares=slopes.precision,
            squares=a.squares + (b.squares + slopes.disagreement),
        )

    def score(self, stats: LineStats, count: Array) -> Array:
        return stats.squares

    def gain(self, earlier: Part, later: Part) -> Array:
        return _Slopes.of(earlier, later).disagreement
