import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import jaxcp

rng = np.random.default_rng(0)
x = np.repeat(rng.normal(0, 4, 10), 20) + rng.normal(size=200)  # a change every 20 points


def model():
    hazard = numpyro.sample("hazard", dist.Beta(1, 10))
    kappa0 = numpyro.sample("kappa0", dist.LogNormal(-1, 2))
    # The evidence has every segmentation summed out, so NUTS sees a smooth density.
    numpyro.factor("x", jaxcp.bocd(x, hazard=hazard, kappa0=kappa0).log_evidence)


mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=300, progress_bar=False)
mcmc.run(jax.random.key(0))
hazard = mcmc.get_samples()["hazard"]
print(f"hazard: {hazard.mean():.3f} ± {hazard.std():.3f}")
assert 0.025 < hazard.mean() < 0.08
