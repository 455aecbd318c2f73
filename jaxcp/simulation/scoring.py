"""Count each detector's hits in a chunk of series. The host and a device count alike."""

import numpy as np

from jaxcp.base.types import AnyArray
from jaxcp.simulation import rates
from jaxcp.simulation.checkpoint import Outcomes, Totals
from jaxcp.simulation.stages import num_outcomes
from jaxcp.simulation.trials import CHANGED


def score(has_threshold: AnyArray, outcomes: dict[str, AnyArray], is_wanted: AnyArray) -> dict[str, AnyArray]:
    """Over the wanted series. A detector that needs a threshold and has none can judge no series."""
    is_wanted = is_wanted[:, None]
    counts: dict[str, AnyArray] = {}
    num_invalid = []
    for prefix, rate in (("", "fpr"), (CHANGED, "power_anywhere")):
        if prefix + "valid" not in outcomes:
            continue
        valid = outcomes[prefix + "valid"] & has_threshold & is_wanted
        counts |= rates.count_hits(rate, outcomes[prefix + "fires"], valid)
        num_invalid.append(is_wanted.sum() - valid.sum(0))
        for name in (name for name in rates.LOCATED if prefix + name in outcomes):
            # A detector that gives no locations has no `power`, rather than a power of zero.
            gives_locations = ((outcomes[prefix + "location"] >= 0) & is_wanted).any(0)
            counts |= rates.count_hits(name, outcomes[prefix + name], valid & gives_locations)
    return counts | {"num_invalid": sum(num_invalid)}  # type: ignore[return-value]


def absorb(has_threshold: np.ndarray, totals: Totals, outcomes: Outcomes, _first: int) -> None:
    """Score a chunk on the host."""
    rates.add_counts(totals, score(has_threshold, outcomes, np.ones(num_outcomes(outcomes), bool)))
