"""Names for the kinds of value that pass through the library."""

from typing import TypeVar, cast

import numpy as np
from jax import Array

Number = Array | float
"""A numeric option, which may be traced."""

Numbers = Array | np.ndarray
"""An array that may still be on the host, in its own precision."""

Shape = tuple[int, ...]

FROM_DATA = cast(Array, None)
"""The default of a field that is None until it has been set from a series."""

AnyArray = TypeVar("AnyArray", Array, np.ndarray)
"""For a function that works in JAX or in NumPy, whichever it is given."""
