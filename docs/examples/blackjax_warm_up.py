import blackjax
import jax
import jax.numpy as jnp

import jaxcp

NUM_CHAINS, NUM_STEPS, THINNING = 64, 2000, 20
sampler = blackjax.mala(lambda x: -jnp.sum(x**2) / 2, step_size=0.05)


def chain(key):
    def step(state, key):
        state, _ = sampler.step(key, state)
        return state, (state.position, state.logdensity)

    start_key, key = jax.random.split(key)
    far_away = 30 * jax.random.normal(start_key, (10,))
    return jax.lax.scan(step, sampler.init(far_away), jax.random.split(key, NUM_STEPS))[1]


draws, log_density = jax.vmap(chain)(jax.random.split(jax.random.key(0), NUM_CHAINS))

# The mean over chains is about Gaussian, and thinning makes its points about independent.
trace = log_density.mean(0)[::THINNING]
changes = jaxcp.locations(jaxcp.changepoint_posterior(trace, hazard=0.01).is_change)
end = THINNING * max(changes, default=0)

print(
    f"warm-up ends at step {end}; the sd is {draws[:, end:].std():.2f} after it, and {draws.std():.2f} with it"
)
assert end < NUM_STEPS / 4 and abs(draws[:, end:].std() - 1) < 0.02
