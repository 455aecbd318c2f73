"""Questions for `recent_change`, shared by the tests and the accuracy tables."""

import jax
import numpy as np
import polars as pl

import jaxcp
from jaxcp import Verdict
from tests.detect_cases import Case, after, gaussian
from tests.null_series import NOISES

BATCH = 20
SHORT, LONG = 100, 400


def judge_all(batch, **options):
    """`recent_change` of each row, in two shapes."""
    count, n = np.shape(batch)
    widths = (0, -count % BATCH), (0, (SHORT if n <= SHORT else LONG) - n)
    padded = np.pad(np.asarray(batch, float), widths, constant_values=np.nan)
    found = [jaxcp.recent_change(part, **options) for part in np.split(padded, len(padded) // BATCH)]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:count], *found)


def is_flagged(found):
    return found.verdict == Verdict.CHANGE


def is_quiet(found):
    return found.verdict == Verdict.NO_CHANGE


def as_it_arrives(y, first):
    """The series up to each of its points, from the `first` on."""
    return np.where(np.arange(len(y)) < np.arange(first, len(y) + 1)[:, None], y, np.nan)


def penicillin_alarms(data):
    """The batches of IndPenSim, from the 20th, after which the yield is flagged."""
    yields = pl.read_csv(data / "indpensim/batch_end.csv")["P"].to_numpy()
    return 20 + np.flatnonzero(is_flagged(judge_all(as_it_arrives(yields, 20))))


def shifted(noise, mean):
    """`mean` is in sds of the noise."""

    def draw(rng, count):
        y = NOISES[noise][1](rng, (count, len(mean)))
        return y + np.nanstd(y) * mean

    return draw


T = np.arange(90)
WEEKS = 100 - 15 * (T % 7 > 4)
SHIFTS = {
    "2 sd in the last 6": Case(gaussian(2 * after(84, 90)), is_flagged, 0.85),
    "the same, with 20% missing before": Case(
        gaussian(np.where((T % 5 == 0) & (T < 84), np.nan, 2 * after(84, 90))), is_flagged, 0.8
    ),
    "3 sd in the last 6, under weekend dips of 15": Case(
        gaussian(WEEKS + 3 * after(84, 90)), is_flagged, 0.9
    ),
    "3 sd in the last 6, of AR(1) with φ = 0.6": Case(
        shifted("AR(1), φ = 0.6", 3 * after(84, 90)), is_flagged, 0.7
    ),
    "2 sd in the last 6, of t3": Case(shifted("t3", 2 * after(84, 90)), is_flagged, 0.85),
    "4 sd in the last 6, off a trend": Case(gaussian(T / 2 - 4 * after(84, 90)), is_flagged, 0.9),
    "3 sd in the last 6, after a step of 10 halfway": Case(
        gaussian(10 * after(45, 90) + 3 * after(84, 90)), is_flagged, 0.9
    ),
    "Poisson(2), then Poisson(8) in the last 6": Case(
        lambda rng, count: rng.poisson(2 + 6 * after(84, 90), (count, 90)), is_flagged, 0.9
    ),
    "100 with sd 5, and 50 in the last point": Case(gaussian(100 - 50 * after(89, 90), 5), is_flagged, 0.97),
    "the same in 12 points, with sd 2": Case(gaussian(100 - 50 * after(11, 12), 2), is_flagged, 0.95),
    "nothing but a trend: no change": Case(gaussian(T / 2), is_quiet, 0.93),
    "nothing but weekend dips of 15: no change": Case(gaussian(WEEKS), is_quiet, 0.93),
    "nothing but a step of 10 halfway: no change": Case(gaussian(10 * after(45, 90)), is_quiet, 0.93),
    "nothing but a spike of 10, five points ago: no change": Case(gaussian(10 * (T == 84)), is_quiet, 0.9),
}


def share_right(case, count, seed):
    return case.is_right(judge_all(case.draw(np.random.default_rng(seed), count))).mean()
