"""Many permutations for the price of a few."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcp.backend.shuffles import permutations
from jaxcp.base.random import random_words

_WIDEST = 64  # the grid's shape is part of every seeded p-value


class PermutationGrid(NamedTuple):
    """Cell `(i, j)` stands for the series `y[first[j]][second[i]]`.

    B permutations thus need only about 2√B shuffles, and a row of cells is one pass over a table with
    a column for each first shuffle. One cell, picked at random, is the identity. Under the null all cells
    are then exchangeable, so the test is exact. The others are uniform and pairwise independent, so the
    p-value has the same variance as with B independent shuffles.
    """

    first: Array  # [width, n]
    second: Array  # [depth, n]
    counts: Array  # [depth, width]: true for exactly B cells, the identity not among them


def permutation_grid(key: Array, n: int, size: Array, num_permutations: int) -> PermutationGrid:
    """Draw a grid of `num_permutations` permutations of `range(n)`, which move only the first `size` indices."""
    cells = num_permutations + 1
    width = min(_WIDEST, 2 ** int(math.log2(cells) / 2))
    depth = math.ceil(cells / width)
    shuffles = permutations(key, width + depth, n, size)
    first, second = shuffles[:width], shuffles[width:]
    own = (random_words(key, (), stream=1)[0] % cells).astype("int32")
    inverse = jnp.zeros_like(second[0]).at[second[own // width]].set(jnp.arange(n, dtype="int32"))
    cell = jnp.arange(depth * width).reshape(depth, width)
    return PermutationGrid(first.at[own % width].set(inverse), second, (cell < cells) & (cell != own))
