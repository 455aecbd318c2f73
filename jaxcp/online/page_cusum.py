"""The CUSUM of Page (1954)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcp.base import checks
from jaxcp.base.types import Number
from jaxcp.online.detector import Detector, Info
from jaxcp.online.level import Evidence, LevelDetector, stronger
from jaxcp.online.stream import Point
from jaxcp.single.search import Direction


class CusumSide(NamedTuple):
    """CUSUM's memory is one of these for each direction that it watches."""

    total: Array
    onset: Array  # when the total last left zero


class Cusum(LevelDetector):
    """See `cusum`."""

    drift: Number = 0.5

    def start(self) -> tuple[CusumSide, ...]:
        return tuple(CusumSide(jnp.zeros(()), jnp.int32(0)) for _ in self.signs)

    def advance(self, memory: tuple[CusumSide, ...], point: Point) -> tuple[tuple[CusumSide, ...], Info]:
        z = (point.x - self.mean) / self.sd
        sides = [
            CusumSide(
                total=jnp.maximum(side.total + sign * z - self.drift, 0),
                onset=jnp.where(side.total > 0, side.onset, point.time),
            )
            for sign, side in zip(self.signs, memory)
        ]
        evidence = stronger([Evidence(side.total, side.onset) for side in sides])
        alarm = evidence.statistic > self.threshold
        restarts = alarm & self.restart
        memory = tuple(side._replace(total=jnp.where(restarts, 0, side.total)) for side in sides)
        return memory, Info(alarm, evidence.onset, evidence.statistic)

    def accepts(self, memory: tuple[CusumSide, ...], x: Array) -> Array:
        return super().accepts(memory, x) & checks.NON_NEGATIVE.holds(self.drift)


def cusum(
    *,
    mean: Number = 0.0,
    sd: Number = 1.0,
    drift: Number = 0.5,
    threshold: Number = 5.0,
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
