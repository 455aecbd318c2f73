"""A methods study as one `sweep`, beside a loop over the fastest peer: `python -m benchmarks.methods_study`.

Each of Fryzlewicz's five signals is drawn, segmented and scored. jaxcp's time is that of its first call, so it
includes compiling. Each peer is warmed up and runs a share of the replications, and the fastest on each signal counts.
"""

import argparse
import os
import time

parser = argparse.ArgumentParser(prog="python -m benchmarks.methods_study", description=__doc__)
parser.add_argument("--reps", type=int, default=100_000, help="replications of each signal")
parser.add_argument("--peer-reps", type=int, default=1000, help="how many of them a peer runs")
options = parser.parse_args()
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # before any library sizes its thread pool

import jax  # noqa: E402
import numpy as np  # noqa: E402
import ruptures  # noqa: E402
import rustures  # noqa: E402
from skchange.detectors import FPOP  # noqa: E402

import jaxcp  # noqa: E402
from benchmarks.timing import duration  # noqa: E402
from jaxcp import metrics, signals  # noqa: E402

SIGNALS = signals.blocks, signals.fms, signals.mix, signals.teeth, signals.stairs
SCORES = "covering", "f1", "hausdorff"
AGREEMENT = 5  # standard errors


def penalty_for(signal):
    return 2 * np.log(len(signal.mean)) * signal.sd**2


def scores(true, found, n):
    return metrics.covering(true, found, n), metrics.f1_score(true, found), metrics.hausdorff(true, found)


def trial(key, signal):
    found = jaxcp.segment(signal.draw(key), penalty=penalty_for(signal), min_size=1)
    return dict(zip(SCORES, scores(signal.is_change, found.is_change, len(signal.mean))))


def by_fpop(penalty):
    detector = FPOP(penalty=penalty).fit(np.zeros((10, 1)))  # made once, and not for each series
    return lambda y: np.ravel(detector.predict(y[:, None])).tolist()


def by_ruptures(penalty):
    return lambda y: ruptures.KernelCPD("linear", min_size=1).fit(y).predict(pen=penalty)[:-1]


def by_rustures(penalty):
    return lambda y: rustures.Pelt("l2", min_size=1, jump=1).fit(y).predict(pen=penalty)[:-1]


PEERS = {"skchange `FPOP`": by_fpop, "ruptures `KernelCPD`": by_ruptures, "rustures `Pelt`": by_rustures}


def loop(peer, signal, count):
    """The seconds that a replication takes, and each one's scores. Lists are scored in plain Python."""
    rng, solve = np.random.default_rng(0), peer(float(penalty_for(signal)))
    mean, sd, true = np.array(signal.mean, float), float(signal.sd), jaxcp.locations(signal.is_change)
    solve(mean)
    start = time.perf_counter()
    rows = [scores(true, solve(mean + sd * rng.standard_normal(len(mean))), len(mean)) for _ in range(count)]
    return (time.perf_counter() - start) / count, np.array(rows)


def main():
    jax.block_until_ready(jax.numpy.zeros(1) + 1)  # the back end's start is no part of the work
    print(f"JAX {jax.__version__}, {options.reps:,} replications of each signal\n")
    print("| signal | jaxcp | fastest peer | its time | ratio |\n" + "| --- " * 5 + "|")
    all_ours = all_theirs = 0
    for make in SIGNALS:
        start = time.perf_counter()
        grid = {"signal": {make.__name__: make()}}
        rows = jaxcp.sweep(jax.random.key(0), trial, grid, num_reps=options.reps, progress=False).rows
        ours = time.perf_counter() - start

        looped = {name: loop(peer, make(), options.peer_reps) for name, peer in PEERS.items()}
        fastest = min(looped, key=lambda name: looped[name][0])
        each, their_scores = looped[fastest]
        for row in rows:
            values = their_scores[:, SCORES.index(row["metric"])]
            error = np.hypot(row["std_error"], values.std() / len(values) ** 0.5)
            assert abs(row["mean"] - values.mean()) < AGREEMENT * error, row
        theirs = each * options.reps
        print(
            f"| {make.__name__} | {duration(ours)} | {fastest} | {duration(theirs)} | {theirs / ours:.3g}× |"
        )
        all_ours, all_theirs = all_ours + ours, all_theirs + theirs
    print(f"| all | {duration(all_ours)} | | {duration(all_theirs)} | **{all_theirs / all_ours:.3g}×** |")


main()
