"""A sampler's recorded history of trees."""

import dataclasses

import numpy as np

from jaxcp.base import checks


@dataclasses.dataclass(frozen=True, eq=False)
class TopologyHistory:
    """Arrays of shape `[chains, iterations, trees]`."""

    hashes: np.ndarray
    """`uint64`, from `combine_lanes`."""
    move_type: np.ndarray | None
    """The proposed move: 0 grow, 1 prune, others ignored. None if unknown."""
    accepted: np.ndarray | None
    """Whether it was accepted. None if unknown."""
    internal_node_count: np.ndarray
    burnin_iters: int
    """How many iterations to leave out at the start."""
    num_trees_mu: int
    """How many trees, from the first, are the mu forest. The rest are the tau forest."""

    def __post_init__(self) -> None:
        if (self.move_type is None) != (self.accepted is None):
            raise ValueError("move_type and accepted must be given together")
        for field in dataclasses.fields(self):
            if (value := getattr(self, field.name)) is not None:
                object.__setattr__(self, field.name, np.asarray(value)[()])
        shape = np.shape(self.hashes)
        if len(shape) != 3 or self.hashes.dtype.kind not in "iu":
            raise ValueError(
                "hashes must be integers of shape [chains, iterations, trees], "
                f"got {np.asarray(self.hashes).dtype}{list(shape)}"
            )
        like_hashes = ["internal_node_count"]
        if self.accepted is not None:
            like_hashes += ["move_type", "accepted"]
        for name in like_hashes:
            if np.shape(getattr(self, name)) != shape:
                raise ValueError(
                    f"{name} must have the shape of hashes, {shape}; got {np.shape(getattr(self, name))}"
                )
        checks.check_static_count(minimum=0, burnin_iters=self.burnin_iters, num_trees_mu=self.num_trees_mu)
        _, num_iterations, num_trees = shape
        if self.burnin_iters >= num_iterations:
            raise ValueError(
                f"burnin_iters must leave some of the {num_iterations} iterations, got {self.burnin_iters}"
            )
        if self.num_trees_mu > num_trees:
            raise ValueError(f"num_trees_mu must be at most the {num_trees} trees, got {self.num_trees_mu}")


def as_history(source: object, must_be: str) -> TopologyHistory:
    """Check any object with the fields of a `TopologyHistory`, such as pytyche's.

    `must_be` begins the error for an object that has none of them.
    """
    if isinstance(source, TopologyHistory):
        return source
    names = [field.name for field in dataclasses.fields(TopologyHistory)]
    lacking = [name for name in names if not hasattr(source, name)]
    given = type(source).__name__
    if lacking == names:
        raise ValueError(f"{must_be}, got {given}")
    if lacking:
        raise ValueError(
            f"the {given} given as a history lacks {', '.join(lacking)}; it needs the fields {', '.join(names)}"
        )
    return TopologyHistory(**{name: getattr(source, name) for name in names})
