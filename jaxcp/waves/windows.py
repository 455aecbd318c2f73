"""The stretches of periods that a shock might occupy."""

import numpy as np

_PASSING_DISCOUNT = 0.85  # passing shocks have many more shapes than lasting ones, and would drown them


def windows(num_periods: int, shortest_passing: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Every lasting shock, and passing ones on a grid that coarsens with their length.

    Returns each one's contrast `[periods, windows]`, inside minus outside and of unit length, and its discount.
    """
    pairs = [(start, num_periods) for start in range(1, num_periods)]
    length = shortest_passing
    while length < num_periods - 1:
        pairs += [(start, start + length) for start in range(1, num_periods - length, max(1, length // 4))]
        length += max(1, length // 3)
    start, end = np.array(pairs).T
    time = np.arange(num_periods)[:, None]
    centred = ((time >= start) & (time < end)) - (end - start) / num_periods
    discount = np.where(end == num_periods, 1, _PASSING_DISCOUNT)
    return centred / np.linalg.norm(centred, axis=0), discount
