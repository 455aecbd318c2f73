"""A report on how well a tree sampler mixes."""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from jaxcp.base import checks
from jaxcp.base.tables import Row, format_table
from jaxcp.facade.report import Report
from jaxcp.topology.hashing import combine_lanes, topology_hash_lanes
from jaxcp.topology.history import TopologyHistory
from jaxcp.topology.metrics import Estimate, metrics_of, on_host, summarise
from jaxcp.topology.tracking import TrackerState

_TREE_COLUMNS = ["chain", "tree", "distinct", "transitions", "longest_run", "stuck"]


@dataclasses.dataclass(frozen=True, repr=False)
class TopologyReport(Report):
    """Mixing after the burn-in."""

    metrics: dict[str, float]
    """The 30 of `compute_topology_metrics`. NaN is unknown, or the mean of nothing."""
    stuck: list[tuple[int, int]]
    """The chain and index of each tree that kept one structure for `stuck_share` of the iterations."""
    chain_overlap: list[list[float]]
    """For each pair of chains, the share of the structures visited by either that both visited."""
    num_structures: float
    """Distinct structures over all chains and trees."""
    is_exact: bool
    """False if a tracker's capacity was exceeded; counts of structures and the overlap are then estimates."""
    num_iterations: int
    trees: list[Row]
    """For each `chain` and `tree`: `distinct`, `transitions`, `longest_run` and `stuck`."""

    def _summary(self) -> str:
        chains = len(self.chain_overlap)
        lines = [
            f"{chains} chain(s) of {len(self.trees) // max(chains, 1)} trees and "
            f"{self.num_iterations:,} iterations visited {self.num_structures!r} structures."
        ]
        listed = ", ".join(f"tree {tree} of chain {chain}" for chain, tree in self.stuck[:6])
        lines.append(
            f"Stuck: {len(self.stuck)} ({listed}{', …' * (len(self.stuck) > 6)})."
            if self.stuck
            else "No tree is stuck."
        )
        if pairs := [self.chain_overlap[a][b] for a, b in itertools.combinations(range(chains), 2)]:
            lines.append(f"Two chains share {np.mean(pairs):.1%} of their structures on average.")
        if not self.is_exact:
            lines.append(
                "The tracker's capacity was exceeded, so counts of structures and the overlap are estimates."
            )
        has_both = all(
            not math.isnan(self.metrics[f"topology.{forest}.mean_run_length"]) for forest in ("mu", "tau")
        )
        forests = {"all": "", "mu": "mu.", "tau": "tau."} if has_both else {"all": ""}
        rows = [
            {"metric": name}
            | {forest: _shown(self.metrics[f"topology.{prefix}{name}"]) for forest, prefix in forests.items()}
            for name in (key.removeprefix("topology.") for key in list(self.metrics)[:10])
        ]
        return "\n".join([*lines, "", format_table(rows)])

    def _table(self) -> tuple[list[Row], list[str]]:
        return self.trees, _TREE_COLUMNS

    def _draw(self, figure: Any) -> None:
        from jaxcp.facade.plots.trees import draw_mixing

        draw_mixing(figure, self)


def _shown(value: float) -> str:
    return "unknown" if math.isnan(value) else f"{value:.4g}" if type(value) is float else repr(value)


