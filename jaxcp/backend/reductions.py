"""What a kernel tells a schedule: the terms that each value adds, and how to combine them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcp.base.arrays import counter_type

Terms = Callable[[Array], tuple[Array, ...]]  # a value -> what it adds to each total
Score = Callable[..., Array]  # (a value, *the totals from it to the end) -> its score


class Reduction(NamedTuple):
    """An associative way to combine terms."""

    identity: float
    combine: Callable[[Array, Array], Array]
    whole: Callable[[Array], Array]


SUM = Reduction(0, jnp.add, jnp.sum)
TALLY = Reduction(0, jnp.add, lambda ones: jnp.sum(ones.astype(counter_type(ones))))
# A comparison is one instruction; jnp.maximum spends three more on propagating NaN.
MAX = Reduction(-np.inf, lambda a, b: lax.select(b > a, b, a), partial(jnp.max, initial=-np.inf))
MIN = Reduction(np.inf, lambda a, b: lax.select(b < a, b, a), partial(jnp.min, initial=np.inf))
