"""Series that mislead a plain detector, with what is right for each. The tests and the accuracy tables share them."""

import json
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import polars as pl

import jaxcp
from jaxcp import Verdict, metrics

BATCH = 20


def find_all(batch, **options):
    """`find_changes` as `detect` calls it, in a few shapes."""
    count, n = batch.shape[0], batch.shape[-1]
    length = max(256, 2 ** (n - 1).bit_length())

    def padded(values):
        return np.pad(
            np.asarray(values, float),
            [(0, 0)] * (np.ndim(values) - 1) + [(0, length - n)],
            constant_values=np.nan,
        )

    options = {"time": np.arange(n), "weights": np.ones(n)} | options
    options |= {name: padded(options[name]) for name in ("time", "weights")}
    parts = np.split(padded(batch)[np.arange(count + -count % BATCH) % count], range(BATCH, count, BATCH))
    found = [jaxcp.find_changes(jax.random.key(0), part, period="auto", **options) for part in parts]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:count], *found)


def has_moved(found):
    return np.isin(found.verdict, (Verdict.CHANGE, Verdict.TREND, Verdict.DRIFT))


def near(marks, at, within=2):
    return marks[:, at - within : at + within + 1].any(1)


def only(*places):
    return lambda found: (
        np.all([near(found.is_change, at) for at in places], 0) & count_is(len(places))(found)
    )


def count_is(count):
    return lambda found: found.is_change.sum(1) == count


def verdict_is(*verdicts):
    return lambda found: np.isin(found.verdict, verdicts)


def gaussian(mean, sd=1.0):
    return lambda rng, count: rng.normal(mean, sd, (count, *np.shape(mean)))


def after(at, n):
    return np.arange(n) >= at


def walk(added):
    return lambda rng, count: rng.standard_normal((count, len(added))).cumsum(1) + added


def with_slow_mode(rng, count):
    shape = count, 5000
    return rng.normal(8 * after(2500, 5000), 1, shape) + (rng.random(shape) < 0.05) * rng.uniform(
        12, 28, shape
    )


def with_holes(rng, count):
    shape = count, 8, 100
    return np.where(rng.random(shape) < 0.35, np.nan, rng.normal(3 * after(50, 100), 1, shape))


def rates(rng, count):
    return rng.binomial(TRIALS, 0.05, (count, len(TRIALS))) / TRIALS


def spreads_and_step(found):
    return only(200)(found) & near(found.is_spread_change, 100, 10) & near(found.is_spread_change, 200, 10)


def one_incident(found):
    return only(120, 130)(found) & (found.incident[:, 123:128] < 0).all(1)


class Case(NamedTuple):
    draw: Callable
    is_right: Callable
    least: float  # the share that must be
    options: dict = {}


T = np.arange(300)
TRIALS = np.repeat([100, 5000], [40, 140])
DAYS, YEARS = np.r_[0:100, 150:300], np.r_[1750:1950:10, 1950:2021]
LEVELS = np.repeat([100, 1000], [250, 115])
TREND, QUIET = verdict_is(Verdict.TREND), lambda found: ~has_moved(found)
INDEPENDENT = {"noise": "independent"}

