"""`segment` beside ruptures and skchange."""

import jax
import numpy as np
import ruptures
from skchange.detectors import FPOP

import jaxcp
from benchmarks.timing import Row, timed


def series(count, n, spacing):
    rng = np.random.default_rng(n)
    levels = np.repeat(rng.normal(0, 2, (count, -(-n // spacing))), spacing, 1)[:, :n]
    return (levels + rng.standard_normal((count, n))).astype("float32")


def by_ruptures(x, penalty):
    return ruptures.KernelCPD("linear").fit(x).predict(pen=penalty)[:-1]


def by_skchange(x, penalty):
    return np.ravel(FPOP(penalty=penalty).fit_predict(x[:, None])).tolist()


def measure(work, y, peer, solve, min_size):
    on_device, penalty, sample = jax.device_put(y), 2 * np.log(y.shape[1]), y[:50].astype(float)
    ours = timed(lambda: jaxcp.segment(on_device, penalty=penalty, min_size=min_size))
    theirs = timed(lambda: [solve(x, penalty) for x in sample])
    assert jaxcp.locations(ours.result.is_change[:50]) == theirs.result
    theirs = theirs._replace(seconds=theirs.seconds * len(y) / len(sample))
    return Row(f"`segment`, {work}", peer, ours, theirs, len(y), "series")


def rows(options):
    yield measure("batch, n = 200", series(2048, 200, 50), "ruptures `KernelCPD`", by_ruptures, 2)
    yield measure("batch, n = 1,000", series(512, 1000, 200), "skchange `FPOP`", by_skchange, 1)
    yield measure(
        "one series of 10⁶, 100 changes", series(1, 10**6, 10**4), "skchange `FPOP`", by_skchange, 1
    )
    yield measure("the same, no change", series(1, 10**6, 10**6), "skchange `FPOP`", by_skchange, 1)
