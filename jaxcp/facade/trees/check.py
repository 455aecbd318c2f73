"""From any source of trees to the report."""

import math

import numpy as np

from jaxcp.base import checks
from jaxcp.base.tables import Row
from jaxcp.facade.trees.fitted import BartzFit
from jaxcp.facade.trees.report import TREE_COLUMNS, TopologyReport
from jaxcp.facade.trees.verdict import judge
from jaxcp.facade.trees.visits import Visits, visits_of
from jaxcp.topology.history import TopologyHistory, as_history
from jaxcp.topology.metrics import Estimate, TreeSummary, metrics_of, summarise
from jaxcp.topology.tracking import TrackerState


def topology_report(source: object, *, stuck_share: float = 0.5) -> TopologyReport:
    """Judge whether a tree sampler mixed. Report its stuck trees, the chains' overlap, and the 30 metrics.

    A fitted model is judged by the R-hat and effective size of its predictions. A history or a tracker's
    state has none, and is judged by how often its trees start afresh.

    Args:
        source: A fitted bartz model, a tracker's state, a `TopologyHistory`, or any object with its fields.
            A bartz model keeps no record of each tree's rejected moves, so proposals and acceptance rates
            are unknown. Accepted moves are counted between its saved samples, unless those were thinned.
        stuck_share: A tree is stuck if it kept one structure for at least this share of the iterations.
            It has no effect on the verdict.
    """
    checks.SHARE.check_scalar(stuck_share=stuck_share)
    fit = BartzFit.of(source)
    record = fit.history() if fit else _as_record(source)
    summary, visits = summarise(record), visits_of(record)
    if fit and isinstance(record, TopologyHistory) and not fit.is_thinned():
        summary = _with_accepted_moves(summary, record)

    finding = judge(summary, visits, fit.predictions() if fit else None)
    trees = _tree_rows(summary, visits, stuck_share)
    count = len(np.unique(np.concatenate(visits.structures))) if visits.structures else 0
    is_exact = visits.sampled_share == 1
    return TopologyReport(
        verdict=finding.verdict,
        reason=finding.reason,
        advice=finding.advice,
        metrics=metrics_of(summary),
        stuck=[(row["chain"], row["tree"]) for row in trees if row["stuck"]],
        chain_overlap=_overlaps(visits.structures),
        num_structures=count if is_exact else Estimate(count / visits.sampled_share),
        is_exact=is_exact,
        num_iterations=summary.num_iterations,
        trees=trees,
    )


def _as_record(source: object) -> TopologyHistory | TrackerState:
    if isinstance(source, TrackerState):
        return source
    return as_history(source, "source must be a fitted bartz model, a TopologyHistory or a tracker's state")


def _with_accepted_moves(summary: TreeSummary, history: TopologyHistory) -> TreeSummary:
    """Between neighbouring iterations, a change of size is one accepted grow or prune."""
    growth = np.diff(history.internal_node_count, axis=1)
    grown, pruned = (growth > 0).sum(1), (growth < 0).sum(1)
    unknown = np.full(grown.shape, np.nan)
    return summary._replace(moves=np.stack([unknown, grown, unknown, pruned], -1))


def _tree_rows(summary: TreeSummary, visits: Visits, stuck_share: float) -> list[Row]:
    chain, tree = np.indices(visits.longest_run.shape)
    columns = {
        "chain": chain,
        "tree": tree,
        "distinct": np.rint(summary.distinct).astype(int),
        "transitions": summary.transitions,
        "longest_run": visits.longest_run,
        "stuck": visits.longest_run >= max(stuck_share * summary.num_iterations, 2),
        "forest": np.where(tree < summary.num_trees_mu, "mu", "tau"),
    }
    rows = zip(*(columns[name].ravel().tolist() for name in TREE_COLUMNS))
    return [dict(zip(TREE_COLUMNS, row)) for row in rows]


def _overlaps(structures: list[np.ndarray]) -> list[list[float]]:
    return [[_jaccard(a, b) for b in structures] for a in structures]


def _jaccard(a: np.ndarray, b: np.ndarray) -> float:
    both = len(a) if a is b else len(np.intersect1d(a, b, assume_unique=True))
    return both / (len(a) + len(b) - both) if len(a) or len(b) else math.nan
