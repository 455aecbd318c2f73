"""Gather the mixing metrics inside a sampler's scan, in fixed memory."""

import dataclasses
from typing import Generic, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import ArrayLike

from jaxcp.base import checks
from jaxcp.base.types import AnyArray
from jaxcp.topology.hashing import as_trees, hash_lanes

GROW, PRUNE = 0, 1
NUM_MOVE_COUNTS = 4  # grows proposed and accepted, prunes proposed and accepted


class BartzForest(Protocol):
    """What `step_bartz` reads of the forest in bartz's state."""

    @property
    def var_tree(self) -> Array: ...

    @property
    def split_tree(self) -> Array: ...

    @property
    def to_prune(self) -> Array: ...


class Tally(NamedTuple, Generic[AnyArray]):
    """What is known of each tree since the burn-in. Fields are `[..., trees]`, or have one more axis."""

    num_iterations: AnyArray
    transitions: AnyArray
    run: AnyArray
    longest_run: AnyArray
    nodes: AnyArray  # internal nodes, summed over iterations
    moves: AnyArray  # [..., NUM_MOVE_COUNTS]
    unknown_moves: AnyArray
    num_kept: AnyArray
    overflowed: AnyArray
    """Whether the tree has had more structures than the capacity, so that their count is an estimate."""
    kept_lo: AnyArray  # [..., capacity]: the smallest hashes seen, in no order
    kept_hi: AnyArray
    squared_nodes: AnyArray | None = None
    """Summed over iterations, as float32, which cannot overflow. A state pickled by 0.1.0 has none."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrackerState:
    """Pass it to `compute_topology_metrics` or `topology_report` after the scan."""

    steps: Array
    lo: Array
    hi: Array
    tally: Tally[Array]
    num_trees_mu: int = dataclasses.field(metadata={"static": True})


class TrackerInfo(NamedTuple):
    """Each tree's hash after a step, and whether the step changed it."""

    lo: Array
    hi: Array
    changed: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tracker:
    """See `tracker`."""

    burnin_iters: int | Array
    num_trees_mu: int | None = dataclasses.field(metadata={"static": True})
    capacity: int = dataclasses.field(metadata={"static": True})

    def init(self, var_tree: ArrayLike, split_tree: ArrayLike) -> TrackerState:
        """Start from the initial trees, `[chains, trees, nodes]` or `[trees, nodes]`. They are not counted."""
        lo, hi = hash_lanes(*as_trees(var_tree, split_tree))
        if lo.ndim not in (1, 2):
            raise ValueError(
                f"split_tree must have shape [chains, trees, nodes] or [trees, nodes], got {np.shape(split_tree)}"
            )
        num_mu = lo.shape[-1] if self.num_trees_mu is None else self.num_trees_mu
        if num_mu > lo.shape[-1]:
            raise ValueError(f"num_trees_mu must be at most the {lo.shape[-1]} trees, got {num_mu}")

        def zeros(dtype: str, *extra: int) -> Array:
            return jnp.zeros_like(lo, dtype, lo.shape + extra)

        tally = Tally(
            num_iterations=zeros("int32"),
            transitions=zeros("int32"),
            run=zeros("int32"),
            longest_run=zeros("int32"),
            nodes=zeros("int32"),
            moves=zeros("int32", NUM_MOVE_COUNTS),
            unknown_moves=zeros("bool"),
            num_kept=zeros("int32"),
            overflowed=zeros("bool"),
            kept_lo=zeros("uint32", self.capacity),
            kept_hi=zeros("uint32", self.capacity),
            squared_nodes=zeros("float32"),
        )
        return TrackerState(zeros("int32"), lo, hi, tally, num_mu)

    def step(
        self,
        state: TrackerState,
        var_tree: ArrayLike,
        split_tree: ArrayLike,
        move_type: ArrayLike | None = None,
        accepted: ArrayLike | None = None,
    ) -> tuple[TrackerState, TrackerInfo]:
        """Record the trees after one iteration.

        `move_type` (0 grow, 1 prune, others ignored) and `accepted` have one entry a tree. Without them
        the metrics of moves are unknown.
        """
        var_tree, split_tree = as_trees(var_tree, split_tree)
        if (move_type is None) != (accepted is None):
            raise ValueError("move_type and accepted must be given together")
        shapes = {"split_tree": split_tree.shape[:-1]}
        moves = None
        if move_type is not None:
            move_type, accepted = jnp.asarray(move_type), jnp.asarray(accepted, bool)
            shapes |= {"move_type": move_type.shape, "accepted": accepted.shape}
            moves = move_type, accepted
        for name, shape in shapes.items():
            if shape != state.lo.shape:
                raise ValueError(f"{name} must cover the {state.lo.shape} trees given to init, got {shape}")
        return _step(self, state, (var_tree, split_tree), moves)

    def step_bartz(self, state: TrackerState, forest: BartzForest) -> tuple[TrackerState, TrackerInfo]:
        """`step` for the `.forest` that `bartz.mcmcstep.step` returns, working out the moves that bartz omits."""
        lo, hi = hash_lanes(forest.var_tree, forest.split_tree)
        accepted = (lo != state.lo) | (hi != state.hi)
        move_type = jnp.where(accepted ^ forest.to_prune, GROW, PRUNE)
        return self.step(state, forest.var_tree, forest.split_tree, move_type, accepted)


