"""FOCuS (Romano, Eckley, Fearnhead and Rigaill, 2023): CUSUM for every size of shift at once."""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from jaxcp import scales
from jaxcp.backend.vectors import first_argmax, fold_max, fold_min
from jaxcp.base import checks
from jaxcp.base.pytrees import static
from jaxcp.base.special import compensated_add
from jaxcp.base.types import Number
from jaxcp.online.detector import Detector, with_blanks
from jaxcp.online.level import Evidence, LevelDetector, stronger
from jaxcp.online.stream import Point
from jaxcp.single.search import Direction


class Hull(NamedTuple):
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


class FocusMemory(NamedTuple):
    """The stream since the last restart."""

    seen: Array
    origin: Array  # what points are measured from: the mean or, where that is unknown, the first point
    total: Array
    lost: Array  # what rounding took from the total
    overflowed: Array
    hulls: tuple[Hull, ...]  # one for each direction


@with_blanks
class FocusInfo(NamedTuple):
    """The fields of `Info`, and FOCuS's own."""

    alarm: Array
    onset: Array
    statistic: Array
    valid: Array | bool
    overflowed: Array
    """Whether a candidate has been dropped since the last start, so that the statistic may be too low."""


class Focus(LevelDetector):
    """See `focus`."""

    capacity: int = static(64)

    def start(self) -> FocusMemory:
        counts, values = jnp.zeros(self.capacity, "int32"), jnp.zeros(self.capacity)
        hull = Hull(
            jnp.int32(0), onset=counts, before=counts, level=values, excess=values, lost=values, slope=values
        )
        zero, hulls = jnp.zeros(()), (hull,) * len(self.signs)
        return FocusMemory(
            jnp.int32(0), origin=zero, total=zero, lost=zero, overflowed=jnp.bool_(False), hulls=hulls
        )

    def advance(self, memory: FocusMemory, point: Point) -> tuple[FocusMemory, FocusInfo]:
        origin = self._measured_from(memory, point.x)
        z = (point.x - origin) / self.sd
        level = memory.total / jnp.maximum(memory.seen, 1) if self.mean is None else jnp.zeros_like(z)
        hulls, overflowed = [], memory.overflowed
        for sign, hull in zip(self.signs, memory.hulls):
            hull, is_full = self._with_corner(hull, sign * level, memory.seen, point.time)
            excess, lost = compensated_add(hull.excess, hull.lost, sign * z - hull.level)
            hulls.append(hull._replace(excess=excess, lost=lost))
            overflowed |= is_full
        evidence = stronger([self._best_corner(hull, memory.seen + 1) for hull in hulls])
        alarm = evidence.statistic > self.threshold

        total, lost = compensated_add(memory.total, memory.lost, z)
        goes_on = ~(alarm & self.restart)
        memory = FocusMemory(
            seen=(memory.seen + 1) * goes_on,
            origin=origin,
            total=total * goes_on,
            lost=lost * goes_on,
            overflowed=overflowed & goes_on,
            hulls=tuple(hull._replace(size=hull.size * goes_on) for hull in hulls),
        )
        return memory, FocusInfo(alarm, evidence.onset, evidence.statistic, True, overflowed)

    def accepts(self, memory: FocusMemory, x: Array) -> Array:
        return super().accepts(memory, x) & scales.resolves_near(self._measured_from(memory, x), x, self.sd)

    def _measured_from(self, memory: FocusMemory, x: Array) -> Array:
        return jnp.where(memory.seen == 0, x, memory.origin) if self.mean is None else jnp.asarray(self.mean)

    def _with_corner(self, hull: Hull, level: Array, seen: Array, time: Array) -> tuple[Hull, Array]:
        """Drop the corners that are no longer on the hull, and add the present. Also whether there was no room."""
        slots = jnp.arange(self.capacity, dtype="int32")
        # A corner stays while the mean after it is above the mean that led to it.
        mean_after = hull.level + hull.excess / jnp.maximum(seen - hull.before, 1)
        stays = (slots < hull.size) & (mean_after > hull.slope)
        num_kept = fold_min(jnp.where(stays, self.capacity, slots))
        slot = jnp.minimum(num_kept, self.capacity - 1)  # when full, the newest corner makes way
        least_slope = -jnp.inf if self.mean is None else 0
        slope = jnp.maximum(fold_max(jnp.where(slots < slot, mean_after, -jnp.inf)), least_slope)

        zero = jnp.zeros_like(level)
        corner = Hull(slot + 1, onset=time, before=seen, level=level, excess=zero, lost=zero, slope=slope)
        hull = jax.tree.map(
            lambda new, old: jnp.where(slots == slot, new, old) if old.ndim else new, corner, hull
        )
        return hull, num_kept == self.capacity

    def _best_corner(self, hull: Hull, seen: Array) -> Evidence:
        """The largest log likelihood ratio of a rise at any corner."""
        after = jnp.maximum(seen - hull.before, 1).astype(hull.excess.dtype)
        weight = hull.before / seen.astype(after.dtype) if self.mean is None else 1
        ratios = jnp.maximum(hull.excess, 0) ** 2 * weight / (2 * after)
        ratios = jnp.where(jnp.arange(self.capacity, dtype="int32") < hull.size, ratios, 0)
        return Evidence(fold_max(ratios), hull.onset[first_argmax(ratios)])


def focus(
    *,
    mean: Number | None = None,
    sd: Number = 1.0,
    threshold: Number = 10.0,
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
    return Focus(threshold, cast(Number, mean), sd, direction, restart, capacity).checked()
