"""The level of each segment."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Bool, Float

from jaxcp.backend.batching import on_flat_batch, sharded_like
from jaxcp.backend.compiling import program
from jaxcp.backend.entry import entry_point
from jaxcp.backend.shapes import Work, in_rounded_shape
from jaxcp.base import checks
from jaxcp.costs.series import Series

_WORK = Work("segment_means", lambda n: 10, timed=True)


@entry_point
def segment_means(
    y: Float[ArrayLike, "*batch n"],
    is_change: Bool[ArrayLike, "*batch n"],
    *,
    weights: Float[ArrayLike, "*batch n"] | None = None,
) -> Float[Array, "*batch n"]:
    """The mean of each point's segment, at missing points too.

    Args:
        y: The series, with time last.
        is_change: A mask, as from `segment`. It broadcasts, so `is_change[..., None, :]` serves several channels.
        weights: Each point's precision. For a rate, pass `y / weights` as the series.

    Returns:
        The levels: NaN in a segment with no observed point, and throughout a series with an infinity.
    """
    y, mask = checks.as_series(y), checks.as_numbers(is_change, "is_change")
    if mask.dtype != np.bool_ or mask.shape[-1:] != y.shape[-1:]:
        raise ValueError(
            f"is_change must be a boolean mask of shape [..., {y.shape[-1]}], got {mask.dtype} of shape {mask.shape}"
        )
    checks.check_per_series(y.shape[:-1], is_change=jax.ShapeDtypeStruct(mask.shape[:-1], bool))
    return in_rounded_shape(
        _WORK, _segment_means, (Series(y, checks.as_weights(weights, y.shape)), mask), None
    )


@program
def _segment_means(arrays: tuple[Series, Array]) -> Array:
    series, shape = arrays[0].broadcast(None), arrays[0].y.shape
    y = series.observed()
    weights = jnp.ones_like(y) if series.weights is None else series.weights
    is_change = sharded_like(y, y.ndim - 1, jnp.broadcast_to(arrays[1], shape).astype("int32"))

    def of_rows(rows: tuple[Array, Array, Array], _: object) -> Array:
        return jax.vmap(lambda *row: means_and_weights(*row)[0])(*rows)

    return on_flat_batch(of_rows, shape[:-1], (y, weights, is_change), fold_vmap=False)


def means_and_weights(y: Array, weights: Array, is_change: Array) -> tuple[Array, Array]:
    """For each point of one series, the mean of its segment and that segment's weight."""
    segment, is_observed = jnp.cumsum(is_change, dtype="int32"), jnp.isfinite(y)
    x, weights = jnp.where(is_observed, y, 0), jnp.where(is_observed, weights, 0)

    def total(values: Array) -> Array:
        return jax.ops.segment_sum(values, segment, len(y) + 1, indices_are_sorted=True)[segment]

    weight = total(weights)
    share = weights / jnp.where(weight > 0, weight, 1)
    # A long sum at a far level drifts, so each pass corrects the one before.
    mean = total(share * x)
    for _ in range(2):
        mean += total(share * (x - mean))
    return jnp.where((weight > 0) & ~jnp.isinf(y).any(), mean, jnp.nan), weight
