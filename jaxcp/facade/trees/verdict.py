"""The verdict on mixing, in words. docs/trees.md gives the rules, and benchmarks/mixing.py measures them."""

import math
from typing import Literal, NamedTuple

import numpy as np

from jaxcp.facade.trees.fitted import NUM_POINTS
from jaxcp.facade.trees.visits import Visits
from jaxcp.topology import convergence, renewal
from jaxcp.topology.convergence import Draws
from jaxcp.topology.metrics import TreeSummary

Verdict = Literal["good", "poor", "inconclusive"]

MAX_R_HAT = 1.05
MIN_EFFECTIVE_SIZE = 100
MIN_DRAWS_PER_TREE = 30
"""It best matched the two limits above on 282 bartz fits, whose clearly failed ones all had under 14."""
MIN_ITERATIONS = 10
MIN_TREES_COMPARED = 8
"""Over all chains. With fewer, the variance between trees is too often a small part of its true value."""

# Beyond this factor, an estimate mostly reflects the length of the run, and understates the need.
_FAR_SHORT = 5
_AMPLE_TREES = 200  # bartz's default
_WORST_FIRST = ["poor", "inconclusive", "good"]
_PREDICTIONS_DECIDE = (
    "Trees rightly keep a true sharp step: if you expect some, check the predictions' R-hat."
)


class Finding(NamedTuple):
    """On one forest, or on all."""

    verdict: Verdict
    reason: str
    advice: str


class _Forest(NamedTuple):
    name: str
    trees: slice
    num_trees: int
    num_chains: int
    is_alone: bool

    @property
    def prefix(self) -> str:
        """Put before a noun to say which forest is meant, if there are two."""
        return "" if self.is_alone else f"{self.name} "


def judge(summary: TreeSummary, visits: Visits, predictions: dict[str, list[Draws]] | None) -> Finding:
    """Judge each forest by its predictions if they are known, or else by its trees. The worst one decides."""
    forests = _forests(summary)
    if not forests:
        return Finding("inconclusive", "There are no trees.", "Pass a source that has trees.")
    if summary.num_iterations < MIN_ITERATIONS:
        reason = f"{summary.num_iterations} iteration(s) after the burn-in are too few to judge."
        return Finding("inconclusive", reason, "Run some hundreds of iterations after the burn-in.")

    if predictions is None:
        findings = [_by_trees(forest, summary, visits) for forest in forests]
    else:
        findings = [_by_predictions(forest, predictions[forest.name]) for forest in forests]
    worst = min((finding.verdict for finding in findings), key=_WORST_FIRST.index)
    deciding = [finding for finding in findings if finding.verdict == worst]
    reasons = dict.fromkeys(finding.reason for finding in deciding)
    advice = list(dict.fromkeys(finding.advice for finding in deciding))
    if worst == "poor" and predictions is None:
        advice.append(_PREDICTIONS_DECIDE)
    return Finding(worst, " ".join(reasons), " ".join(advice))


def _forests(summary: TreeSummary) -> list[_Forest]:
    """Those of mu and tau that are not empty."""
    num_chains, num_trees = summary.nodes.shape
    bounds = {"mu": (0, summary.num_trees_mu), "tau": (summary.num_trees_mu, num_trees)}
    return [
        _Forest(name, slice(start, stop), int(stop - start), num_chains, is_alone=stop - start == num_trees)
        for name, (start, stop) in bounds.items()
        if stop > start and num_chains
    ]


def _by_predictions(forest: _Forest, by_outcome: list[Draws]) -> Finding:
    """By the medians over the points, for the worst outcome."""
    subject = f"The {forest.prefix}predictions"
    if not all(np.isfinite(draws).all() for draws in by_outcome):
        return Finding(
            "poor", f"{subject} are not finite.", "Look for NaN or infinity in the data and priors."
        )
    r_hat = max(np.median(convergence.split_r_hat(draws)) for draws in by_outcome)
    size = min(np.median(convergence.effective_size(draws)) for draws in by_outcome)
    reason = (
        f"{subject} have R-hat {r_hat:.3f} and an effective size of {_rounded_down(size)} "
        f"(medians over {NUM_POINTS} points); good is at most {MAX_R_HAT} and at least {MIN_EFFECTIVE_SIZE}."
    )
    if r_hat <= MAX_R_HAT and size >= MIN_EFFECTIVE_SIZE:
        return Finding("good", reason, _advice_if_good(forest))
    return Finding("poor", reason, _advice_if_poor(forest, MIN_EFFECTIVE_SIZE / max(size, 1)))


def _by_trees(forest: _Forest, summary: TreeSummary, visits: Visits) -> Finding:
    """By how many independent draws each tree's run is worth."""
    iterations, at = summary.num_iterations, np.s_[:, forest.trees]
    by_size = renewal.draws_by_size(summary.nodes[at], visits.squared_nodes[at], iterations)
    by_stay = renewal.draws_by_stay(visits.longest_run[at], iterations)
    draws = np.fmin(by_size, by_stay)
    symptom = "their long stays in one structure" if draws == by_stay else "how their mean sizes differ"
    reason = (
        f"The {forest.prefix}trees have an effective size of {_rounded_down(draws)} each, "
        f"going by {symptom}; good is at least {MIN_DRAWS_PER_TREE}."
    )
    if draws < MIN_DRAWS_PER_TREE:
        return Finding("poor", reason, _advice_if_poor(forest, MIN_DRAWS_PER_TREE / max(draws, 1)))
    if (saved := forest.num_chains * iterations) < MIN_EFFECTIVE_SIZE:
        reason = f"The {saved} draws cannot reach an effective size of {MIN_EFFECTIVE_SIZE}."
        return Finding("poor", reason, f"Save several times {MIN_EFFECTIVE_SIZE} draws.")

    if (compared := forest.num_chains * forest.num_trees) < MIN_TREES_COMPARED:
        reason = f"The {forest.prefix}trees move, but {compared} over all chains are too few to compare."
        advice = f"Run enough chains to have {MIN_TREES_COMPARED} {forest.prefix}trees in all."
        return Finding("inconclusive", reason, advice)
    if math.isnan(by_size):
        reason = (
            f"The {forest.prefix}trees move, but no change in their sizes is on record to compare them by."
        )
        return Finding("inconclusive", reason, "Check the R-hat and effective size of the predictions.")
    return Finding("good", reason, _advice_if_good(forest))


def _rounded_down(draws: float) -> str:
    """So that a figure just under a limit does not read as the limit."""
    return "under 1" if draws < 1 else f"{math.floor(draws):,}"


def _advice_if_good(forest: _Forest) -> str:
    if forest.num_chains == 1:
        return "Confirm with several chains: one cannot show a mode that it never reached."
    return "Use the draws. If you rely on the prediction at one particular point, check its own R-hat."


def _advice_if_poor(forest: _Forest, shortfall: float) -> str:
    """`shortfall` is the factor by which the run misses its limit."""
    # Aim at twice the limit, since short runs overstate their effective size.
    factor = math.ceil(2 * min(max(shortfall, 1), _FAR_SHORT))
    longer = f"run the burn-in and the sampling at least {factor} times as long (thin to save memory)"
    if forest.num_trees >= _AMPLE_TREES:
        return f"{longer.capitalize()}."
    more = f"more {forest.prefix}trees than {forest.num_trees}"
    if shortfall > _FAR_SHORT:
        return f"Use {more}, such as {_AMPLE_TREES}, and {longer}."
    return f"{longer.capitalize()}, or use {more}."
