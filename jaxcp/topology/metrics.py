"""The 30 mixing metrics, from a history or from a tracker. They run on the host, where uint64 is."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcp.topology.history import TopologyHistory, as_history
from jaxcp.topology.tracking import GROW, PRUNE, TrackerState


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
    moves = np.full((chains, trees, 4), np.nan)
    if source.accepted is not None:
        accepted = source.accepted[kept].astype(bool, copy=False)
        proposed = (source.move_type[kept] == kind for kind in (GROW, PRUNE))
        moves = np.stack(
            [_count(which) for of_kind in proposed for which in (of_kind, of_kind & accepted)], -1
        )
    nodes = source.internal_node_count[kept].sum(1)
    return TreeSummary(
        iterations, source.num_trees_mu, distinct, np.zeros_like(distinct, bool), transitions, nodes, moves
    )


def _num_distinct(by_tree: np.ndarray, num_runs: np.ndarray) -> np.ndarray:
    """For each row, which it may reorder. Where most moves are rejected, it pays to sort one hash a run."""
    longest = num_runs.max(initial=1)
    if 4 * longest < by_tree.shape[1]:
        begins = np.ones(by_tree.shape, bool)
        np.not_equal(by_tree[:, 1:], by_tree[:, :-1], out=begins[:, 1:])
        runs = np.repeat(by_tree[:, :1], longest, 1)
        runs[np.arange(longest) < num_runs[:, None]] = by_tree[begins]
        by_tree = runs
    by_tree.sort()
    return 1 + np.count_nonzero(by_tree[:, 1:] != by_tree[:, :-1], axis=1)


def _count(flags: np.ndarray) -> np.ndarray:
    """How many iterations are true. A narrow total vectorises far better than NumPy's default one."""
    return (
        flags.view(np.uint8)
        .sum(-2, dtype=np.uint16 if flags.shape[-2] < 2**16 else np.int64)
        .astype(np.int64)
    )


def on_host(state: TrackerState) -> Any:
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
    # The largest of the k smallest of n uniform hashes lies near k / n.
    estimate = np.clip(
        (capacity - 1) * 2.0**32 / (tally.kept_hi.max(-1) + 1.0), capacity + 1, tally.transitions + 1
    )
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
        for name, value in _of_forest(summary.num_iterations, *(a[:, trees] for a in summary[2:])).items()
    }


def _of_forest(iterations: int, *totals: np.ndarray) -> dict[str, float]:
    distinct, is_estimate, transitions, nodes, moves = totals
    size = distinct.size
    metrics: dict[str, float] = {
        "n_distinct_per_chain_tree_median": (Estimate if is_estimate.any() else float)(
            np.median(distinct) if size else math.nan
        ),
        "transition_rate_mean": _ratio(transitions.sum(), size * (iterations - 1)),
        "mean_run_length": _ratio((iterations / (transitions + 1)).sum(), size),
        "internal_node_count_mean": _ratio(nodes.sum(), size * iterations),
    }
    for kind, (proposed, accepted) in zip(("grow", "prune"), moves.sum((0, 1)).reshape(2, 2)):
        for name, count in (("proposal", proposed), ("accepted", accepted)):
            metrics[f"{kind}_{name}_count"] = int(count) if count == count else math.nan
        metrics[f"{kind}_accept_rate"] = _ratio(accepted, proposed)
    return metrics


def _ratio(part: Any, whole: Any) -> float:
    return float(part / whole) if whole else math.nan
