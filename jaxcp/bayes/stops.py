"""Where a segment began, given where it stops. Every summary of the posterior follows from these chances."""

from typing import Generic, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array

from jaxcp.bayes.recursion import Runs, Step

Notes = TypeVar("Notes")


class Stops(NamedTuple, Generic[Notes]):
    """For one point or a block of them. Slot r holds the run that began r points before the last of them."""

    time: Array  # `[points]`
    log_share: Array  # `[points, slots]`: the chance of each run, if the segment stops at that point
    notes: Notes  # on each run after each point, `[points, ..., slots]`

    @property
    def log_share_by_start(self) -> Array:
        """With a column for each time at which a run may begin."""
        return jnp.roll(self.log_share[:, ::-1], self.time[-1] + 1, 1)


def log_closing(step: Step, is_last: Array) -> Array:
    """The log weight of each run for a segment that stops with this step. The last one need not end."""
    return jnp.where(is_last, step.log_posterior, step.log_ending)


def log_shares(runs: Runs, step: Step, is_last: Array) -> Array:
    """The same as log chances, which add up to 1. `runs` are those after the step."""
    return jnp.minimum(log_closing(step, is_last) - jnp.where(is_last, 0, runs.log_mass[0]), 0)
