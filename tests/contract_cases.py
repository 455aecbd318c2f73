"""Every public function of a series, for the contract suite."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp

import jaxcp
from tests.helpers import KEY


class Case(NamedTuple):
    function: Callable
    option: tuple = ()  # a traced option's name, two right values and a wrong one
    units: dict = {}  # noqa: RUF012; field -> the power of the data's unit that it carries
    smooth: str | None = None  # a field with a gradient
    random: tuple = ()  # fields that missing values change, though not in distribution
    needs_spread: bool = True  # a constant series is not valid
    depends_on_unit: tuple = ()  # fields with no simple law, such as a log density


def own_statistic(y):
    y = y - jnp.nanmax(y, -1, keepdims=True)
    return jnp.nanmax(jnp.nancumsum(y - jnp.nanmean(y, -1, keepdims=True), -1) ** 2, -1)


permutation_test = partial(jaxcp.permutation_test, KEY, num_permutations=99)
ALPHA = "alpha", 0.05, 0.1, 1.5
TEST_FIELDS = {"units": {"statistic": 2}, "random": ("p_value", "detected")}

CASES = {
    "split_gains": Case(jaxcp.split_gains, ("min_size", 3, 5, 0), {"value": 2}, "value", needs_spread=False),
    "sd": Case(jaxcp.sd, (), {"value": 1}, "value", needs_spread=False),
    "mad": Case(jaxcp.mad, (), {"value": 1}, "value", needs_spread=False),
    "best_split": Case(jaxcp.best_split, ("window", 20, 30, 2), {"gain": 2}, "statistic"),
    "bic": Case(jaxcp.bic, ("c", 2.0, 3.0, -1.0), smooth="statistic"),
    "robin": Case(partial(jaxcp.robin, window=30), ("lam", 0.5, 0.2, 2.0), smooth="statistic"),
    "permutation_test": Case(permutation_test, ALPHA, smooth="statistic", **TEST_FIELDS),
    "permutation_test own": Case(partial(permutation_test, statistic=own_statistic), ALPHA, **TEST_FIELDS),
}

# Public callables that take no series; each has tests of its own.
NOT_OF_A_SERIES = {"calibrate", "compare", "sweep", "uncalibrated"}
