"""Series with no change, shared by the tests and the accuracy tables."""

import numpy as np
import scipy.signal


def filtered(ar=(), ma=(), df=None):
    def draw(rng, shape):
        longer = (shape[0], shape[1] + 200)
        shocks = rng.standard_normal(longer) if df is None else rng.standard_t(df, longer)
        return scipy.signal.lfilter([1, *ma], [1, *(-np.array(ar))], shocks)[:, 200:]

    return draw


def held(times):
    return lambda rng, shape: rng.standard_normal(shape).repeat(times, 1)[:, : shape[1]]


# The bootstrap of `change_test` makes no promise for these.
NOT_STATIONARY = (
    "noise that triples halfway",
    "a season of 12 points",
    "each value held 3 times",
    "each value held 7 times",
)

# name -> (the most false alarms promised at alpha = 0.05, or None; a function of a generator and a shape)
NOISES = {
    "Gaussian": (0.07, filtered()),
    "t3": (0.07, filtered(df=3)),
    "t5": (0.07, filtered(df=5)),
    "lognormal, shape 0.5": (0.07, lambda rng, shape: rng.lognormal(0, 0.5, shape)),
    "contaminated": (0.07, lambda rng, shape: rng.normal(0, np.where(rng.random(shape) < 0.05, 3, 1))),
    "Poisson(2)": (0.07, lambda rng, shape: rng.poisson(2, shape)),
    "AR(1), φ = 0.3": (0.07, filtered([0.3])),
    "AR(1), φ = 0.6": (0.07, filtered([0.6])),
    "AR(1), φ = 0.8": (0.1, filtered([0.8])),
    "AR(1), φ = 0.6, t3 shocks": (0.1, filtered([0.6], df=3)),
    "AR(2), 0.5 and 0.3": (0.1, filtered([0.5, 0.3])),
    "AR(2), 0.3 and 0.3": (0.1, filtered([0.3, 0.3])),
    "lognormal, shape 1": (0.1, lambda rng, shape: rng.lognormal(0, 1, shape)),
    "Poisson(0.2)": (0.1, lambda rng, shape: rng.poisson(0.2, shape)),
    "noise that triples halfway": (
        0.1,
        lambda rng, shape: rng.normal(0, 1 + 2 * (np.arange(shape[1]) > shape[1] / 2), shape),
    ),
    "a season of 12 points": (
        0.1,
        lambda rng, shape: rng.normal(2 * np.sin(np.arange(shape[1]) * np.pi / 6), 1, shape),
    ),
    "each value held 3 times": (0.1, held(3)),
    "each value held 7 times": (0.1, held(7)),
    "AR(1), φ = 0.6, 30% missing": (
        0.1,
        lambda rng, shape: np.where(rng.random(shape) < 0.3, np.nan, filtered([0.6])(rng, shape)),
    ),
    "Cauchy": (None, filtered(df=1)),
    "AR(2), 1.2 and −0.5": (None, filtered([1.2, -0.5])),
    "MA(1), 0.8": (None, filtered(ma=[0.8])),
    "ARMA(1, 1), 0.8 and −0.5": (None, filtered([0.8], [-0.5])),
    "AR(1), φ = 0.9": (None, filtered([0.9])),
    "a random walk": (None, filtered([1.0])),
}
