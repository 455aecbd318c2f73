"""Every public function of a series, for the contract suite."""

from collections import namedtuple
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcp
from jaxcp import online
from tests.helpers import KEY


class Case(NamedTuple):
    function: Callable
    option: tuple = ()  # a traced option's name, two right values and a wrong one
    units: dict = {}  # field -> the power of the data's unit that it carries
    smooth: str | None = None  # a field with a gradient
    random: tuple = ()  # fields that missing values change, though not in distribution
    by_row: tuple = ()  # fields whose draws depend on the series' place in the batch
    needs_spread: bool = True  # a constant series is not valid
    can_centre: bool = True
    is_panel: bool = False  # it has geos as well as time, so the tests of the time axis take another form
    is_stream: bool = False  # it is given its units, and judges each point apart
    counts_time: bool = False  # a missing point takes up its index
    is_level: bool = False  # its result is rounded at the series' own level
    allows_for_rounding: bool = False  # its sd includes the spacing of floats at the series' level
    depends_on_unit: tuple = ()  # fields with no simple law, such as a log density


def own_statistic(y):
    y = y - jnp.nanmax(y, -1, keepdims=True)
    return jnp.nanmax(jnp.nancumsum(y - jnp.nanmean(y, -1, keepdims=True), -1) ** 2, -1)


permutation_test = partial(jaxcp.permutation_test, KEY, num_permutations=99)
ALPHA = "alpha", 0.05, 0.1, 1.5
TEST_FIELDS = {"units": {"statistic": 2}, "random": ("p_value", "detected")}

HAZARD = "hazard", 0.04, 0.01, 0.0
PENALTY = "penalty", 5.0, 9.0, -1.0
RESAMPLED = "p_value", "detected"
BAYES = {"depends_on_unit": ("log_evidence",)}


def fitted(x, **options):
    return jaxcp.fit_bocd(x, num_steps=3, **options)._replace(model=None)


def levelless(function, x, **options):
    """A mean moves with the data's level. test_posterior_summaries.py checks its digits."""
    return function(x, **options)._replace(mean=None)


def as_wave(y, **options):
    """Each series as a wave of six periods and eight geos, in two cells."""
    panel = y.reshape(*y.shape[:-1], 6, 8).swapaxes(-1, -2)
    return jaxcp.wave_test(KEY, panel, np.arange(8) % 2, num_permutations=99, **options)


def gate(y, **options):
    return jaxcp.change_test(KEY, y, num_resamples=19, **options)._replace(resampled=None)


def only_fields(function, *names):
    Fields = namedtuple("Fields", names)
    return lambda y, **options: Fields(*attrgetter(*names)(function(y, **options)))


decided = only_fields(partial(jaxcp.find_changes, KEY), "p_value", "valid", "is_change", "size", "sd")
judged = only_fields(partial(jaxcp.recent_change, period=None), "p_value", "valid", "location", "size", "sd")


def rises(y, **options):
    """The levels between the best changes, above the first."""
    is_change = jaxcp.segment(y, **options).is_change
    levels = jaxcp.segment_means(y, is_change)
    if not isinstance(levels, jax.core.Tracer):
        levels = np.asarray(levels)  # or the subtraction would compile for each shape
    return levels - levels[..., :1]


def streamed(make, x, **options):
    return online.run(make(**options), x)[1]


