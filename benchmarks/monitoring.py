"""The accuracy of `recent_change`: `python -m benchmarks.monitoring [PART]...`, from `PARTS`."""

import sys

import numpy as np

import jaxcp
from benchmarks.accuracy import DATA, show
from benchmarks.detection import SEED
from tests.null_series import NOISES
from tests.recent_cases import SHIFTS, as_it_arrives, is_flagged, judge_all, penicillin_alarms, share_right

MAIN_NOISES = "Gaussian", "AR(1), φ = 0.6", "t3"


def shifts():
    """Series with the right answer (%), of 500; and the batches of IndPenSim that are flagged."""
    for name, case in SHIFTS.items():
        show(name, share_right(case, 500, SEED))
    if DATA:
        show("penicillin", str(penicillin_alarms(DATA)))


def nulls():
    """False alarms (%) over 400 series of 30 and of 90 points, and 150 of 365."""
    for name, (promise, draw) in NOISES.items():
        if promise:
            rng = np.random.default_rng(SEED)
            shapes = (400, 30), (400, 90), (150, 365)
            show(name, *(is_flagged(judge_all(draw(rng, shape))).mean() for shape in shapes))


def families():
    """Of 10,000 series of 90: p under 0.01 and 0.001 (%); then families of 50 and 1,000 with any alarm (%)."""
    for name in MAIN_NOISES:
        p_values = judge_all(NOISES[name][1](np.random.default_rng(SEED), (10_000, 90))).p_value
        least = [jaxcp.adjust_p_values(p_values.reshape(-1, size)).min(1) for size in (50, 1000)]
        rates = (f"{100 * np.mean(p_values <= level):.3f}" for level in (1e-2, 1e-3))
        show(name, *rates, *(np.mean(each <= 0.05) for each in least))


def repeated():
    """Of 60 series, those with any false alarm (%) in 10 and 50 runs from point 51; at alpha 0.05 and 0.005."""
    for name in MAIN_NOISES:
        series = NOISES[name][1](np.random.default_rng(SEED), (60, 100))
        p_values = judge_all(np.concatenate([as_it_arrives(y, 51) for y in series])).p_value.reshape(60, 50)
        options = [(alpha, runs) for alpha in (0.05, 0.005) for runs in (10, 50)]
        show(name, *(np.mean(p_values[:, :runs].min(1) <= alpha) for alpha, runs in options))


PARTS = {part.__name__: part for part in (shifts, nulls, families, repeated)}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        print(f"\n{part}: {PARTS[part].__doc__}")
        PARTS[part]()
