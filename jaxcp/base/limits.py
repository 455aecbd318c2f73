"""Refuse work that would take hours, before any of it starts.

Work is counted in steps of BOCD's recursion, one point against one run length: 1 to 3 ns on a CPU core.
"""

import math

MOST_STEPS_A_SERIES = 2.5e11
MOST_STEPS_A_CALL = 3e12
_LIGHT_SERIES = 10**8  # any number of these may share a call: the batch's size is then the whole cause


def check_work(name: str, shape: tuple[int, ...], steps_a_series: float, remedy: str) -> None:
    """Check the work on series of shape `[..., n]`."""
    num_series, n = math.prod(shape[:-1]), shape[-1]
    if steps_a_series > MOST_STEPS_A_SERIES:
        raise ValueError(
            f"{name} is too long for this work: {n:,} points would take {steps_a_series:.1e} steps, "
            f"and the limit is {MOST_STEPS_A_SERIES:.1e}; {remedy}"
        )
    if steps_a_series > _LIGHT_SERIES and num_series * steps_a_series > MOST_STEPS_A_CALL:
        raise ValueError(
            f"{name} is too large for one call: {num_series:,} series of {n:,} points would take "
            f"{num_series * steps_a_series:.1e} steps, and the limit is {MOST_STEPS_A_CALL:.1e}; "
            f"split the batch, or {remedy}"
        )
