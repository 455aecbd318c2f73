"""Count each detector's hits in a chunk of series. The host and a device count alike."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxcp.base.types import AnyArray, Numbers
from jaxcp.simulation import rates
from jaxcp.simulation.checkpoint import Outcomes, Totals


class Rule(NamedTuple):
    """What counts as a hit."""

    is_calibrated: np.ndarray
    levels: np.ndarray  # those of `rates.Thresholds`
    onset: int
    tolerance: int


class Scores(NamedTuple):
    """Of one chunk."""

    counts: Mapping[str, Numbers]
    lacks_decision: Numbers  # for each detector


def score(rule: Rule, outcomes: dict[str, AnyArray], is_wanted: AnyArray) -> Scores:
    """Over the wanted series."""
    xp, is_wanted = outcomes["valid"].__array_namespace__(), is_wanted[:, None]
    is_usable = ~rule.is_calibrated | ~xp.isnan(rule.levels[1])

    def fires(prefix: str) -> tuple[AnyArray, AnyArray]:
        above = outcomes[prefix + "statistic"] > rule.levels[:, None]
        valid = outcomes[prefix + "valid"] & is_usable & is_wanted
        return xp.where(rule.is_calibrated, above, outcomes[prefix + "detected"] > 0), valid

    hits, valid = fires("")
    counts = rates.count_hits("fpr", hits, valid)
    num_invalid = is_wanted.sum() - valid.sum(0)
    if "shifted valid" in outcomes:
        hits, valid = fires("shifted ")
        location = outcomes["shifted location"]
        is_located = (location >= 0) & is_wanted
        is_near = (abs(location - rule.onset) <= rule.tolerance) & is_located
        # A detector that gives no locations has no `power`, rather than a power of zero.
        counts |= rates.count_hits("power", hits & is_near, valid & is_located.any(0))
        counts |= rates.count_hits("power_anywhere", hits, valid)
        num_invalid += is_wanted.sum() - valid.sum(0)
    return Scores(counts | {"num_invalid": num_invalid}, ~rule.is_calibrated & (outcomes["detected"][0] < 0))


def merge(names: list[str], totals: Totals, scores: Scores) -> None:
    """Add a chunk's scores to the totals."""
    for name, lacks_decision in zip(names, scores.lacks_decision):
        if lacks_decision:
            raise ValueError(f"detectors[{str(name)!r}] is uncalibrated, so its result must have .detected")
    rates.add_counts(totals, scores.counts)


def absorb(names: list[str], rule: Rule, totals: Totals, outcomes: Outcomes, _first: int) -> None:
    """Score a chunk on the host."""
    merge(names, totals, score(rule, outcomes, np.ones(len(outcomes["valid"]), bool)))
