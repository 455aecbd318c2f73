"""What the report needs beyond the metrics' totals: where each chain has been, and how long each tree stayed."""

from typing import NamedTuple

import numpy as np

from jaxcp.topology.hashing import LANE_VALUES, combine_lanes
from jaxcp.topology.history import TopologyHistory
from jaxcp.topology.metrics import on_host
from jaxcp.topology.renewal import PerTree
from jaxcp.topology.tracking import TrackerState


class Visits(NamedTuple):
    """After the burn-in."""

    structures: list[np.ndarray]
    """Each chain's distinct hashes."""
    sampled_share: float
    """The share of all structures that those stand for."""
    longest_run: PerTree
    squared_nodes: PerTree
    """Summed over iterations; NaN if unknown."""


def visits_of(source: TopologyHistory | TrackerState) -> Visits:
    """The same from either source, while a tracker is within its capacity."""
    return _from_tracker(source) if isinstance(source, TrackerState) else _from_history(source)


def _from_history(history: TopologyHistory) -> Visits:
    hashes = history.hashes[:, history.burnin_iters :]
    nodes = history.internal_node_count[:, history.burnin_iters :]
    begins_run = np.ones(hashes.shape, bool)
    np.not_equal(hashes[:, 1:], hashes[:, :-1], out=begins_run[:, 1:])
    time = np.arange(hashes.shape[1], dtype=np.int32)[:, None]
    run_start = np.maximum.accumulate(time * begins_run, 1)
    return Visits(
        structures=[np.unique(chain[begins]) for chain, begins in zip(hashes, begins_run)],
        sampled_share=1,
        longest_run=(time - run_start).max(1) + 1,
        squared_nodes=np.einsum("cit,cit->ct", nodes, nodes, dtype=float, casting="unsafe"),
    )


def _from_tracker(state: TrackerState) -> Visits:
    tally = on_host(state)
    # Under the lowest cut-off of any full tree, every structure was kept by every tree that met it.
    cut_offs = np.where(tally.overflowed, tally.kept_hi.max(-1).astype(np.int64), LANE_VALUES)
    cut_off = int(cut_offs.min(initial=LANE_VALUES))
    is_filled = np.arange(tally.kept_hi.shape[-1]) < tally.num_kept[..., None]
    is_sampled = is_filled & (tally.kept_hi <= cut_off - 1)
    hashes = combine_lanes(tally.kept_lo, tally.kept_hi)
    squares = np.full(tally.nodes.shape, np.nan) if tally.squared_nodes is None else tally.squared_nodes
    return Visits(
        structures=[np.unique(chain[kept]) for chain, kept in zip(hashes, is_sampled)],
        sampled_share=cut_off / LANE_VALUES,
        longest_run=tally.longest_run,
        squared_nodes=squares.astype(float),
    )
