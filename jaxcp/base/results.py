"""Results that several packages return."""

from typing import NamedTuple

from jax import Array


class Calibration(NamedTuple):
    """A threshold, and how well the simulation fixes it."""

    threshold: Array
    """Detect when the statistic is above it."""
    std_error: Array
    num_invalid: Array
    """Null series whose statistic was NaN. They are left out."""
    valid: Array
    """Whether enough null series remained."""
