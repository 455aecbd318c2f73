"""Running results of an associative step."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
from jax import lax

from jaxcp.backend.loops import long_scan, loop_nest
from jaxcp.backend.platforms import by_platform
from jaxcp.base.arrays import filled

Values = TypeVar("Values")


def running(combine: Callable[[Values, Values], Values], values: Values, *, reverse: bool = False) -> Values:
    """`lax.associative_scan`, which a CPU takes sooner in turn. `combine(zeros, value)` must be `value`."""

    def step(so_far: Values, value: Values) -> tuple[Values, Values]:
        so_far = combine(so_far, value)
        return so_far, so_far

    def in_turn(values: Values) -> Values:
        zeros = jax.tree.map(lambda leaf: filled(leaf, 0, leaf.shape[1:]), values)
        return long_scan(step, zeros, values, reverse=reverse)[1]

    at_once = partial(lax.associative_scan, combine, reverse=reverse)
    return by_platform(values, cpu=loop_nest(in_turn), gpu=at_once)
