"""How often a forest's trees start afresh, from totals that a history and a tracker both hold.

The trees of a forest are exchangeable, so in a sampler that mixes, every tree of every chain has the same
distribution of sizes. Each can then be treated as one of the parallel chains of Gelman and Rubin (1992): the
mean of `n` independent sizes has `1 / n` of their variance, so the variance within a tree over the variance
between the trees' means estimates `n`. A tree that holds on to a rule for the whole run stays larger than the
others, and lowers it, however busily it grows and prunes its leaves.
"""

import math

import numpy as np
from jaxtyping import Shaped

PerTree = Shaped[np.ndarray, "chains trees"]


def draws_by_size(nodes: PerTree, squared_nodes: PerTree, num_iterations: int) -> float:
    """How many independent draws a tree's run is worth, from the sums of its size and of the size's square.

    It is NaN if the sizes say nothing: there is a single tree, or all have one size throughout.
    """
    if nodes.size < 2:
        return math.nan
    mean_size = nodes / num_iterations
    within = max(np.mean(squared_nodes / num_iterations - mean_size**2), 0)
    between = mean_size.var(ddof=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(np.minimum(within / between, num_iterations))


def draws_by_stay(longest_run: PerTree, num_iterations: int) -> float:
    """At most how many independent draws a tree's run is worth, given its longest stay in one structure.

    The mean correlation between two iterations is one over the number of draws, and it is at least the
    chance that both fall within that stay.
    """
    both_within = np.mean((longest_run / num_iterations) ** 2)
    return float(1 / both_within)
