"""Hold one error rate over many series."""

from functools import partial
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import ArrayLike, Float

from jaxcp.backend.compiling import program
from jaxcp.backend.entry import entry_point
from jaxcp.backend.shapes import Work, in_rounded_shape
from jaxcp.base import checks

Control = Literal["family-wise", "false-discovery"]
CONTROLS = "family-wise", "false-discovery"


@entry_point
def adjust_p_values(
    p_values: Float[ArrayLike, "*batch tests"],
    *,
    control: Control = "family-wise",
    counts_as: ArrayLike = 1.0,
) -> Float[Array, "*batch tests"]:
    """Adjust the p-values along the last axis. NaN is no test, and stays NaN.

    Args:
        p_values: One for each series.
        control: The chance of any false alarm, by Holm (1979); or their expected share, by Benjamini and
            Hochberg (1995).
        counts_as: The share of a test that each one is: less than 1 for near-copies.
    """
    checks.check_choice(CONTROLS, control=control)
    p_values = checks.as_series(p_values, "p_values")
    checks.SHARE.check_known(p_values=p_values)
    shares = checks.as_weights(counts_as, p_values.shape)
    work = Work(("adjust_p_values", control), timed=True)
    return in_rounded_shape(work, partial(_adjusted, control=control), (p_values, shares), None)


@partial(program, static=("control",))
def _adjusted(tests: tuple[Array, Array], control: Control) -> Array:
    p_values, shares = tests
    order, last = jnp.argsort(p_values), p_values.ndim - 1
    shares = jnp.where(p_values == p_values, shares, 0)
    ascending, shares = (jnp.take_along_axis(values, order, -1) for values in (p_values, shares))
    if control == "family-wise":
        tests_left = lax.cumsum(shares, last, reverse=True)
        adjusted = lax.cummax(ascending * tests_left.clip(1), last)
    else:
        scaled = ascending * shares.sum(-1, keepdims=True) / lax.cumsum(shares, last).clip(1)
        adjusted = lax.cummin(jnp.where(scaled == scaled, scaled, 1), last, reverse=True)
    return jnp.take_along_axis(jnp.maximum(adjusted, ascending).clip(max=1), jnp.argsort(order), -1)