def topology_report(source: Any, *, stuck_share: float = 0.5) -> TopologyReport:
    """Report which trees are stuck, how much the chains overlap, and the 30 metrics.

    Args:
        source: A fitted bartz model, a `TopologyHistory`, or a tracker's state. A bartz model keeps no
            record of each tree's rejected moves, so proposals and acceptance rates are unknown. Accepted
            moves are counted between its saved samples, unless those were thinned.
        stuck_share: A tree is stuck if it kept one structure for at least this share of the iterations.
    """
    checks.SHARE.check_scalar(stuck_share=stuck_share)
    if isinstance(source, TopologyHistory | TrackerState):
        summary = summarise(source)
    else:
        source, is_thinned = _bartz_history(source)
        summary = summarise(source)
        if not is_thinned:
            growth = np.diff(source.internal_node_count, axis=1)
            summary.moves[..., 1], summary.moves[..., 3] = (growth > 0).sum(1), (growth < 0).sum(1)
    visited, sampled_share, longest = (
        _from_tracker(source) if isinstance(source, TrackerState) else _from_history(source)
    )
    is_stuck = longest >= max(stuck_share * summary.num_iterations, 2)
    columns = np.rint(summary.distinct).astype(int), summary.transitions, longest, is_stuck
    trees = [
        dict(zip(_TREE_COLUMNS, (*at, *(column[at].item() for column in columns))))
        for at in np.ndindex(longest.shape)
    ]
    count = len(np.unique(np.concatenate(visited))) if visited else 0
    return TopologyReport(
        metrics=metrics_of(summary),
        stuck=[(row["chain"], row["tree"]) for row in trees if row["stuck"]],
        chain_overlap=[[_jaccard(a, b) for b in visited] for a in visited],
        num_structures=count if sampled_share == 1 else Estimate(count / sampled_share),
        is_exact=sampled_share == 1,
        num_iterations=summary.num_iterations,
        trees=trees,
    )


def _jaccard(a: np.ndarray, b: np.ndarray) -> float:
    both = len(np.intersect1d(a, b, assume_unique=True))
    return both / (len(a) + len(b) - both) if len(a) or len(b) else math.nan


def _from_history(history: TopologyHistory) -> tuple[list[np.ndarray], float, np.ndarray]:
    """Each chain's structures, the share of all structures that those stand for, and the longest runs."""
    hashes = history.hashes[:, history.burnin_iters :]
    begins = np.concatenate([np.ones_like(hashes[:, :1], bool), hashes[:, 1:] != hashes[:, :-1]], 1)
    time = np.arange(hashes.shape[1], dtype=np.int32)[:, None]
    longest = (time - np.maximum.accumulate(time * begins, 1)).max(1) + 1
    return [np.unique(chain[starts]) for chain, starts in zip(hashes, begins)], 1, longest


def _from_tracker(state: TrackerState) -> tuple[list[np.ndarray], float, np.ndarray]:
    tally = on_host(state)
    # Under the lowest cut-off of any full tree, every structure was kept by every tree that met it.
    cut_off = int(
        np.where(tally.overflowed, tally.kept_hi.max(-1).astype(np.int64), 2**32).min(initial=2**32)
    )
    is_sampled = (np.arange(tally.kept_hi.shape[-1]) < tally.num_kept[..., None]) & (
        tally.kept_hi <= cut_off - 1
    )
    hashes = combine_lanes(tally.kept_lo, tally.kept_hi)
    return (
        [np.unique(chain[kept]) for chain, kept in zip(hashes, is_sampled)],
        cut_off / 2**32,
        tally.longest_run,
    )


def _bartz_history(model: Any) -> tuple[TopologyHistory, bool]:
    """The saved samples of any of bartz's interfaces, which offer no public way to them."""
    fitted = getattr(model, "_bart", model)
    trace = getattr(fitted, "_main_trace", None)
    if trace is None:
        raise ValueError(
            f"source must be a fitted bartz model, a TopologyHistory or a tracker's state; got {type(model).__name__}"
        )
    forests = [trace[name] for name in ("mu", "tau")] if isinstance(trace, dict) else [trace]
    per_forest = [
        (combine_lanes(*topology_hash_lanes(f.var_tree, f.split_tree)), np.count_nonzero(f.split_tree, -1))
        for f in forests
    ]
    hashes, nodes = (np.concatenate(parts, -1) for parts in zip(*per_forest))
    hashes, nodes = (a if a.ndim == 3 else a[None] for a in (hashes, nodes))
    burnin = fitted._burnin_trace["mu"] if isinstance(trace, dict) else fitted._burnin_trace
    saved = hashes.shape[1] + burnin.grow_prop_count.shape[-1]
    history = TopologyHistory(hashes, None, None, nodes, 0, forests[0].split_tree.shape[-2])
    return history, int(fitted._mcmc_state.config.steps_done) > saved
