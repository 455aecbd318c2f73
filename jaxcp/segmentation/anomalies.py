"""Collective and point anomalies: CAPA (Fisch, Eckley and Fearnhead, 2022), for changes in the mean."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import ArrayLike, Float

from jaxcp import costs, scales
from jaxcp.backend.batching import map_series, on_flat_batch, sharded_like
from jaxcp.backend.compiling import program
from jaxcp.backend.entry import entry_point
from jaxcp.backend.loops import loop_nest
from jaxcp.backend.shapes import Work, in_rounded_shape
from jaxcp.base import checks, limits, precision
from jaxcp.costs.series import Costed, Series, pack_for_cost
from jaxcp.masks import trace_back
from jaxcp.segmentation.means import means_and_weights
from jaxcp.segmentation.offers import Rules
from jaxcp.segmentation.partitioning import check_length, laid_out, partitions

_WORK = Work("anomalies", lambda n: 500, timed=("in_stretch", "is_point", "is_start"))
_FEWEST_POINTS = 5
_FARTHEST = 1e15  # in noise sds; the square must fit a float32


class _Default(NamedTuple):
    """A penalty of `2 log n + constant + growth * log log n`. Its numbers were chosen on simulated noise."""

    constant: float
    growth: float

    def at(self, n: Array) -> Array:
        return 2 * jnp.log(n) + self.constant + self.growth * jnp.log(jnp.log(n))

    def with_rough_scale(self, n: Array) -> Array:
        """For the first pass, whose scale may be well off in a short series."""
        return self.at(n) * (1 + _ROUGH_POINTS / n)

    def with_fitted_scale(self, n: Array) -> Array:
        """For the second, in which a chance anomaly has raised the scale that it is judged by."""
        return self.at(n) - _SELF_MASKING / jnp.sqrt(n + _ROUGH_POINTS)


_STRETCH_PENALTY, _POINT_PENALTY = _Default(6.4, 0.5), _Default(6.2, -0.5)
_ROUGH_POINTS, _SELF_MASKING = 20, 21


class Anomalies(NamedTuple):
    """Where each series leaves its baseline."""

    in_stretch: Array
    """The observed points of stretches with a mean of their own."""
    is_point: Array
    """Single points far from the baseline, outside those stretches."""
    valid: Array
    is_start: Array
    """The first point of each stretch, which tells neighbouring ones apart."""
    scale: Array
    """The noise's sd."""


class _Options(NamedTuple):
    """One value for each series, or None for the default."""

    penalty: Array | None
    point_penalty: Array | None
    max_size: Array | None
    baseline: Array | None
    scale: Array | None


@entry_point
def anomalies(
    y: Float[ArrayLike, "*batch n"],
    *,
    penalty: ArrayLike | None = None,
    point_penalty: ArrayLike | None = None,
    min_size: int = 2,
    max_size: ArrayLike | None = None,
    baseline: ArrayLike | None = None,
    scale: ArrayLike | None = None,
) -> Anomalies:
    """Find the stretches and the single points that leave a baseline.

    It is the exact minimum of the squared distances from the baseline, in units of `scale`. A stretch may pay
    `penalty` to be measured from its own mean, and a point may pay `point_penalty` to be left out. By default,
    about 5% of series of independent Gaussian noise show an anomaly.

    Args:
        y: The series, with time last. Most of each must lie at its baseline.
        penalty: For a stretch, in units of the noise's variance.
        point_penalty: For a point, in the same units.
        min_size: The fewest observed points in a stretch.
        max_size: The most; by default any number.
        baseline: The usual level. By default a first pass segments the series, and takes the mean of the
            segments that agree with the median one.
        scale: The noise's sd; by default that about the same segments' means.
    """
    y, level = precision.centred(y)
    check_length(y)
    checks.check_static_count(min_size=min_size)
    options = _Options(penalty, point_penalty, max_size, baseline, scale)  # type: ignore[arg-type]
    checks.check_per_series(y.shape[:-1], **options._asdict())
    for (name, value), rule in zip(options._asdict().items(), _RULES):
        if value is not None:
            rule.check_known(**{name: value})
    if max_size is not None:
        checks.Rule(f"at least min_size = {min_size}", lambda size: size >= min_size).check(max_size=max_size)
    if baseline is not None and level is not None:
        options = options._replace(baseline=precision.added(baseline, -level))  # type: ignore[arg-type]
    return in_rounded_shape(_WORK, partial(_anomalies, min_size=min_size), y, y.shape[:-1], options)


_RULES = checks.NON_NEGATIVE, checks.NON_NEGATIVE, checks.COUNT, checks.FINITE, checks.POSITIVE


@partial(program, static=("min_size",))
def _anomalies(y: Array, options: _Options, min_size: int) -> Anomalies:
    def for_each_series(option: Array) -> Array:
        return sharded_like(y, y.ndim - 1, jnp.broadcast_to(option, y.shape[:-1]).astype(y.dtype))

    def of_rows(rows: tuple[Array, _Options], _: object) -> Anomalies:
        rough_scale = scales.noise_sd(rows[0]) if rows[1].scale is None else rows[1].scale
        series = pack_for_cost(Series(rows[0]), costs.Mean(), rough_scale**2)
        found = map_series(
            lambda row: _of_one(*row, min_size), (series, rows[1], rough_scale), has_own_loops=True
        )
        return jax.tree.map(lambda leaf: leaf[:, : y.shape[-1]] if leaf.ndim > 1 else leaf, found)

    return on_flat_batch(of_rows, y.shape[:-1], (y, jax.tree.map(for_each_series, options)))


