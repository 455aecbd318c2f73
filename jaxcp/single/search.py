"""The options that say which single changes count."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxcp.backend.reductions import MIN
from jaxcp.backend.shapes import Work, in_rounded_shape
from jaxcp.base import checks
from jaxcp.costs import Cost, Mean, as_cost
from jaxcp.costs.series import Series, check_kernel_work

Direction = Literal["both", "up", "down"]
Result = TypeVar("Result")

STEPS_A_COSTED_POINT = 20
_NO_WINDOW = 2**30


@jax.tree_util.register_static
class _Direction(str):
    __slots__ = ()


class Search(NamedTuple):
    """Which splits count."""

    min_size: Array | int
    window: Array | int
    direction: _Direction
    cost: Cost | None = None  # None is the unweighted mean, which has a faster path

    @classmethod
    def checked(
        cls,
        min_size: Array | int,
        window: Array | int | None = None,
        direction: str = "both",
        cost: str | Cost = "mean",
        series: Series | None = None,
    ) -> "Search":
        window = _NO_WINDOW if window is None else window
        checks.COUNT.check_scalar(min_size=min_size, window=window)
        checks.check_choice(("both", "up", "down"), direction=direction)
        too_narrow = window < 2 * min_size
        if not isinstance(too_narrow, jax.core.Tracer) and too_narrow:
            raise ValueError(f"window must be at least 2 * min_size = {2 * min_size}, got {window}")
        cost = as_cost(cost)
        is_mean = type(cost) is Mean
        if not is_mean and direction != "both":
            raise ValueError("direction must be 'both' for any cost but the mean")
        if series is not None:
            check_kernel_work(series, cost, 1, "use segment with a penalty, which prunes")
            is_mean &= series.weights is None
            if (fewest := cost.fewest_points(series.sizes(cost)[0])) > 1:
                min_size = jnp.where(min_size >= 1, jnp.maximum(min_size, fewest), min_size)
        return cls(min_size, window, _Direction(direction), None if is_mean else cost)

    def run(
        self,
        function: Callable[..., Result],
        series: Series,
        *options: PyTree,
        timed: bool = False,
        **static: str,
    ) -> Result:
        """`function(series, *options, search=self, **static)`, in a shape that other calls may share."""
        steps = 1
        if self.cost is not None:
            steps = STEPS_A_COSTED_POINT * self.cost.steps_a_segment(*series.sizes(self.cost))
        work = Work((function, type(self.cost)), lambda n: steps, timed, self.cost)
        compiled = partial(function, search=self, **static)
        return in_rounded_shape(work, compiled, series, series.roundable_batch(self.cost), *options)

    def is_possible(self, count: Array) -> Array:
        """Whether a series of `count` points has an allowed split."""
        whole = checks.COUNT.holds(self.min_size) & checks.COUNT.holds(self.window)
        return whole & (jnp.minimum(count, self.window) >= 2 * self.min_size)

    def gain(self, count: Array, observed: Array, total: Array, size: Array) -> Array:
        """The gain of a last segment of `size` centred points that sum to `total`; negative if not allowed."""
        longest = (jnp.minimum(count, self.window) - self.min_size).astype(size.dtype)
        allowed = observed & (size >= jnp.asarray(self.min_size, size.dtype)) & (size <= longest)
        if self.direction != "both":
            total = jnp.maximum(total, 0) if self.direction == "up" else jnp.minimum(total, 0)
        # With a centred series, t (n - t) / n times the squared gap of the means is n total² / (t (n - t)).
        after, before = size.astype(total.dtype), (count.astype(size.dtype) - size).astype(total.dtype)
        # The sign carries the mask, which would otherwise be worked out again in every pass.
        weight = jnp.maximum(count, 1).astype(total.dtype) / jnp.where(allowed, after * before, -1)
        return total * total * weight + MIN.combine(jnp.zeros_like(weight), weight)
