"""What CUSUM and FOCuS share: they watch the level of a stream whose noise sd is known."""

import dataclasses
from typing import ClassVar, NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxcp.base import checks
from jaxcp.base.pytrees import static
from jaxcp.base.types import Number
from jaxcp.online.detector import Detector, Setting
from jaxcp.online.origins import origin_for

_SIGNS = {"both": (1, -1), "up": (1,), "down": (-1,)}
_THRESHOLD = checks.Rule("a number of at least 0", lambda x: x >= 0)


class LevelDetector(Detector):
    """Watches each side, up or down, as a rise in the signed and standardised stream."""

    mean: Number  # None if it is unknown
    sd: Number
    direction: str = static("both")
    restart: bool = static(True)

    may_change: ClassVar = ("threshold", "restart")

    @property
    def signs(self) -> tuple[int, ...]:
        return _SIGNS[self.direction]

    @property
    def learns_level(self) -> bool:
        return self.mean is None

    def checked(self) -> Self:
        """Refuse wrong options, and take an origin if the mean is far from zero."""
        checks.FINITE.check_scalar(mean=0 if self.mean is None else self.mean)
        checks.POSITIVE.check_scalar(sd=self.sd)
        _THRESHOLD.check_scalar(threshold=self.threshold)
        checks.check_choice(_SIGNS, direction=self.direction)
        if (origin := origin_for(self.mean, self.sd)) is None:
            return self
        return dataclasses.replace(self, mean=float(self.mean) - float(origin), origin=origin)  # type: ignore[type-var]

    def accepts(self, memory: PyTree, x: Array) -> Array:
        mean, sd = self.expected_noise()
        return jnp.isfinite(mean) & checks.POSITIVE.holds(sd) & _THRESHOLD.holds(self.threshold)

    def expected_noise(self) -> tuple[Number, Number]:
        return 0.0 if self.mean is None else self.mean, self.sd

    def settings(self) -> dict[str, Setting]:
        return super().settings() | ({} if self.mean is None else {"mean": self.level_setting()})


class Evidence(NamedTuple):
    """For a change in one direction."""

    statistic: Array
    onset: Array


def stronger(sides: list[Evidence]) -> Evidence:
    """Of one side or two, that with the larger statistic."""
    first, last = sides[0], sides[-1]
    onset = jnp.where(last.statistic > first.statistic, last.onset, first.onset)
    return Evidence(jnp.maximum(first.statistic, last.statistic), onset)
