"""The 30 mixing metrics, from a history or from a tracker. They run on the host, where uint64 is."""

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxcp.topology.hashing import LANE_VALUES
from jaxcp.topology.history import TopologyHistory, as_history
from jaxcp.topology.tracking import GROW, NUM_MOVE_COUNTS, PRUNE, Tally, TrackerState

_LONG_RUN = 4  # iterations; if runs are longer on average, it pays to sort one hash a run


class Estimate(float):
    """A count that is not exact, because a tracker's capacity was exceeded."""

    def __repr__(self) -> str:
        return f"≈{self:.0f}"


class TreeSummary(NamedTuple):
    """One entry for each chain and tree, after the burn-in."""

    num_iterations: int
    num_trees_mu: int
    distinct: np.ndarray
    is_estimate: np.ndarray
    transitions: np.ndarray
    nodes: np.ndarray
    moves: np.ndarray  # [chains, trees, 4], in the order of `Tally.moves`; NaN where unknown


def compute_topology_metrics(history: TopologyHistory | TrackerState | object) -> dict[str, float]:
    """Ten metrics, each under `topology.`, `topology.mu.` and `topology.tau.`.

    An empty forest has NaN means and zero counts. Unknown counts are NaN. A tracker's median of distinct
    structures is a `topology.Estimate` once its capacity is exceeded.

    Args:
        history: A tracker's state, a `TopologyHistory`, or any object with its fields, such as pytyche's.
    """
    if not isinstance(history, TrackerState):
        history = as_history(history, "history must be a TopologyHistory or a tracker's state")
    return metrics_of(summarise(history))


def summarise(source: TopologyHistory | TrackerState) -> TreeSummary:
    """Reduce either source to the same totals."""
    if isinstance(source, TrackerState):
        return _from_tracker(source)
    kept = np.s_[:, source.burnin_iters :]
    hashes = source.hashes[kept]
    chains, iterations, trees = hashes.shape
    distinct, transitions = np.empty((2, chains, trees), np.int64)
    for chain, of_chain in enumerate(hashes):
        transitions[chain] = _count(of_chain[1:] != of_chain[:-1])
        distinct[chain] = _num_distinct(of_chain.T.copy(), transitions[chain] + 1)
    moves = np.full((chains, trees, NUM_MOVE_COUNTS), np.nan)
    if source.move_type is not None and source.accepted is not None:
        accepted = source.accepted[kept].astype(bool, copy=False)
        counts = []
        for kind in (GROW, PRUNE):
            proposed = source.move_type[kept] == kind
            counts += [_count(proposed), _count(proposed & accepted)]
        moves = np.stack(counts, -1)
    nodes = source.internal_node_count[kept].sum(1)
    return TreeSummary(
        iterations, source.num_trees_mu, distinct, np.zeros_like(distinct, bool), transitions, nodes, moves
    )


def _num_distinct(by_tree: np.ndarray, num_runs: np.ndarray) -> np.ndarray:
    """For each row, which it may reorder. Where most moves are rejected, it pays to sort one hash a run."""
    longest = num_runs.max(initial=1)
    if _LONG_RUN * longest < by_tree.shape[1]:
        begins = np.ones(by_tree.shape, bool)
        np.not_equal(by_tree[:, 1:], by_tree[:, :-1], out=begins[:, 1:])
        runs = np.repeat(by_tree[:, :1], longest, 1)
        runs[np.arange(longest) < num_runs[:, None]] = by_tree[begins]
        by_tree = runs
    by_tree.sort()
    return 1 + np.count_nonzero(by_tree[:, 1:] != by_tree[:, :-1], axis=1)


def _count(flags: np.ndarray) -> np.ndarray:
    """How many iterations are true. A narrow total vectorises far better than NumPy's default one."""
    fits_16_bits = flags.shape[-2] <= np.iinfo(np.uint16).max
    total = flags.view(np.uint8).sum(-2, dtype=np.uint16 if fits_16_bits else np.int64)
    return total.astype(np.int64)


def on_host(state: TrackerState) -> Tally[np.ndarray]:
    """The tally as NumPy arrays with a chain axis."""
    if state.lo.ndim > 2:
        raise ValueError(f"history must track [chains, trees] or [trees], got {state.lo.shape}")
    return jax.tree.map(
        lambda leaf: np.asarray(leaf)[None] if state.lo.ndim == 1 else np.asarray(leaf), state.tally
    )


def _from_tracker(state: TrackerState) -> TreeSummary:
    tally = on_host(state)
    if not tally.num_iterations.all():
        raise ValueError(f"burnin_iters must leave some of the {np.max(state.steps)} steps that were tracked")
    capacity = tally.kept_hi.shape[-1]
    # The largest of the k smallest of n uniform hashes lies near k / n (Beyer and others, 2007).
    largest_kept = tally.kept_hi.max(-1) + 1.0
    unbiased = (capacity - 1) * float(LANE_VALUES) / largest_kept
    estimate = np.clip(unbiased, capacity + 1, tally.transitions + 1)
    return TreeSummary(
        num_iterations=int(tally.num_iterations.max(initial=1)),
        num_trees_mu=state.num_trees_mu,
        distinct=np.where(tally.overflowed, estimate, tally.num_kept),
        is_estimate=tally.overflowed,
        transitions=tally.transitions,
        nodes=tally.nodes,
        moves=np.where(tally.unknown_moves[..., None], np.nan, tally.moves),
    )


def metrics_of(summary: TreeSummary) -> dict[str, float]:
    """The 30 metrics from the totals."""
    forests = {"": np.s_[:], "mu.": np.s_[: summary.num_trees_mu], "tau.": np.s_[summary.num_trees_mu :]}
    return {
        f"topology.{prefix}{name}": value
        for prefix, trees in forests.items()
        for name, value in _of_forest(summary, trees).items()
    }


def _of_forest(summary: TreeSummary, trees: slice) -> dict[str, float]:
    iterations, distinct = summary.num_iterations, summary.distinct[:, trees]
    transitions, nodes, moves = (
        summary.transitions[:, trees],
        summary.nodes[:, trees],
        summary.moves[:, trees],
    )
    size = distinct.size
    median = float(np.median(distinct)) if size else math.nan
    is_estimate = summary.is_estimate[:, trees].any()
    metrics: dict[str, float] = {
        "n_distinct_per_chain_tree_median": Estimate(median) if is_estimate else median,
        "transition_rate_mean": _ratio(transitions.sum(), size * (iterations - 1)),
        "mean_run_length": _ratio((iterations / (transitions + 1)).sum(), size),
        "internal_node_count_mean": _ratio(nodes.sum(), size * iterations),
    }
    for kind, (proposed, accepted) in zip(("grow", "prune"), moves.sum((0, 1)).reshape(2, 2)):
        for name, count in (("proposal", proposed), ("accepted", accepted)):
            metrics[f"{kind}_{name}_count"] = int(count) if count == count else math.nan
        metrics[f"{kind}_accept_rate"] = _ratio(accepted, proposed)
    return metrics


def _ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else math.nan
