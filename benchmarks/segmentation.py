"""`segment` and `anomalies` beside the fastest peer for each cost."""

import fastcpd
import jax
import numpy as np
import ruptures
import rustures
from skchange.detectors import CAPA, FPOP, PELT
from skchange.interval_scorers import PoissonCost

import jaxcp
from benchmarks.timing import Row, timed
from jaxcp import costs

SAMPLE = 50  # series of a batch that a peer is timed on


def levels(shape, num_segments, sd=2):
    rng, (*leading, n) = np.random.default_rng((*shape, num_segments, int(10 * sd))), shape
    return np.repeat(rng.normal(0, sd, (*leading, num_segments)), -(-n // num_segments), -1)[..., :n]


def series(shape, num_segments, spread=0):
    noise = np.random.default_rng(shape).standard_normal(shape)
    return levels(shape, num_segments) + noise * np.exp(levels(shape, num_segments, spread))


def by_ruptures(x, penalty):
    return ruptures.KernelCPD("linear").fit(x).predict(pen=penalty)[:-1]


def by_fpop(x, penalty):
    return FPOP(penalty=penalty).fit_predict(x[:, None])


def by_fastcpd(x, penalty):
    return fastcpd.detect_meanvariance(x, beta=penalty / 2, cost_adjustment="BIC", cp_only=True).cp_set


def by_pelt(x, penalty):
    return PELT(cost=PoissonCost(), penalty=penalty).fit_predict(x[:, None])


def by_kernel(x, penalty):
    return rustures.KernelCPD("rbf", gamma=0.1).fit(x).predict(pen=penalty)[:-1]


def by_potts(x, penalty):
    return rustures.L1Potts().fit(x).predict(pen=penalty)[:-1]


def measure(work, y, peer, solve, penalty, agreement=1.0, tolerance=0, **options):
    """`y` has a batch axis.

    Where the peer's objective differs a little, or has ties, only the share `agreement` of the changes must
    agree, to within `tolerance` points.
    """
    y = y.astype("float32")
    on_device = jax.device_put(y[0] if len(y) == 1 else y)
    sample = [np.ascontiguousarray(x.T, float) for x in y[:SAMPLE]]
    ours = timed(lambda: jaxcp.segment(on_device, penalty=penalty, **options))
    theirs = timed(lambda: [solve(x, penalty) for x in sample])
    for is_change, expected in zip(np.atleast_2d(ours.result.is_change), theirs.result):
        distances = abs(np.flatnonzero(is_change)[:, None] - np.ravel(expected))
        assert (distances <= tolerance).any(1).sum() >= agreement * max(distances.shape), work
    theirs = theirs._replace(seconds=theirs.seconds * len(y) / len(sample))
    return Row(f"`segment`, {work}", peer, ours, theirs, len(y), "series")


def anomalies(n=10**5):
    y = np.random.default_rng(0).standard_normal(n).astype("float32")
    for start in range(n // 20, n, n // 10):
        y[start : start + 50] += 2
    on_device, penalty = jax.device_put(y), 3 * np.log(n)
    ours = timed(lambda: jaxcp.anomalies(on_device, penalty=penalty, point_penalty=penalty))
    peer = CAPA(segment_penalty=penalty, point_penalty=penalty, max_segment_length=n)
    peer.fit_predict(y[:100, None].astype(float))  # Numba compiles
    theirs = timed(lambda: peer.fit_predict(y[:, None].astype(float)), repeats=0)
    edges = np.flatnonzero(np.diff(ours.result.in_stretch)) + 1
    np.testing.assert_allclose(edges, np.ravel(theirs.result), atol=3)
    return Row("`anomalies`, 10⁵ points", "skchange `CAPA`", ours, theirs, 1, "series")


def rows(options):
    log, kernel_cpd = np.log, "ruptures `KernelCPD`"
    fpop = {"peer": "skchange `FPOP`", "solve": by_fpop, "min_size": 1}
    meanvar = {"peer": "fastcpd", "solve": by_fastcpd, "cost": "meanvar", "agreement": 0.8}
    counts = np.random.default_rng(0).poisson(5 * np.exp(levels((1, 50_000), 100, 0.7)))
    yield measure("batch, n = 200", series((2048, 200), 4), kernel_cpd, by_ruptures, 2 * log(200))
    yield measure("batch, n = 1,000", series((512, 1000), 5), penalty=2 * log(1000), **fpop)
    yield measure("one series of 10⁶, 100 segments", series((1, 10**6), 100), penalty=2 * log(1e6), **fpop)
    yield measure("the same, no change", series((1, 10**6), 1), penalty=2 * log(1e6), **fpop)
    yield measure(
        "a noiseless ramp of 40,000", np.linspace(0, 1, 40_000)[None], penalty=200.0, tolerance=40, **fpop
    )
    yield measure(
        "`meanvar`, 10⁵ points, 500 segments", series((1, 10**5), 500, 0.5), penalty=4 * log(1e5), **meanvar
    )
    yield measure(
        "`meanvar`, 20,000 points, 2 segments", series((1, 20_000), 2, 0.5), penalty=4 * log(2e4), **meanvar
    )
    yield measure(
        "`poisson`, 50,000 points, 100 segments",
        counts,
        "skchange `PELT`",
        by_pelt,
        2 * log(5e4),
        cost="poisson",
        min_size=1,
    )
    yield measure(
        "10 channels, 20,000 points, 100 segments",
        series((1, 10, 20_000), 100),
        kernel_cpd,
        by_ruptures,
        11 * log(2e4),
        cost=costs.Channels(),
    )
    yield measure(
        "`rbf`, 3 channels, 5,000 points, 10 segments",
        series((1, 3, 5000), 10),
        "rustures `KernelCPD`",
        by_kernel,
        5.0,
        cost=costs.Channels(costs.Kernel(0.1)),
    )
    yield measure(
        "`l1`, 20,000 points, 40 segments",
        series((1, 20_000), 40),
        "rustures `L1Potts`",
        by_potts,
        15.0,
        0.8,
        cost="l1",
        min_size=1,
    )
    yield anomalies()
