"""What the host asks of the array functions, and gets back."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxcp.detection.recent_change import Direction

Period = Literal["auto"] | float | Sequence[float] | None
Noise = Literal["auto", "independent"]
HostChanges = Any
"""`Changes` whose fields are NumPy arrays."""


class Question(NamedTuple):
    """The options of `find_changes`. `time` and `weights` have an entry for each row."""

    time: np.ndarray
    weights: np.ndarray
    period: Period
    likely_periods: Sequence[float]
    noise: Noise
    alpha: float


class Watch(NamedTuple):
    """The further options of `recent_change`, which has no `noise`."""

    recent: int = 15
    reference: int | None = None
    direction: Direction = "both"
    min_change: float = 0.0