class _Fit(NamedTuple):
    """The noise that a pass assumes."""

    baseline: Array
    scale: Array


def _of_one(series: Costed, options: _Options, rough_scale: Array, min_size: int) -> Anomalies:
    size, time = series.gaps.size, jnp.arange(len(series.y))
    n = jnp.maximum(size, _FEWEST_POINTS).astype(series.y.dtype)
    needs_fit = options.baseline is None or options.scale is None
    default = _Default.with_fitted_scale if options.scale is None else _Default.at
    penalty = default(_STRETCH_PENALTY, n) if options.penalty is None else options.penalty
    point_penalty = default(_POINT_PENALTY, n) if options.point_penalty is None else options.point_penalty

    def take_pass(fit: _Fit, is_last: Array) -> tuple[_Fit, tuple[Array, ...]]:
        # The first pass has no baseline, so a point outside a segment is an outlier.
        scale = jnp.where(checks.POSITIVE.holds(fit.scale), fit.scale, 1)
        z = jnp.where(time < size, jnp.clip((series.y - fit.baseline) / scale, -_FARTHEST, _FARTHEST), 0)
        idle = jnp.where(is_last, jnp.minimum(z * z, point_penalty), _POINT_PENALTY.with_rough_scale(n))
        rules = Rules(jnp.where(is_last, penalty, _STRETCH_PENALTY.with_rough_scale(n)), min_size)
        if options.max_size is not None:
            rules = rules._replace(
                max_size=jnp.where(is_last, jnp.minimum(options.max_size, n), n).astype("int32")
            )
        is_start, is_idle, is_done = _partition(
            series._replace(points=series.points._replace(x=z)), rules, idle
        )
        is_fitted = ~is_idle & (time < size)
        refit = _refitted(fit._replace(scale=scale), jnp.where(is_fitted, z, jnp.nan), is_start, options, n)
        return refit, (is_fitted, is_idle & (z * z > point_penalty), is_start & is_fitted, is_done, fit.scale)

    first = _Fit(series.y[0] if options.baseline is None else options.baseline, rough_scale)
    if options.baseline is None:
        first = first._replace(
            baseline=jnp.nan_to_num(scales.median(jnp.where(time < size, series.y, jnp.nan)))
        )
    _, passes = lax.scan(take_pass, first, jnp.array([False, True] if needs_fit else [True]))
    in_stretch, is_point, is_start, _, scale = (by_pass[-1] for by_pass in passes)

    valid = series.valid & passes[3].all() & checks.POSITIVE.holds(passes[4]).all()
    valid &= size >= (_FEWEST_POINTS if needs_fit else 1)
    for rule, option in zip(_RULES, options):
        valid &= True if option is None else rule.holds(option)
    in_stretch, is_point, is_start = (
        series.gaps.unpack(mask & valid, False) for mask in (in_stretch, is_point, is_start)
    )
    return Anomalies(in_stretch, is_point, valid, is_start, jnp.where(valid, scale, jnp.nan))


def _partition(series: Costed, rules: Rules, idle: Array) -> tuple[Array, Array, Array]:
    """Where each piece starts, which points are outside all segments, and whether the search came to its end."""
    search = partial(partitions, series, laid_out(series), rules, limits.MOST_STEPS_A_SERIES, idle=idle)
    found, num_pairs = loop_nest(search)()
    time, size = jnp.arange(len(idle), dtype="int32"), series.gaps.size
    is_start = trace_back(size, found.start) | (time == 0)
    is_end = jnp.roll(is_start, -1) | (time == size - 1)
    end = lax.cummin(jnp.where(is_end, time, len(time)), reverse=True)
    return is_start, found.is_idle[end], num_pairs <= limits.MOST_STEPS_A_SERIES


def _refitted(fit: _Fit, z: Array, is_start: Array, options: _Options, n: Array) -> _Fit:
    """The baseline and the scale, from a segmentation of `z`, which is NaN at outliers."""
    level, length = means_and_weights(z, jnp.ones_like(z), is_start)
    level = jnp.where(z == z, level, jnp.nan)
    distance = abs(level - scales.median(level))
    nearest = jnp.nanargmin(distance)
    gain = (level - level[nearest]) ** 2 / (1 / length + 1 / length[nearest])
    baseline = jnp.nanmean(jnp.where(gain < _STRETCH_PENALTY.at(n), z, jnp.nan))
    freedom = jnp.sum(z == z) - jnp.sum(is_start & (z == z))
    scale = jnp.sqrt(jnp.nansum((z - level) ** 2) / freedom)
    return _Fit(
        baseline=fit.baseline + (fit.scale * baseline if options.baseline is None else 0),
        scale=fit.scale * (jnp.where(scale > 0, scale, 1) if options.scale is None else 1),
    )
