"""Piecewise constant signals to try detectors on.

The five fixed ones are those of Fryzlewicz (2014), "Wild binary segmentation for multiple change-point detection",
appendix B. It counts points from 1, so each change is one lower here.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike

from jaxcp import noise as noises
from jaxcp.backend.compiling import program
from jaxcp.backend.entry import entry_point
from jaxcp.base import checks


class Signal(NamedTuple):
    """A series without its noise. `compare` takes one as an alternative."""

    mean: Array
    """`[n]`."""
    is_change: Array
    """`[n]`, true at the first point of each new segment."""
    sd: Array
    """That of the noise which goes with it."""

    @entry_point
    def draw(self, key: Array, noise: noises.Noise | None = None) -> Array:
        """`mean + sd * noise`, with Gaussian noise by default."""
        noise = noises.gaussian() if noise is None else noise
        checks.check_noise(noise=noise)
        return self.mean + jnp.expand_dims(self.sd, -1) * noises.draw(noise, key, self.mean.shape)


def blocks() -> Signal:
    """2,048 points with 11 changes, after Donoho and Johnstone (1994)."""
    changes = 204, 266, 307, 471, 511, 819, 901, 1331, 1556, 1597, 1658
    levels = 0, 14.64, -3.66, 7.32, -7.32, 10.98, -4.39, 3.29, 19.03, 7.68, 15.37, 0
    return _fixed(2048, changes, levels, sd=10)


def fms() -> Signal:
    """497 points with 6 changes, after Frick, Munk and Sieling (2014)."""
    levels = -0.18, 0.08, 1.07, -0.53, 0.16, -0.69, -0.16
    return _fixed(497, (138, 225, 242, 299, 308, 332), levels, sd=0.3)


def mix() -> Signal:
    """560 points with 13 changes, which get smaller as the segments get longer."""
    changes = 10, 20, 40, 60, 90, 120, 160, 200, 250, 300, 360, 420, 490
    return _fixed(560, changes, (7, -7, 6, -6, 5, -5, 4, -4, 3, -3, 2, -2, 1, -1), sd=4)


def teeth() -> Signal:
    """140 points that switch between 0 and 1 after every 10."""
    return _fixed(140, range(10, 140, 10), (0, 1) * 7, sd=0.4)


def stairs() -> Signal:
    """150 points that rise by 1 after every 10."""
    return _fixed(150, range(10, 150, 10), range(1, 16), sd=0.3)


def _fixed(n: int, changes: Sequence[int], levels: Sequence[float], sd: float) -> Signal:
    is_change = np.isin(np.arange(n), changes)
    mean = np.array(levels, float)[is_change.cumsum()]
    return Signal(
        checks.as_floats(mean, "mean"), jax.device_put(is_change), checks.as_floats(float(sd), "sd")
    )


@entry_point
def steps(
    key: Array,
    n: int,
    num_changes: int,
    *,
    min_size: int | None = None,
    min_jump: ArrayLike = 1.0,
    max_jump: ArrayLike = 3.0,
    sd: ArrayLike = 1.0,
) -> Signal:
    """A signal that starts at 0, and steps up or down at random places.

    Args:
        key: A random key.
        n: The length.
        num_changes: How many steps it takes; static.
        min_size: The fewest points in a segment. By default a quarter of their mean length, and at least 1.
        min_jump: The steps' sizes are uniform from this to `max_jump`, in the units of `mean`.
        max_jump: The largest size.
        sd: That of the noise.
    """
    checks.check_static_count(n=n)
    checks.check_static_count(minimum=0, num_changes=num_changes)
    num_segments = num_changes + 1
    min_size = max(n // (4 * num_segments), 1) if min_size is None else min_size
    checks.check_static_count(min_size=min_size)
    if num_segments * min_size > n:
        raise ValueError(
            f"n must be at least {num_segments * min_size} for {num_changes} changes and min_size={min_size}, got {n}"
        )
    checks.POSITIVE.check_scalar(min_jump=min_jump, max_jump=max_jump)
    checks.NON_NEGATIVE.check_scalar(sd=sd)
    if not isinstance(min_jump, jax.core.Tracer):
        checks.Rule(f"at least min_jump = {min_jump}", lambda jump: jump >= min_jump).check(max_jump=max_jump)
    return _steps(checks.as_key(key), min_size, min_jump, max_jump, sd, n=n, num_changes=num_changes)


@partial(program, static=("n", "num_changes"))
def _steps(
    key: Array,
    min_size: int,
    min_jump: ArrayLike,
    max_jump: ArrayLike,
    sd: ArrayLike,
    n: int,
    num_changes: int,
) -> Signal:
    place_key, size_key, sign_key = jax.random.split(key, 3)
    shape, num_spare = (num_changes,), n - (num_changes + 1) * min_size
    spare_before = jnp.sort(jax.random.randint(place_key, shape, 0, num_spare + 1))
    changes = spare_before + min_size * jnp.arange(1, num_changes + 1)
    sizes = jax.random.uniform(size_key, shape, minval=min_jump, maxval=max_jump)
    jumps = sizes * jax.random.rademacher(sign_key, shape)
    is_change = jnp.zeros(n, bool).at[changes].set(True)
    levels = jnp.cumulative_sum(jumps, include_initial=True)
    mean = levels[is_change.cumsum()]
    is_right = (
        checks.POSITIVE.holds(min_jump) & jnp.less_equal(min_jump, max_jump) & checks.NON_NEGATIVE.holds(sd)
    )
    return Signal(jnp.where(is_right, mean, jnp.nan), is_change, jnp.asarray(sd, float))
