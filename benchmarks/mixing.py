"""How often the tree report's verdict agrees with the R-hat and effective size of bartz's predictions.

Run `python -m benchmarks.mixing`. The reference is NumPyro's diagnostics, on predictions at points that the
report does not see. Each fit is judged three ways: as a model, as a history, and through a tracker.
"""

import argparse
from typing import NamedTuple

import bartz
import jax
import numpy as np
from numpyro import diagnostics

import jaxcp
from jaxcp.base.tables import format_table

GOOD_R_HAT, GOOD_SIZE = 1.05, 100
FAILED_R_HAT, FAILED_SIZE = 1.2, 20
NUM_PREDICTORS, NUM_POINTS = 6, 100
SOURCES = "model", "history", "tracker"

FUNCTIONS = {
    "friedman": lambda x: 10 * np.sin(np.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4],
    "linear": lambda x: x[0] - x[1] + x[2] / 2 + x[3] / 4,
    "steps": lambda x: (x[0] > 0.3) + 2.0 * (x[1] > 0.5) * (x[2] > 0.5),
    "bump": lambda x: np.exp(-8 * ((x[0] - 0.5) ** 2 + (x[1] - 0.5) ** 2)),
    "wave": lambda x: np.sin(9 * x[0]) + x[1],
}


class Design(NamedTuple):
    """Fits of one design share a compiled sampler."""

    trees: int
    rows: int
    chains: int
    saved: int
    thinning: int = 1


DESIGNS = [
    Design(trees=10, rows=500, chains=4, saved=1000),
    Design(trees=8, rows=150, chains=2, saved=2000, thinning=4),
    Design(trees=25, rows=80, chains=4, saved=1500),
    Design(trees=25, rows=1500, chains=2, saved=800),
    Design(trees=40, rows=250, chains=1, saved=1500, thinning=2),
    Design(trees=50, rows=400, chains=4, saved=200),
    Design(trees=75, rows=300, chains=3, saved=1000, thinning=3),
    Design(trees=100, rows=2000, chains=2, saved=600),
    Design(trees=150, rows=120, chains=1, saved=800),
    Design(trees=200, rows=350, chains=4, saved=1000),
]


@jax.jit
def tracked(var_tree, split_tree):
    """The state that a tracker would reach on these `[chains, iterations, trees, nodes]`."""
    tracker = jaxcp.topology.tracker()
    start = tracker.init(var_tree[:, 0], split_tree[:, 0])
    steps = var_tree.swapaxes(0, 1), split_tree.swapaxes(0, 1)
    return jax.lax.scan(lambda state, trees: (tracker.step(state, *trees)[0], None), start, steps)[0]


def sources_of(model):
    """The three things that `topology_report` takes, for one fit."""
    var_tree, split_tree = model._main_trace.var_tree, model._main_trace.split_tree
    hashes = jaxcp.combine_lanes(*jaxcp.topology_hash_lanes(var_tree, split_tree))
    history = jaxcp.TopologyHistory(hashes, None, None, np.count_nonzero(split_tree, -1), 0, model.num_trees)
    return dict(zip(SOURCES, (model, history, tracked(var_tree, split_tree))))


def measure(design, rng):
    """Fit a random function under random noise, whose sd is from 0.03 to 3 times the function's."""
    function = str(rng.choice(list(FUNCTIONS)))
    noise = np.exp(rng.uniform(np.log(0.03), np.log(3)))
    x, new_x = (rng.random((NUM_PREDICTORS, n), "float32") for n in (design.rows, NUM_POINTS))
    signal = FUNCTIONS[function](x)
    y = signal + noise * signal.std() * rng.normal(size=design.rows)
    model = bartz.Bart(
        x,
        y.astype("float32"),
        num_trees=design.trees,
        num_chains=design.chains,
        n_save=design.saved,
        n_skip=design.thinning,
        printevery=None,
        num_chain_devices=None,
        seed=int(rng.integers(2**31)),
    )
    draws = np.asarray(model.predict(new_x, kind="latent_samples"), float)
    draws = draws.reshape(design.chains, design.saved, NUM_POINTS)
    r_hat = np.median(diagnostics.split_gelman_rubin(draws))
    size = np.median(diagnostics.effective_sample_size(draws))
    verdicts = {name: jaxcp.topology_report(source).verdict for name, source in sources_of(model).items()}
    figures = {
        "function": function,
        "noise": noise,
        "r_hat": r_hat,
        "size": size,
        "class": classify(r_hat, size),
    }
    return design._asdict() | figures | verdicts


def classify(r_hat, size):
    if r_hat <= GOOD_R_HAT and size >= GOOD_SIZE:
        return "good"
    return "failed" if r_hat >= FAILED_R_HAT or size < FAILED_SIZE else "marginal"


def score(fits, source):
    """A marginal fit should be called poor, as a failed one should. "Inconclusive" never agrees."""
    agreeing = [fit[source] == ("good" if fit["class"] == "good" else "poor") for fit in fits]
    row = {"source": source, "agrees": f"{sum(agreeing)} of {len(fits)} ({np.mean(agreeing):.0%})"}
    for kind in ("good", "marginal", "failed"):
        verdicts = [fit[source] for fit in fits if fit["class"] == kind]
        row[f"{kind}, called good"] = f"{verdicts.count('good')} of {len(verdicts)}"
    return row | {"inconclusive": sum(fit[source] == "inconclusive" for fit in fits)}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mixing", description=__doc__)
    parser.add_argument("--fits", type=int, default=8, help=f"for each of the {len(DESIGNS)} designs")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    fits = [measure(design, rng) for design in DESIGNS for _ in range(options.fits)]
    print(format_table(fits), format_table([score(fits, source) for source in SOURCES]), sep="\n\n")


if __name__ == "__main__":
    main()
