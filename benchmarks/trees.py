"""The hash, the metrics and the tracker beside their baselines."""

import jax
import jax.numpy as jnp
import numpy as np
from bartz import mcmcstep

import jaxcp
from benchmarks.timing import Row, timed


@jax.jit
def polynomial_hash(var_tree, split_tree):
    words = jnp.where(split_tree != 0, var_tree.astype("uint32") * 256 + split_tree, 0)
    powers = (
        np.cumprod(np.full(words.shape[-1], base, np.uint32), dtype=np.uint32)
        for base in (2654435761, 2246822519)
    )
    return tuple((words * power).sum(-1, dtype="uint32") for power in powers)


def hashing(dtype):
    rng = np.random.default_rng(0)
    pool = rng.integers(0, 200, (2, 50_000, 32)) * (rng.random((2, 50_000, 32)) < 0.3)
    trees = jax.device_put(tuple(pool[:, rng.integers(0, 50_000, 10**6)].astype(dtype)))
    ours, theirs = timed(lambda: jaxcp.topology_hash_lanes(*trees)), timed(lambda: polynomial_hash(*trees))
    assert len({len(np.unique(jaxcp.combine_lanes(*t.result))) for t in (ours, theirs)}) == 1
    return Row(
        f"`topology_hash_lanes`, heaps of 32, {dtype}",
        "a polynomial hash",
        ours,
        theirs,
        10**6,
        "tree",
    )


def numpy_metrics(history):
    metrics = {}
    for prefix, trees in (("", np.s_[:]), ("mu.", np.s_[:200]), ("tau.", np.s_[200:])):
        hashes, moves, accepted, nodes = (a[..., trees] for a in list(vars(history).values())[:4])
        changes = (hashes[:, 1:] != hashes[:, :-1]).sum(1)
        found = {
            "n_distinct_per_chain_tree_median": np.median(
                [len(np.unique(t)) for chain in hashes for t in chain.T]
            ),
            "transition_rate_mean": changes.mean() / (hashes.shape[1] - 1),
            "mean_run_length": np.mean(hashes.shape[1] / (changes + 1)),
            "internal_node_count_mean": nodes.mean(),
        }
        for code, kind in enumerate(("grow", "prune")):
            proposed, taken = np.count_nonzero(moves == code), np.count_nonzero((moves == code) & accepted)
            found |= {
                f"{kind}_proposal_count": proposed,
                f"{kind}_accepted_count": taken,
                f"{kind}_accept_rate": taken / proposed,
            }
        metrics |= {f"topology.{prefix}{name}": value for name, value in found.items()}
    return metrics


def metrics():
    rng, shape = np.random.default_rng(0), (4, 2000, 250)
    accepted = rng.random(shape) < 0.2
    hashes = rng.integers(0, 2**64, 2000, np.uint64)[
        np.cumsum(accepted * rng.integers(-3, 4, shape), 1) % 2000
    ]
    history = jaxcp.TopologyHistory(
        hashes, rng.integers(0, 2, shape, np.uint8), accepted, rng.integers(0, 6, shape, np.int32), 0, 200
    )
    ours = timed(lambda: jaxcp.compute_topology_metrics(history))
    theirs = timed(lambda: numpy_metrics(history))
    np.testing.assert_allclose([ours.result[name] for name in theirs.result], list(theirs.result.values()))
    return Row("`compute_topology_metrics`, 4 × 2,000 × 250", "NumPy", ours, theirs, 1, "call")


def tracking():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 256, (10, 10_000), dtype=np.uint8)
    sampler = mcmcstep.init(
        X=x,
        y=(np.sin(x[0] / 40) + rng.normal(size=10_000)).astype("float32"),
        offset=0.0,
        max_split=np.full(10, 255, np.uint8),
        num_trees=200,
        p_nonterminal=mcmcstep.make_p_nonterminal(6),
        leaf_prior_cov_inv=mcmcstep.Wishart(nu=None, rate=None, value=200.0),
        error_cov_inv=mcmcstep.Wishart(nu=3.0, rate=3.0, value=1.0),
    )
    tracker, keys = jaxcp.topology.tracker(), jax.random.split(jax.random.key(0), 50)

    def sample(state, key):
        state = mcmcstep.step(key, state)
        forest = state.forest
        return state, (forest.var_tree, forest.split_tree, forest.to_prune)

    def track(state, trees):
        forest = type("Forest", (), dict(zip(("var_tree", "split_tree", "to_prune"), trees)))
        return tracker.step_bartz(state, forest)[0], None

    # Timed apart on the same trees, since a difference of two whole runs would drown in their noise.
    run_sampler, run_tracker = (
        jax.jit(lambda *args, step=step: jax.lax.scan(step, *args)) for step in (sample, track)
    )
    start = tracker.init(sampler.forest.var_tree, sampler.forest.split_tree)
    theirs = timed(lambda: run_sampler(sampler, keys))
    ours = timed(lambda: run_tracker(start, theirs.result[1]))
    work = f"the tracker, 200 trees: adds {ours.seconds / theirs.seconds:.1%}"
    return Row(work, "a bartz step, 10,000 rows", ours, theirs, len(keys), "step")


def rows(options):
    yield hashing("uint8")
    yield hashing("uint16")
    yield metrics()
    yield tracking()
