import blackjax
import jax
import jax.numpy as jnp
import numpy as np

import jaxcp

rng = np.random.default_rng(0)
x = np.repeat(rng.normal(0, 4, 10), 20) + rng.normal(size=200)  # a change every 20 points


def priors(position):
    return {"hazard": jax.nn.sigmoid(position[0]), "kappa0": jnp.exp(position[1])}


def log_density(position):
    return jaxcp.bocd(x, **priors(position)).log_evidence - jnp.sum((position + 2) ** 2) / 8


nuts = blackjax.nuts(log_density, step_size=0.3, inverse_mass_matrix=jnp.ones(2))


def step(state, key):
    nuts_key, draw_key = jax.random.split(key)
    state, _ = nuts.step(nuts_key, state)
    # Given the hyperparameters, the segmentation has an exact draw.
    draw = jaxcp.sample_segmentation(draw_key, x, **priors(state.position))
    return state, (priors(state.position)["hazard"], draw.is_change)


keys = jax.random.split(jax.random.key(0), 300)
_, (hazard, is_change) = jax.lax.scan(step, jax.jit(nuts.init)(jnp.array([-3.0, -1.0])), keys)
print(f"hazard: {hazard[50:].mean():.3f}; likely changes: {jaxcp.locations(is_change[50:].mean(0) > 0.5)}")
assert 0.025 < hazard[50:].mean() < 0.08
