"""What the checks on single geos find, and the rule for which findings matter."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxcp.waves.geo_noise import PerGeo
from jaxcp.waves.regression import TINY, product

Cells = Bool[Array, "cells geos"]

_MATERIAL_SHARE = 0.03  # of a cell's total in a period
_BRIEF = 6  # periods; a shorter shock must be larger, as the noise of its mean is
_EVEN_SHARE = 0.2  # of the level goes to all geos alike, and the rest to the large ones


class GeoShocks(NamedTuple):
    """Each geo's likeliest shock of one kind. The rest means something only where `is_shocked`."""

    is_shocked: Bool[Array, " geos"]
    p_value: PerGeo  # allows for all geos and windows
    onset: Int[Array, " geos"]
    end: Int[Array, " geos"]
    size: PerGeo
    covered: Bool[Array, "geos periods"]  # the periods that it plausibly covers
    deviation: Float[Array, "geos periods"]

    def replaced(self, is_replaced: Bool[Array, " geos"], other: "GeoShocks") -> "GeoShocks":
        """With `other`'s shock for some geos. The periods of both stay covered."""

        def choose(own: Array, others: Array) -> Array:
            return jnp.where(is_replaced.reshape(-1, *[1] * (own.ndim - 1)), others, own)

        covered = (self.covered & self.is_shocked[:, None]) | (other.covered & other.is_shocked[:, None])
        return jax.tree.map(choose, self, other)._replace(covered=covered)


def cell_total(values: Array, cells: Cells) -> Array:
    """For each geo, the sum of `values` over its cell."""
    members = cells.astype(values.dtype)
    return product(members.T, product(members, values))


def share_of_cell(values: PerGeo, cells: Cells) -> PerGeo:
    """Each geo's share of its cell's sum of non-negative `values`."""
    values = values / (values.max() + jnp.finfo(values.dtype).tiny)
    return values / (cell_total(values, cells) + TINY)


def bonferroni_weights(share: PerGeo) -> PerGeo:
    """Weights that sum to 1, and favour the geos with a large share of their cell."""
    return _EVEN_SHARE / len(share) + (1 - _EVEN_SHARE) * share / (share.sum() + TINY)


def is_material(
    is_significant: Bool[Array, " geos"], size: PerGeo, length: Array, level: PerGeo, cells: Cells
) -> Array:
    """The significant shocks, in the cells whose total they move enough between them."""
    impact = jnp.abs(size) * jnp.sqrt(jnp.minimum(length.astype(size.dtype) / _BRIEF, 1))
    moved = cell_total(jnp.where(is_significant, impact, 0), cells)
    return is_significant & (moved >= _MATERIAL_SHARE * cell_total(jnp.abs(level), cells))
