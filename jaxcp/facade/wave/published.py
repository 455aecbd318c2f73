"""mmm-framework's rule: BOCD on each cell's contrast with the control."""

import jax
import numpy as np

from jaxcp.backend.devices import device_for
from jaxcp.base.columns import standardise
from jaxcp.base.tables import Cell, Row
from jaxcp.bayes.filtering import bocd
from jaxcp.facade.wave.panel import Panel
from jaxcp.facade.wave.report import shock_row


def published_rule(panel: Panel, hazard: float, threshold: float, fewest: int) -> tuple[Row, list[Cell]]:
    """The report's fields by mmm-framework's rule, and the cells that it could not judge."""
    members = (panel.cell == np.arange(len(panel.cells))[:, None]).astype(float)
    counts = members @ np.isfinite(panel.y)
    means = members @ np.nan_to_num(panel.y) / np.maximum(counts, 1)
    contrasts = means - means[panel.control]
    with device_for(contrasts.size):
        found = jax.device_get(bocd(standardise(contrasts)[0], hazard=hazard, threshold=threshold))
    is_whole = (counts >= max(fewest, 1)).all(1)
    varies = np.ptp(contrasts, axis=1) > 1e-12 * np.abs(means).max()
    is_judged = is_whole & is_whole[panel.control] & found.valid & varies
    judged = {panel.cells[index]: index for index in np.flatnonzero(is_judged)}
    alarms = {
        name: np.flatnonzero(found.is_alarm[index])
        for name, index in judged.items()
        if found.is_alarm[index].any()
    }
    onsets = [(name, alarm - 1) for name, at in alarms.items() for alarm in at]
    first_onset = min((onset for _, onset in onsets), default=len(panel.periods))
    control = panel.cells[panel.control]
    fields = {
        "breaks": [
            shock_row(cell=name, onset=panel.periods[onset], versus=control) for name, onset in onsets
        ],
        "contaminated_periods": panel.periods[first_onset:],
        "cell_breaks": {name: [panel.periods[alarm] for alarm in at] for name, at in alarms.items()},
        "n_series": len(judged),
        "_traces": {name: found.cp_prob[index].tolist() for name, index in judged.items()}.copy,
        "_series": {name: contrasts[index] for name, index in judged.items()},
    }
    return fields, [
        name for index, name in enumerate(panel.cells) if name not in judged and index != panel.control
    ]


def published_traces(panel: Panel, hazard: float, threshold: float, fewest: int) -> dict[Cell, list[float]]:
    """Only the rule's `cp_prob` for each cell."""
    return published_rule(panel, hazard, threshold, fewest)[0]["_traces"]()
