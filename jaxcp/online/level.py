"""What CUSUM and FOCuS share: they watch the level of a stream whose noise sd is known."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxcp import scales
from jaxcp.base import checks
from jaxcp.base.pytrees import static
from jaxcp.online.stream import Detector, origin_for

_SIGNS = {"both": (1, -1), "up": (1,), "down": (-1,)}
_THRESHOLD = checks.Rule("a number of at least 0", lambda x: x >= 0)


class LevelDetector(Detector):
    """Watches each side, up or down, as a rise in the signed and standardised stream."""

    mean: Any
    sd: Any
    direction: str = static("both")
    restart: bool = static(True)

    def checked(self) -> Any:
        checks.FINITE.check_scalar(mean=0 if self.mean is None else self.mean)
        checks.POSITIVE.check_scalar(sd=self.sd)
        _THRESHOLD.check_scalar(threshold=self.threshold)
        checks.check_choice(_SIGNS, direction=self.direction)
        if (origin := origin_for(self.mean, self.sd)) is None:
            return self
        return dataclasses.replace(self, mean=float(self.mean) - float(origin), origin=origin)  # type: ignore[type-var]

    @property
    def _signs(self) -> tuple[int, ...]:
        return _SIGNS[self.direction]

    def _level(self, memory: Any, x: Array) -> Array:
        """What the point is measured from."""
        return self.mean

    def _accepts(self, memory: Any, x: Array) -> Array:
        level = self._level(memory, x)
        # A point far from a level near zero is a change, however coarse its float.
        is_fine = jnp.isfinite(level) & scales.resolves(jnp.minimum(abs(level), abs(x)), self.sd)
        return is_fine & checks.POSITIVE.holds(self.sd) & _THRESHOLD.holds(self.threshold)

    def _null(self) -> tuple[Any, Any]:
        return 0 if self.mean is None else self.mean, self.sd


def larger_side(sides: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Of each side's statistic and onset, those of the side whose statistic is larger."""
    (statistic, onset), (other, other_onset) = sides[0], sides[-1]
    return jnp.maximum(statistic, other), jnp.where(other > statistic, other_onset, onset)
