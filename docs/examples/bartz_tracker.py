import jax
import numpy as np
from bartz import mcmcstep

import jaxcp

rng = np.random.default_rng(0)
x = rng.integers(0, 100, (3, 300), dtype=np.uint8)  # predictors, already binned
y = (x[0] > 50) + x[1] / 100 + 0.3 * rng.normal(size=300)

sampler = mcmcstep.init(
    X=x,
    y=y.astype("float32"),
    offset=1.0,
    max_split=np.full(3, 99, np.uint8),
    num_trees=20,
    p_nonterminal=mcmcstep.make_p_nonterminal(6),
    leaf_prior_cov_inv=mcmcstep.Wishart(nu=None, rate=None, value=40.0),
    error_cov_inv=mcmcstep.Wishart(nu=3.0, rate=0.3, value=10.0),
    num_chains=2,
)
tracker = jaxcp.topology.tracker(burnin_iters=100)


def step(carry, key):
    sampler, tracked = carry
    sampler = mcmcstep.step(key, sampler)
    tracked, _ = tracker.step_bartz(tracked, sampler.forest)
    return (sampler, tracked), sampler.forest.grow_acc_count


start = sampler, tracker.init(sampler.forest.var_tree, sampler.forest.split_tree)
(sampler, tracked), grown = jax.lax.scan(step, start, jax.random.split(jax.random.key(0), 400))

report = jaxcp.topology_report(tracked)
print(report)
assert report.metrics["topology.grow_accepted_count"] == grown[100:].sum()  # bartz's own count
