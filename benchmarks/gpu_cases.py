"""A call of each array function, large enough to fill a GPU: its name, the function and its inputs' types."""

import sys
from functools import partial

import jax
import numpy as np

import jaxcp
from jaxcp import metrics, noise, online, signals

KEY = jax.random.key(0)


def floats(*shape):
    return [(shape, "float32")]


def trials(count, n, test):
    """What a sweep runs: one key a replication."""

    def trial(seed):
        draw, resample = jax.random.split(jax.random.key(seed))
        return test(resample, noise.student_t(3)(draw, (n,))).detected

    return jax.vmap(trial), [((count,), "uint32")]


def scored(metric):
    return lambda y: metric(y > 2.5, y < -2.5), floats(2**16, 1000)


CASES = {
    "copy": (lambda y: y + 1, floats(2**20, 1000)),
    "hash": (jaxcp.topology_hash_lanes, [((2**25, 32), "uint16")] * 2),
    "best_split": (jaxcp.best_split, floats(2**20, 1000)),
    "best_split-short": (jaxcp.best_split, floats(2**24, 50)),
    "robin": (jaxcp.robin, floats(2**20, 1000)),
    "trials-bic": trials(2**20, 200, lambda _, y: jaxcp.bic(y)),
    "trials-permutation": trials(4096, 100, lambda k, y: jaxcp.permutation_test(k, y, num_permutations=999)),
    "trials-bootstrap": trials(4096, 100, jaxcp.bootstrap_test),
    "permutation": (lambda y: jaxcp.permutation_test(KEY, y), floats(4096, 100)),
    "permutation-linear": (lambda y: jaxcp.permutation_test(KEY, y, cost="linear"), floats(4096, 100)),
    "change_test": (lambda y: jaxcp.change_test(KEY, y), floats(4096, 200)),
    "bocd": (jaxcp.bocd, floats(4096, 1000)),
    "bocd-one": (jaxcp.bocd, floats(1000)),
    "bocd-grad": (jax.grad(lambda y: jaxcp.bocd(y).log_evidence.sum()), floats(64, 1000)),
    "posterior": (lambda y: jaxcp.changepoint_posterior(y)._replace(mean=None, sd=None), floats(4096, 1000)),
    "posterior-levels": (jaxcp.changepoint_posterior, floats(4096, 1000)),
    "segment": (lambda y: jaxcp.segment(y, penalty=14.0), floats(4096, 1000)),
    "segment-meanvar": (lambda y: jaxcp.segment(y, cost="meanvar", penalty=28.0), floats(4096, 1000)),
    "segment-long": (lambda y: jaxcp.segment(y, penalty=28.0), floats(10**6)),
    "seeded_segment": (lambda y: jaxcp.seeded_segment(y, penalty=14.0), floats(4096, 1000)),
    "cusum": (lambda y: online.run(online.cusum(), y)[1].alarm, floats(4096, 10_000)),
    "wave_test": (lambda y: jaxcp.wave_test(KEY, y, np.arange(70) % 14), floats(4096, 70, 10)),
    "find_changes": (lambda y: jaxcp.find_changes(KEY, y), floats(4096, 200)),
    "recent_change": (jaxcp.recent_change, floats(4096, 200)),
    "adjust_p_values": (jaxcp.adjust_p_values, floats(4096, 1000)),
    "sd": (jaxcp.sd, floats(2**20, 1000)),
    "mad": (jaxcp.mad, floats(2**20, 1000)),
    "noise_sd": (jaxcp.noise_sd, floats(2**16, 1000)),
    "split_gains": (jaxcp.split_gains, floats(2**16, 1000)),
    "segment_path": (jaxcp.segment_path, floats(4096, 1000)),
    "segment_means": (lambda y: jaxcp.segment_means(y, y > 2), floats(4096, 1000)),
    "covering": scored(metrics.covering),
    "f1_score": scored(metrics.f1_score),
    "hausdorff": scored(metrics.hausdorff),
    "anomalies": (jaxcp.anomalies, floats(4096, 1000)),
    "sample_segmentation": (partial(jaxcp.sample_segmentation, KEY), floats(4096, 1000)),
    "num_changes_posterior": (jaxcp.num_changes_posterior, floats(4096, 1000)),
    "location_intervals": (jaxcp.location_intervals, floats(4096, 1000)),
    "forecast": (jaxcp.forecast, floats(4096, 1000)),
    "bocd-lag": (partial(jaxcp.bocd, lag=50), floats(4096, 1000)),
    "fit_bocd": (jaxcp.fit_bocd, floats(64, 200)),
    "focus": (lambda y: online.run(online.focus(), y)[1].alarm, floats(4096, 10_000)),
    "signals.steps": (
        jax.vmap(lambda seed: signals.steps(jax.random.key(seed), 1000, 5).mean),
        [((2**16,), "uint32")],
    ),
    "online.delay": (
        lambda shift: online.delay(KEY, online.cusum(), shift=shift, num_streams=2**16),
        floats(1),
    ),
    "online.bocd": (lambda y: online.run(online.bocd(mu0=0, beta0=3), y)[1].alarm, floats(4096, 10_000)),
}


def noisy_steps(shape, mean_length):
    """Unit noise about levels of sd 2, which change at random times."""
    rng = np.random.default_rng(0)
    segment = np.cumsum(rng.random(shape) < 1 / mean_length, -1)
    levels = np.take_along_axis(rng.normal(0, 2, shape), segment, -1)
    return (levels + rng.standard_normal(shape)).astype("float32")


def some_shocked_waves(shape):
    """A tenth of the waves have a cell that steps by 5 sd, and a hundredth a second one."""
    waves = np.random.default_rng(0).normal(50, 1, shape)
    waves[::10, 0::14, 5:] += 5
    waves[::100, 1::14, 3:] -= 5
    return waves.astype("float32")


EXAMPLES = {  # for the cases whose work depends on the data
    "segment-long": partial(noisy_steps, mean_length=1000),
    "seeded_segment": partial(noisy_steps, mean_length=200),
    "wave_test": some_shocked_waves,
}


def chosen(names):
    """The cases with these names, or all of them."""
    if unknown := set(names) - set(CASES):
        sys.exit(f"no such case: {', '.join(unknown)}; choose from {', '.join(CASES)}")
    return {name: CASES[name] for name in names or CASES}


def described(inputs):
    return " × ".join(f"{size:,}" for size in inputs[0][0])
