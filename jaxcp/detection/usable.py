"""Which of a series' points are readings of their own: neither fill values nor repeats of a held one."""

import jax.numpy as jnp
from jax import Array

from jaxcp.base.arrays import take
from jaxcp.base.gaps import Gaps
from jaxcp.detection.medians import typical_size
from jaxcp.detection.stretches import earlier, first_of_stretch, later

_LEAST_FILL, _FILL_RATIO = 1e19, 1e6  # a fill value is this large, and this many times the typical value
_FEWEST_ORDINARY = 5
# Of the runs of equal values, the share that are longer than one point
_LEAST_HELD_SHARE, _SURELY_HELD_SHARE = 1 / 3, 0.9
# Counts tie by chance, and then also return to the value before. A held count does so less often.
_MOST_RETURNING_SHARE, _MOST_RETURNING_IF_SURE = 0.2, 0.5
_FEWEST_HOLDS, _SURELY_MANY_HOLDS = 4, 20
_LONGEST_HOLD = 4  # times the mean run; a longer run shows that the value stayed


def is_fill(values: Array, is_given: Array) -> Array:
    """Such as 1e20 and 9.97e36, which instruments and file formats write for a missing value."""
    is_huge = is_given & (abs(values) >= _LEAST_FILL)
    is_ordinary = is_given & ~is_huge
    is_apart = abs(values) > _FILL_RATIO * typical_size(values, is_ordinary)
    return is_huge & is_apart & ((is_ordinary & (values != 0)).sum() >= _FEWEST_ORDINARY)


def without_held_values(values: Array, is_usable: Array) -> Gaps:
    """A reading that is repeated until the next one counts once."""
    gaps = Gaps.of(jnp.where(is_usable, values, jnp.nan))
    packed, index = gaps.pack(values, 0), jnp.arange(len(values), dtype="int32")
    is_inside = index < gaps.size
    starts = is_inside & ((packed != earlier(packed)) | (index == 0))
    start = first_of_stretch(index, starts)
    num_runs = starts.sum(dtype="int32").clip(1)

    held_share = (starts & later(is_inside & ~starts)).sum() / num_runs
    two_runs_before = take(packed, (earlier(start) - 1).clip(0))
    returning_share = (starts & (packed == two_runs_before)).sum() / num_runs
    most_returning = jnp.where(
        held_share > _SURELY_HELD_SHARE, _MOST_RETURNING_IF_SURE, _MOST_RETURNING_SHARE
    )
    # A few long runs are levels without noise.
    mean_run = gaps.size / num_runs
    are_many = (num_runs >= _FEWEST_HOLDS) & (num_runs >= jnp.minimum(mean_run / 2, _SURELY_MANY_HOLDS))
    is_held = are_many & (held_share > _LEAST_HELD_SHARE) & (returning_share < most_returning)

    longest = jnp.where(is_held, _LONGEST_HOLD * gaps.size // num_runs, 1)
    is_kept = gaps.unpack((index - start) % longest == 0, False)
    return Gaps.of(jnp.where(is_kept, values, jnp.nan))
