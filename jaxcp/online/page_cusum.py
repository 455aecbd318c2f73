"""Page's CUSUM."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike

from jaxcp.base import checks
from jaxcp.online.level import LevelDetector, larger_side
from jaxcp.online.stream import Detector, Info
from jaxcp.single.split import Direction


class _Side(NamedTuple):
    total: Array
    onset: Array  # when the total last left zero


class Cusum(LevelDetector):
    """See `cusum`."""

    drift: Any = 0.5

    side_by_side: ClassVar = True

    def _start(self) -> Any:
        return tuple(_Side(jnp.zeros(()), jnp.int32(0)) for _ in self._signs)

    def _accepts(self, memory: Any, x: Array) -> Array:
        return super()._accepts(memory, x) & checks.NON_NEGATIVE.holds(self.drift)

    def _advance(self, memory: Any, x: Array, covariates: Array, time: Array) -> tuple[Any, Info]:
        z = (x - self.mean) / self.sd
        sides = [
            _Side(
                jnp.maximum(side.total + sign * z - self.drift, 0),
                jnp.where(side.total > 0, side.onset, time),
            )
            for sign, side in zip(self._signs, memory)
        ]
        statistic, onset = larger_side([*sides])
        alarm = statistic > self.threshold
        memory = tuple(side._replace(total=jnp.where(alarm & self.restart, 0, side.total)) for side in sides)
        return memory, Info(alarm, onset, statistic, jnp.bool_(True))


def cusum(
    *,
    mean: ArrayLike = 0.0,
    sd: ArrayLike = 1.0,
    drift: ArrayLike = 0.5,
    threshold: ArrayLike = 5.0,
    direction: Direction = "both",
    restart: bool = True,
) -> Detector:
    """Alarm when standardised points, less `drift` each, add up to more than `threshold`.

    Args:
        mean: The level with no change.
        sd: The noise's standard deviation.
        drift: Half the shift, in sds, that it is quickest to find.
        threshold: In sds. The defaults give a false alarm every 465 points of Gaussian noise.
        direction: Watch only for rises (`"up"`) or falls (`"down"`).
        restart: Go back to zero after an alarm.
    """
    checks.FINITE.check_scalar(mean=mean)
    checks.NON_NEGATIVE.check_scalar(drift=drift)
    return Cusum(threshold, mean, sd, direction, restart, drift).checked()