CASES = {
    "a step of 1 sd in 100 points: a change": Case(
        gaussian(after(50, 100)), verdict_is(Verdict.CHANGE), 0.75
    ),
    "a step of 3 under weekend dips of 15: that step": Case(
        gaussian(100 - 15 * (T[:140] % 7 > 4) + 3 * after(70, 140)), only(70), 0.9
    ),
    "a trend with 7 values missing: a trend": Case(
        gaussian(np.where(abs(T[:100] - 43) < 4, np.nan, T[:100] / 2)), TREND, 0.9
    ),
    "a trend with 50 days absent: a trend": Case(gaussian(DAYS / 10), TREND, 0.9, {"time": DAYS}),
    "a trend by decades, then by years: a trend": Case(
        gaussian(YEARS / 50, 0.05), TREND, 0.9, {"time": YEARS}
    ),
    "linear growth with 5% noise: a trend": Case(gaussian(100 + 4 * T[:200], 5 + T[:200] / 5), TREND, 0.85),
    "100, then 1,000, with 5% noise: that step": Case(gaussian(LEVELS, LEVELS / 20), only(250), 0.9),
    "Poisson(0.2), then Poisson(50): that step": Case(
        lambda rng, count: rng.poisson(np.repeat([0.2, 50], 100), (count, 200)), only(100), 0.85
    ),
    "36 zeros, then 520 with sd 4: that step": Case(
        gaussian(520 * after(36, 56), 4 * after(36, 56)), only(36), 0.9
    ),
    "three spreads and one step: all of them": Case(
        gaussian(after(200, 300), np.repeat([0.1, 0.01, 0.05], 100)), spreads_and_step, 0.85
    ),
    "a constant rate from 100, then 5,000 trials: nothing": Case(rates, QUIET, 0.9),
    "the same with `weights`": Case(rates, QUIET, 0.93, {"weights": TRIALS}),
    "a step of 8, and 5% of points raised by 12 to 28: that step": Case(with_slow_mode, only(2500), 0.85),
    "a step of 4, and a value of 1e20: that step": Case(
        gaussian(np.where(T[:100] == 20, 1e20, 4 * after(60, 100))), only(60), 0.9
    ),
    "a dip of 5 for 10 points: one incident": Case(gaussian(-5 * (T[:250] // 10 == 12)), one_incident, 0.9),
    "a random walk of 1,000: drift or a trend": Case(
        walk(np.zeros(1000)), verdict_is(Verdict.DRIFT, Verdict.TREND), 0.85
    ),
    "a random walk of 40 that jumps by 13, then by 12: found": Case(
        walk(13 * after(20, 40) + 12 * after(21, 40)), lambda found: near(found.is_change, 20), 0.9
    ),
    "a random walk of 200 that falls by 18 over 6 points: found": Case(
        walk(-3 * (T[:200] - 99).clip(0, 6)), lambda found: near(found.is_change, 103, 5), 0.9
    ),
    "a step of 3 in 8 channels, each 35% missing: that step": Case(
        with_holes, only(50), 0.85, {"channels": True}
    ),
    "Fryzlewicz's `teeth`, as independent: 13 changes": Case(
        gaussian(T[:140] // 10 % 2, 0.4), count_is(13), 0.7, INDEPENDENT
    ),
    "his `stairs`, as independent: 14 changes": Case(
        gaussian(T[:150] // 10, 0.3), count_is(14), 0.85, INDEPENDENT
    ),
}


def share_right(case, count, seed):
    return case.is_right(find_all(case.draw(np.random.default_rng(seed), count), **case.options)).mean()


def tcpd_scores(data):
    """The mean covering and F1 over the univariate series."""
    scores = []
    for name, marked in json.loads((data / "tcpd/annotations.json").read_text()).items():
        table = pl.read_csv(data / f"tcpd/{name}.csv", infer_schema_length=None)[:, 1:]
        if table.width == 1:
            changes = jaxcp.detect(table).changepoints
            scores.append((metrics.covering(marked, changes, len(table)), metrics.f1_score(marked, changes)))
    return np.mean(scores, 0)


def skab_f1(data):
    """Over the eight runs of valve 1, with changes matched one to one within 30 rows."""
    matched = total = 0
    for path in sorted(data.glob("skab/valve1_*.csv")):
        table = pl.read_csv(path, separator=";")
        found = jaxcp.detect(table, exclude=["datetime", "anomaly", "changepoint"]).changepoints
        marked = np.flatnonzero(table["changepoint"])
        total += len(found) + len(marked)
        for row in marked:
            if close := [change for change in found if abs(change - row) <= 30]:
                found.remove(close[0])
                matched += 1
    return 2 * matched / total