CASES = {
    "split_gains": Case(jaxcp.split_gains, ("min_size", 3, 5, 0), {"value": 2}, "value", needs_spread=False),
    "sd": Case(jaxcp.sd, (), {"value": 1}, "value", needs_spread=False),
    "mad": Case(jaxcp.mad, (), {"value": 1}, "value", needs_spread=False),
    "noise_sd": Case(jaxcp.noise_sd, (), {"value": 1}, "value", needs_spread=False),
    "best_split": Case(jaxcp.best_split, ("window", 20, 30, 2), {"gain": 2}, "statistic"),
    "bic": Case(jaxcp.bic, ("c", 2.0, 3.0, -1.0), smooth="statistic"),
    "robin": Case(partial(jaxcp.robin, window=30), ("lam", 0.5, 0.2, 2.0), smooth="statistic"),
    "permutation_test": Case(permutation_test, ALPHA, smooth="statistic", **TEST_FIELDS),
    "permutation_test own": Case(
        partial(permutation_test, statistic=own_statistic), ALPHA, can_centre=False, **TEST_FIELDS
    ),
    "bocd": Case(jaxcp.bocd, HAZARD, smooth="log_evidence", **BAYES),
    "changepoint_posterior": Case(
        partial(levelless, jaxcp.changepoint_posterior), HAZARD, {"sd": 1}, "sd", **BAYES
    ),
    "forecast": Case(partial(levelless, jaxcp.forecast), HAZARD, {"sd": 1}, "sd"),
    "num_changes_posterior": Case(
        jaxcp.num_changes_posterior,
        HAZARD,
        smooth="log_bayes_factor",
        depends_on_unit=("log_evidence", "log_evidence_no_change"),
    ),
    "location_intervals": Case(jaxcp.location_intervals, ("level", 0.9, 0.95, 1.5)),
    "sample_segmentation": Case(partial(jaxcp.sample_segmentation, KEY), HAZARD, by_row=("is_change",)),
    "fit_bocd": Case(fitted, HAZARD, **BAYES),
    "best_split linear": Case(
        partial(jaxcp.best_split, cost="linear"), (), {"gain": 2}, "statistic", counts_time=True
    ),
    "bootstrap_test": Case(partial(jaxcp.bootstrap_test, KEY, num_resamples=19), ALPHA, random=RESAMPLED),
    "change_test": Case(gate, ALPHA, random=RESAMPLED),
    "find_changes": Case(decided, ALPHA, {"size": 1, "sd": 1}, counts_time=True),
    "recent_change": Case(
        judged, ("recent", 5, 9, 0), {"size": 1, "sd": 1}, counts_time=True, allows_for_rounding=True
    ),
    "segment": Case(partial(jaxcp.segment, num_changes=2), (), {"cost": 2}, "cost", needs_spread=False),
    "segment penalty": Case(
        partial(jaxcp.segment, penalty=9.1), PENALTY, {"cost": 2}, "cost", needs_spread=False
    ),
    "segment_path": Case(
        partial(jaxcp.segment_path, max_changes=3),
        (),
        dict.fromkeys(("cost", "min_penalty", "max_penalty"), 2),
        "cost",
        needs_spread=False,
    ),
    "segment_means": Case(
        partial(rises, num_changes=2), (), {"value": 1}, "value", needs_spread=False, is_level=True
    ),
    "segment meanvar": Case(
        partial(jaxcp.segment, cost="meanvar", penalty=15.0), PENALTY, depends_on_unit=("cost",)
    ),
    "seeded_segment": Case(
        partial(jaxcp.seeded_segment, cost="rank", penalty=6.0), PENALTY, needs_spread=False
    ),
    "segment l1": Case(
        partial(jaxcp.segment, cost="l1", num_changes=1), (), {"cost": 1}, "cost", needs_spread=False
    ),
    "segment rbf": Case(partial(jaxcp.segment, cost="rbf", penalty=2.0), PENALTY, smooth="cost"),
    "bic autoregression": Case(partial(jaxcp.bic, cost=jaxcp.costs.Regression(1)), smooth="statistic"),
    "anomalies": Case(jaxcp.anomalies, ("point_penalty", 5.0, 9.0, -1.0), {"scale": 1}),
    "wave_test": Case(
        as_wave,
        ALPHA,
        dict.fromkeys(("size", "deviation", "geo_size", "geo_deviation"), 1),
        random=RESAMPLED,
        is_panel=True,
    ),
    "online.cusum": Case(partial(streamed, online.cusum), ("sd", 1.0, 2.0, -1.0), is_stream=True),
    "online.focus": Case(partial(streamed, online.focus), ("sd", 1.0, 2.0, -1.0), is_stream=True),
    "online.bocd": Case(
        partial(streamed, online.bocd, mu0=0, beta0=3, max_run_length=20),
        HAZARD,
        smooth="cp_prob",
        is_stream=True,
    ),
}

COSTLY = (
    *("best_split linear", "bic autoregression", "permutation_test own", "change_test", "wave_test"),
    *("segment meanvar", "segment l1", "segment rbf", "segment_means", "seeded_segment", "anomalies"),
    *("location_intervals", "num_changes_posterior", "forecast", "fit_bocd", "sample_segmentation"),
    *("find_changes", "recent_change"),
)


def skip_if_costly(case, request):
    if any(case is CASES[name] for name in COSTLY) and not request.config.getoption("--costly"):
        pytest.skip("it is slow to compile; --costly runs it")


# Public callables that are not functions of one series alone; each has tests of its own.
NOT_OF_A_SERIES = {
    *(
        "calibrate",
        "compare",
        "read_checkpoint",
        "sweep",
        "uncalibrated",
        "locations",
        "pad",
        "adjust_p_values",
        "plot_posterior",
        "plot_run_lengths",
        "detect",
        "screen",
        "monitor",
    ),
    *("topology_hash_lanes", "combine_lanes", "compute_topology_metrics", "topology_report"),
    *("wave_stationarity_check", "censor_periods", "plan_wave"),
}
