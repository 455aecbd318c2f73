"""FOCuS (Romano, Eckley, Fearnhead and Rigaill): CUSUM for every size of shift at once."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike

from jaxcp.backend.vectors import first_max, fold_max, fold_min
from jaxcp.base import checks
from jaxcp.base.pytrees import static
from jaxcp.base.special import compensated_add
from jaxcp.online.level import LevelDetector, larger_side
from jaxcp.online.stream import Detector, Info
from jaxcp.single.split import Direction


class _Hull(NamedTuple):
    """The onsets that could still be best: corners of the convex hull of the running sum, oldest first.

    Each keeps its own sum, since differences of one running sum would cancel in a long stream.
    """

    size: Array
    onset: Array
    before: Array  # how many points came before the onset
    level: Array  # their mean, or 0 where the mean is known
    excess: Array  # the sum since the onset, above that level
    lost: Array  # what rounding took from it
    slope: Array  # the mean between the previous corner and this one


class _Memory(NamedTuple):
    seen: Array
    origin: Array  # the first point, where the mean is unknown
    total: Array
    lost: Array  # what rounding took from the total
    overflowed: Array
    hulls: tuple[_Hull, ...]


class Focus(LevelDetector):
    """See `focus`."""

    capacity: int = static(64)

    def _start(self) -> Any:
        zero, counts, values = jnp.zeros(()), jnp.zeros(self.capacity, "int32"), jnp.zeros(self.capacity)
        hull = _Hull(jnp.int32(0), counts, counts, values, values, values, values)
        return _Memory(jnp.int32(0), zero, zero, zero, jnp.bool_(False), (hull,) * len(self._signs))

    def _level(self, memory: Any, x: Array) -> Array:
        return jnp.where(memory.seen == 0, x, memory.origin) if self.mean is None else self.mean

    def _advance(self, memory: Any, x: Array, covariates: Array, time: Array) -> tuple[Any, Info]:
        origin = self._level(memory, x)
        z = (x - origin) / self.sd
        level = memory.total / jnp.maximum(memory.seen, 1) if self.mean is None else jnp.zeros_like(z)
        hulls, bests, overflows = zip(
            *(
                self._grow(hull, sign * z, sign * level, memory.seen, time)
                for sign, hull in zip(self._signs, memory.hulls)
            )
        )
        statistic, onset = larger_side(list(bests))
        alarm = statistic > self.threshold
        overflowed = memory.overflowed | overflows[0] | overflows[-1]
        total, lost = compensated_add(memory.total, memory.lost, z)
        goes_on = ~(alarm & self.restart)
        hulls = tuple(hull._replace(size=hull.size * goes_on) for hull in hulls)
        memory = _Memory(
            (memory.seen + 1) * goes_on, origin, total * goes_on, lost * goes_on, overflowed & goes_on, hulls
        )
        return memory, Info(alarm, onset, statistic, jnp.bool_(True), overflowed=overflowed)

    def _grow(
        self, hull: _Hull, z: Array, level: Array, seen: Array, time: Array
    ) -> tuple[_Hull, tuple[Array, Array], Array]:
        slots = jnp.arange(self.capacity, dtype="int32")
        # A corner stays while the mean after it is above the mean that led to it.
        mean_after = hull.level + hull.excess / jnp.maximum(seen - hull.before, 1)
        kept = fold_min(jnp.where((slots < hull.size) & (mean_after > hull.slope), self.capacity, slots))
        size = jnp.minimum(kept, self.capacity - 1)  # when full, the newest corner makes way
        slope = jnp.maximum(
            fold_max(jnp.where(slots < size, mean_after, -jnp.inf)), -jnp.inf if self.mean is None else 0
        )
        corner: Any = time, seen, level, 0, 0, slope
        fields = (jnp.where(slots == size, new, old) for new, old in zip(corner, hull[1:]))
        hull = _Hull(size + 1, *fields)
        excess, lost = compensated_add(hull.excess, hull.lost, z - hull.level)
        hull = hull._replace(excess=excess, lost=lost)

        after = jnp.maximum(seen + 1 - hull.before, 1).astype(z.dtype)
        weight = hull.before / (seen + 1).astype(z.dtype) if self.mean is None else 1
        gains = jnp.where(slots <= size, jnp.maximum(hull.excess, 0) ** 2 * weight / (2 * after), 0)
        best, slot = first_max(gains)
        return hull, (best, hull.onset[slot]), kept == self.capacity


def focus(
    *,
    mean: ArrayLike | None = None,
    sd: ArrayLike = 1.0,
    threshold: ArrayLike = 10.0,
    direction: Direction = "both",
    capacity: int = 64,
    restart: bool = True,
) -> Detector:
    """Alarm when the log likelihood ratio of one change in level, at any onset, is above `threshold`.

    Args:
        mean: The level with no change. By default it is unknown, and learned from the stream; points
            over two million sds from zero are then not valid, so subtract a typical value from them.
        sd: The noise's standard deviation.
        threshold: In nats. Set it with `online.calibrate`.
        direction: Watch only for rises (`"up"`) or falls (`"down"`).
        capacity: How many candidate onsets each side holds. Noise needs about `log(n)`; when more are
            needed, `info.overflowed` says so.
        restart: Forget the stream after an alarm.
    """
    checks.check_static_count(minimum=2, capacity=capacity)
    return Focus(threshold, mean, sd, direction, restart, capacity).checked()
