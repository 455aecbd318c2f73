import blackjax
import jax
import jax.numpy as jnp

from jaxcp import noise, online


def log_density(x):  # two modes; the chain leaves one for the other only rarely
    return jnp.logaddexp(-((x - 4) ** 2) / 2, -((x + 4) ** 2) / 2).sum()


sampler = blackjax.additive_step_random_walk.normal_random_walk(log_density, jnp.array([1.2]))

# Draws are autocorrelated, so calibrate on noise that is too.
detector = online.focus(sd=1.0)
found = online.calibrate(jax.random.key(0), detector, 2000, noise=noise.ar1(0.85), num_alarms=512)
detector = detector.with_threshold(found.threshold)


def step(carry, key):
    chain, watch = carry
    chain, _ = sampler.step(key, chain)
    watch, info = detector.step(watch, chain.position[0])
    return (chain, watch), (chain.position[0], info)


start = sampler.init(jnp.array([4.0])), detector.init()
_, (draws, info) = jax.lax.scan(step, start, jax.random.split(jax.random.key(1), 10_000))
onsets, switch = info.onset[info.alarm], jnp.argmax(draws < -2)
print(f"the chain first switched modes at {switch}; the level shifted at {onsets.tolist()}")
assert abs(onsets - switch).min() < 20