def tracker(*, burnin_iters: int = 0, num_trees_mu: int | None = None, capacity: int = 512) -> Tracker:
    """Track the 30 metrics without keeping the history.

    Args:
        burnin_iters: How many steps to leave out at the start.
        num_trees_mu: How many trees, from the first, are the mu forest; all by default.
        capacity: Each tree's count of distinct structures is exact up to this. Beyond, it is an estimate
            with a relative error of `capacity ** -0.5`. Memory is 8 bytes for each tree and unit of capacity.
    """
    if not isinstance(burnin_iters, jax.core.Tracer):
        checks.check_static_count(minimum=0, burnin_iters=np.asarray(burnin_iters)[()])
    if num_trees_mu is not None:
        checks.check_static_count(minimum=0, num_trees_mu=np.asarray(num_trees_mu)[()])
    checks.check_static_count(minimum=2, capacity=capacity)
    return Tracker(burnin_iters, None if num_trees_mu is None else int(num_trees_mu), capacity)


@jax.jit
def _step(
    tracker: Tracker, state: TrackerState, trees: tuple[Array, Array], moves: tuple[Array, Array] | None
) -> tuple[TrackerState, TrackerInfo]:
    var_tree, split_tree = trees
    lo, hi = hash_lanes(var_tree, split_tree)
    changed = (lo != state.lo) | (hi != state.hi)
    counts = state.steps >= jnp.asarray(tracker.burnin_iters, "int32")
    old = state.tally
    run = _plus(jnp.where(changed, 0, old.run), counts)
    nodes = jnp.where(counts, jnp.sum(split_tree != 0, -1, dtype="int32"), 0)
    tally = _remember(old, lo, hi, counts)._replace(
        num_iterations=_plus(old.num_iterations, counts),
        transitions=_plus(old.transitions, changed & (old.num_iterations > 0)),
        run=run,
        longest_run=jnp.maximum(old.longest_run, run),
        nodes=old.nodes + nodes,
        squared_nodes=None if old.squared_nodes is None else _plus(old.squared_nodes, nodes**2),
        moves=old.moves if moves is None else _plus(old.moves, _moves_made(*moves, counts)),
        unknown_moves=old.unknown_moves | (counts & (moves is None)),
    )
    return TrackerState(state.steps + 1, lo, hi, tally, state.num_trees_mu), TrackerInfo(lo, hi, changed)


def _plus(total: Array, more: Array) -> Array:
    """A sum in the total's dtype, which strict dtype promotion allows."""
    return total + more.astype(total.dtype)


def _moves_made(move_type: Array, accepted: Array, counts: Array) -> Array:
    """Flags in the order of `Tally.moves`."""
    grow, prune = (counts & (move_type.astype("int32") == kind) for kind in (GROW, PRUNE))
    return jnp.stack([grow, grow & accepted, prune, prune & accepted], -1)


def _first_and_largest(one: tuple[Array, Array], other: tuple[Array, Array]) -> tuple[Array, Array]:
    (one_slot, one_hash), (other_slot, other_hash) = one, other
    return lax.min(one_slot, other_slot), lax.max(one_hash, other_hash)


def _remember(tally: Tally[Array], lo: Array, hi: Array, counts: Array) -> Tally[Array]:
    """Keep each tree's smallest hashes: all of them while they fit, and then a uniform sample.

    This is the sketch of the k minimum values (Bar-Yossef and others, 2002).
    """
    capacity = tally.kept_hi.shape[-1]
    slots = lax.broadcast_to_rank(jnp.arange(capacity, dtype="int32"), tally.kept_hi.ndim)
    is_same = (tally.kept_lo == lo[..., None]) & (tally.kept_hi == hi[..., None])
    # One pass finds both this hash and the largest. The latter's slot rides in its low bits.
    slot_bits = np.uint32(2 ** (capacity - 1).bit_length() - 1)
    matching_slots = jnp.where(is_same, slots, capacity)
    hashes_with_slots = (tally.kept_hi & ~slot_bits) | slots.astype("uint32")
    identities = np.int32(capacity), np.uint32(0)
    found, largest = lax.reduce(
        (matching_slots, hashes_with_slots), identities, _first_and_largest, (lo.ndim,)
    )

    is_new = counts & (found >= tally.num_kept)
    is_full = tally.num_kept == capacity
    slot = jnp.where(is_full, (largest & slot_bits).astype("int32"), tally.num_kept)
    is_kept = is_new & (~is_full | (hi < largest))
    slot = jnp.where(is_kept, slot, capacity)  # a write past the end is dropped
    write = jnp.vectorize(
        lambda kept, slot, lane: kept.at[slot].set(lane, mode="drop"), signature="(k),(),()->(k)"
    )
    return tally._replace(
        num_kept=_plus(tally.num_kept, is_new & ~is_full),
        overflowed=tally.overflowed | (is_new & is_full),
        kept_lo=write(tally.kept_lo, slot, lo),
        kept_hi=write(tally.kept_hi, slot, hi),
    )
