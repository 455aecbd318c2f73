"""Measure the error rates: `python -m benchmarks.accuracy [PART]...`, with the parts named in `PARTS`."""

import os
import sys
from pathlib import Path

import jax
import numpy as np

import jaxcp
from jaxcp import costs, online
from tests.simulated_waves import (
    KINDS,
    clean_waves,
    random_splits,
    random_stretches,
    real_pre_period,
    with_largest_shocked,
)

KEY = jax.random.key(0)
DATA = Path(os.environ["JAXCP_DATA"]) if os.environ.get("JAXCP_DATA") else None


def show(name, *values):
    print(
        "|",
        name,
        "|",
        " | ".join(v if isinstance(v, str) else f"{100 * v:.1f}" for v in values),
        "|",
        flush=True,
    )


def bic():
    """False alarms (%) over 4,000 Gaussian series of 30, 100 and 1,000 points."""
    for name, cost, channels in (
        ('`"mean"`', "mean", ()),
        ('`"variance"`', "variance", ()),
        ('`"meanvar"`', "meanvar", ()),
        ('`"linear"`', "linear", ()),
        ('`"l1"`', "l1", ()),
        ('`"rbf"`', "rbf", ()),
        ("`Regression(lags=2)`", costs.Regression(2), ()),
        ('`"covariance"`, 3 channels', "covariance", (3,)),
        ("`Channels()`, 20 of them", costs.Channels(), (20,)),
        ("the same, sparse", costs.Channels(sparse=True), (20,)),
    ):
        rng = np.random.default_rng(2)
        batches = (rng.standard_normal((4000, *channels, n), "float32") for n in (30, 100, 1000))
        show(name, *(jaxcp.bic(y, cost=cost).detected.mean() for y in batches))


def sparse():
    """Power (%) at a matched 5% against a step of 0.8 sd in the middle of 100 points, in 1 of 20 channels."""
    null, moved = np.random.default_rng(3).standard_normal((2, 10_000, 20, 100), "float32")
    moved[:, 0, 50:] += 0.8
    for name, cost in (("sum", costs.Channels()), ("sparse", costs.Channels(sparse=True))):
        threshold = np.quantile(jaxcp.bic(null, cost=cost).statistic, 0.95)
        show(name, jaxcp.bic(moved, cost=cost, threshold=threshold).detected.mean())


def anomalies():
    """Series of Gaussian noise with any anomaly (%), over 2,000 of each of 10, 30, 100, 1,000 and 10,000 points."""
    rng = np.random.default_rng(4)
    found = (jaxcp.anomalies(rng.standard_normal((2000, n), "float32")) for n in (10, 30, 100, 1000, 10_000))
    show("false alarms", *((each.in_stretch | each.is_point).any(-1).mean() for each in found))


def waves():
    """False alarms (%) over 2,000 waves of each kind, then power against steps of 2 and 3 sd."""
    show("cells × geos × periods", *KINDS, "2 sd", "3 sd")
    for cells, geos, periods in ((14, 5, 10), (2, 10, 12), (14, 1, 10), (4, 1, 12), (2, 1, 20)):
        cell = np.arange(cells * geos) // geos
        step = (2 / geos) ** 0.5 * np.outer(cell == 1, np.arange(periods) >= periods // 2)
        clean = [clean_waves(kind, 2000, len(cell), periods, seed=1) for kind in KINDS]
        show(
            f"{cells} × {geos} × {periods}",
            *(
                jaxcp.wave_test(KEY, y, cell, max_breaks=1).detected.mean()
                for y in (*clean, clean[0] + 2 * step, clean[0] + 3 * step)
            ),
        )
    if DATA:
        y, halves = random_splits(real_pre_period(DATA), 2000, seed=1), np.arange(100) // 50
        lift = 1 + 0.1 * np.outer(halves, np.arange(42) >= 21)
        show(
            "real A/A halves; with a 10% lift",
            *(jaxcp.wave_test(KEY, waves, halves).detected.mean() for waves in (y, y * lift)),
        )
        show(
            "real A/A, 14 single geos",
            jaxcp.wave_test(KEY, y[:, :14], np.arange(14), max_breaks=1).detected.mean(),
        )


def geos():
    """Alarms (%) on 1,000 real A/A halves: clean, and with three geos moving a cell's total by 10% halfway."""
    if not DATA:
        return
    splits, halves = random_splits(real_pre_period(DATA), 1000, seed=2), np.arange(100) // 50
    show("history + test days", "clean", "a fall", "a rise")
    for earlier, days in ((0, 42), (14, 28), (0, 28), (21, 21), (0, 21), (28, 14), (0, 14), (35, 7)):
        clean = random_stretches(splits, earlier + days, seed=2)
        shocked = (
            with_largest_shocked(clean, halves == 1, share, earlier + days // 2) for share in (0, -0.1, 0.1)
        )
        found = (
            jaxcp.wave_test(KEY, y[..., earlier:], halves, history=y[..., :earlier], absent="shock")
            for y in shocked
        )
        show(f"{earlier} + {days}", *(result.detected.mean() for result in found))


def online_():
    """The mean time between false alarms on fresh noise, after calibrating to 500."""
    fresh = np.random.default_rng(1).standard_normal((8, 250_000))
    for name, detector in (
        ("cusum", online.cusum()),
        ("focus", online.focus()),
        ("bocd", online.bocd(mu0=0, beta0=3, max_run_length=63)),
    ):
        tuned = detector.with_threshold(online.calibrate(KEY, detector, 500).threshold)
        show(name, f"{1 / online.run(tuned, fresh)[1].alarm.mean():.0f}")


PARTS = {
    "bic": bic,
    "sparse": sparse,
    "anomalies": anomalies,
    "waves": waves,
    "geos": geos,
    "online": online_,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        print(f"\n{part}: {PARTS[part].__doc__ or ''}")
        PARTS[part]()
