"""The runs behind the checkpoints of version 1 in tests/stored, which release 0.1.0 wrote."""

from functools import partial

import jax
import jax.numpy as jnp

import jaxcp
from jaxcp import noise

KEY = jax.random.key(0)


def detection(key, cost, shift, scale=1.0):
    y = noise.gaussian()(key, (40,)) + scale * shift * (jnp.arange(40) >= 20)
    return {"detected": jaxcp.bic(y, cost=cost).detected}


def shifts(trial=detection, num_reps=20_000, **options):
    return jaxcp.sweep(KEY, trial, {"cost": ["mean"], "shift": [0.0, 1.0]}, num_reps=num_reps, **options)


def costs(**options):
    return jaxcp.sweep(KEY, detection, {"cost": ["mean", "linear"], "shift": [0.0]}, num_reps=2000, **options)


def heavy_tails(key, shape, df=3):
    return noise.student_t(df)(key, shape)


def comparison(second_noise=heavy_tails, mark=lambda detector: detector, **options):
    detectors = {"mean": jaxcp.bic, "linear": mark(partial(jaxcp.bic, cost="linear"))}
    noises = {"gaussian": noise.gaussian(), "heavy": second_noise}
    return jaxcp.compare(KEY, detectors, noises, [40], **{"num_reps": 1000, "num_nulls": 1000} | options)


RUNS = {
    "shifts": shifts,
    "costs": costs,
    "calibrated": comparison,
    "uncalibrated": partial(comparison, mark=jaxcp.uncalibrated),
}
