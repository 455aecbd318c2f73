"""Measure the error rates: `python -m benchmarks.accuracy [PART]...`, with the parts named in `PARTS`."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import polars as pl

import jaxcp
from jaxcp import costs, metrics, online
from tests.null_series import NOISES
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


def detect_all(batch):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda pair: jaxcp.detect(pair[1], seed=pair[0]), enumerate(batch)))


def detect():
    """False alarms (%) over 600 series of 30 and of 100 points, and 300 of 1,000."""
    for name, (_, draw) in NOISES.items():
        batches = (draw(np.random.default_rng(1), shape) for shape in ((600, 30), (600, 100), (300, 1000)))
        show(
            name,
            *(np.mean([r.verdict in ("change", "trend") for r in detect_all(batch)]) for batch in batches),
        )


def power():
    rng = np.random.default_rng(1)
    found = [
        r
        for r in detect_all(rng.standard_normal((2000, 100)) + (np.arange(100) >= 50))
        if r.verdict == "change"
    ]
    show("a step of 1 sd in 100 points is reported as a change", len(found) / 2000)
    show(
        "its location's interval covers it",
        np.mean([any(a <= 50 <= b for a, b in r.intervals) for r in found]),
    )
    show(
        "its size's interval covers it",
        np.mean([r.changes[0]["size_low"] <= 1 <= r.changes[0]["size_high"] for r in found]),
    )
    levels = np.cumsum(rng.choice([-3, 3], (300, 6)), 1).repeat(60, 1)
    found = detect_all(levels + rng.standard_normal(levels.shape))
    show(
        "five steps of 3 sd are placed within 5",
        np.mean([metrics.hausdorff(range(60, 360, 60), r.changepoints) <= 5 for r in found]),
    )
    for n, count in ((30, 1000), (100, 500), (1000, 100)):
        verdicts = np.array(
            [r.verdict for r in detect_all(rng.standard_normal((count, n)) + np.linspace(0, 5, n))]
        )
        show(
            f"a trend of 5 sd in {n}: change, trend",
            np.mean(verdicts == "change"),
            np.mean(verdicts == "trend"),
        )
    if DATA:
        scores = []
        for name, marked in json.loads((DATA / "tcpd/annotations.json").read_text()).items():
            table = pl.read_csv(DATA / f"tcpd/{name}.csv", infer_schema_length=None)[:, 1:]
            if table.width == 1:
                changes = jaxcp.detect(table).changepoints
                scores.append(
                    (metrics.covering(marked, changes, len(table)), metrics.f1_score(marked, changes))
                )
        show("TCPD covering, F1", *(f"{score:.3f}" for score in np.mean(scores, 0)))


def screen():
    """Tables of 100 rows and 64 columns with any false alarm (%), over 100 tables."""
    for name in ("Gaussian", "AR(1), φ = 0.6"):
        tables = NOISES[name][1](np.random.default_rng(1), (6400, 100)).reshape(100, 64, 100)
        show(
            name,
            np.mean([jaxcp.screen(table.T, seed=seed).num_moved > 0 for seed, table in enumerate(tables)]),
        )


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
    "detect": detect,
    "power": power,
    "screen": screen,
    "waves": waves,
    "geos": geos,
    "online": online_,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        print(f"\n{part}: {PARTS[part].__doc__ or ''}")
        PARTS[part]()
