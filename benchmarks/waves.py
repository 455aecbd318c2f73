"""The wave guard beside the published rule in a NumPy and SciPy loop."""

import jax
import numpy as np
from scipy import special, stats

import jaxcp
from benchmarks.timing import Row, timed

CELLS = np.arange(70) // 5


def published_cp_prob(x):
    steps = np.diff(x)
    prior = np.array(
        [[np.median(x)], [1], [3], [1.5 * (1.4826 * np.median(abs(steps - np.median(steps)))) ** 2]]
    )
    runs, log_mass, cp_prob = prior, np.zeros(1), []
    for value in x:
        mu, kappa, alpha, beta = runs
        joint = log_mass + stats.t.logpdf(value, 2 * alpha, mu, np.sqrt(beta * (kappa + 1) / (alpha * kappa)))
        log_mass = np.r_[np.log(0.04), joint - special.logsumexp(joint) + np.log(0.96)]
        gap = (value - mu) / (kappa + 1)
        runs = np.c_[
            prior, np.array([mu + gap, kappa + 1, alpha + 0.5, beta + kappa * gap * (value - mu) / 2])
        ]
        cp_prob.append(np.exp(log_mass[2:3]).sum())
    return cp_prob


def contrasts(waves):
    means = waves.reshape(-1, 14, 5, 10).mean(2)
    return means[:, 1:] - means[:, :1]


def rows(options):
    waves = np.random.default_rng(0).standard_normal((1000, 70, 10)).astype("float32")
    ours = timed(lambda: jaxcp.wave_test(jax.random.key(0), waves, CELLS))
    theirs = timed(lambda: [[published_cp_prob(x) for x in wave] for wave in contrasts(waves[:50])])
    # The two rules differ by design; what must agree is this loop with jaxcp's own BOCD.
    np.testing.assert_allclose(jaxcp.bocd(contrasts(waves[:50])).cp_prob, theirs.result, atol=1e-4)
    theirs = theirs._replace(seconds=theirs.seconds * 20)
    yield Row(
        "`wave_test`, 1,000 waves of 14 × 5 × 10",
        "the published rule in SciPy",
        ours,
        theirs,
        1000,
        "wave",
    )
