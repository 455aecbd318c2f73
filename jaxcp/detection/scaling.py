"""The scale on which a packed series is fitted: as it is, or by its logarithms."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcp import scales
from jaxcp.detection.medians import mean_where, typical_size
from jaxcp.detection.stretches import earlier
from jaxcp.single.ar1 import inside

LOG_EVIDENCE = 8.0  # in -2 log likelihood; with less, the series is left as it is
_FARTHEST = 1e9  # in typical moves
_LEAST_RATIO = 1e-7
_MOST_MOVE = 4  # times the median of those around it


class Scale(NamedTuple):
    """The map from a series' values to the numbers that are fitted."""

    centre: Array
    unit: Array
    ratio_base: Array  # what the centre stands for, if logarithms are taken; else 0

    @classmethod
    def plain(cls, values: Array, size: Array) -> "Scale":
        """The level and the unit are robust, so that no spike, however large, costs digits."""
        has_moved = inside(size, values).at[0].set(False)
        centre = scales.nearest_medians(values, size)[0]
        return cls(centre, typical_size(values - earlier(values), has_moved), jnp.zeros_like(centre))

    def apply(self, values: Array) -> Array:
        """From the data's units."""
        moved = values - self.centre
        logged = self.ratio_base * jnp.log1p((moved / self.ratio_base).clip(_LEAST_RATIO - 1))
        return (jnp.where(self.ratio_base > 0, logged, moved) / self.unit).clip(-_FARTHEST, _FARTHEST)

    def undo(self, z: Array) -> Array:
        """Back to the data's units."""
        moved = z * self.unit
        unlogged = self.ratio_base * jnp.expm1(moved / self.ratio_base)
        return self.centre + jnp.where(self.ratio_base > 0, unlogged, moved)

    def log_ratio(self, z: Array) -> Array:
        """The log of a level over the centre, if logarithms are taken; else 0."""
        return jnp.where(self.ratio_base > 0, z * self.unit / self.ratio_base, 0)

    def slope(self, z: Array) -> Array:
        """The derivative of `undo`."""
        return self.unit * jnp.exp(self.log_ratio(z))

    def deviance(self, adjusted: Array, season: Array, size: Array) -> Array:
        """How unlikely the moves are if they are of one size on this scale, as in Box and Cox (1964)."""
        has_moved = inside(size, adjusted).at[0].set(False)
        moves = jnp.where(has_moved, abs(adjusted - earlier(adjusted)), 0)
        moves = jnp.minimum(moves, _MOST_MOVE * scales.nearest_medians(moves, size))
        # A mean of two points goes with the move between them, where a median would ignore skewed noise.
        medians = scales.nearest_medians(adjusted, size)
        level = adjusted.clip(medians - moves - earlier(moves), medians + moves + earlier(moves)) + season
        return (
            2 * size * (jnp.log(mean_where(moves, has_moved)) + mean_where(self.log_ratio(level), has_moved))
        )
