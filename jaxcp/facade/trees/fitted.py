"""Read a fitted bartz model. Its interfaces offer no public way to the saved trees, so this uses private ones."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcp.backend.devices import device_for
from jaxcp.backend.entry import standard_promotion
from jaxcp.topology.convergence import Draws
from jaxcp.topology.hashing import combine_lanes, topology_hash_lanes
from jaxcp.topology.history import TopologyHistory

_BartzModel = Any
"""Only its private attributes are read, and bartz is optional, so it has no type to check against."""

NUM_POINTS = 64
"""At how many points the predictions are checked."""


class BartzFit:
    """A `Bart` or a `bcf`. The `gbart` and `stochtree` interfaces each wrap a `Bart`."""

    def __init__(self, model: _BartzModel) -> None:
        self._model = model
        self._is_bcf = isinstance(model._main_trace, dict)
        trace = model._main_trace
        self._forests = [trace["mu"], trace["tau"]] if self._is_bcf else [trace]
        # A single chain may have no axis of its own.
        leading_axes = self._forests[0].split_tree.shape[:-2]
        self._chains_and_samples = (1, *leading_axes)[-2:]
        self._num_nodes = sum(forest.split_tree.size for forest in self._forests)

    @classmethod
    def of(cls, source: object) -> "BartzFit | None":
        """None if `source` is not a fitted model."""
        model = getattr(source, "_bart", source)
        return None if getattr(model, "_main_trace", None) is None else cls(model)

    def history(self) -> TopologyHistory:
        """The saved samples, which follow the burn-in. Their moves are unknown."""
        with device_for(self._num_nodes):
            hashes = [combine_lanes(*topology_hash_lanes(f.var_tree, f.split_tree)) for f in self._forests]
        nodes = [np.count_nonzero(forest.split_tree, -1) for forest in self._forests]
        shape = (*self._chains_and_samples, sum(of_forest.shape[-1] for of_forest in hashes))
        return TopologyHistory(
            hashes=np.concatenate(hashes, -1).reshape(shape),
            move_type=None,
            accepted=None,
            internal_node_count=np.concatenate(nodes, -1).reshape(shape),
            burnin_iters=0,
            num_trees_mu=hashes[0].shape[-1],
        )

    def is_thinned(self) -> bool:
        """Whether the sampler took steps between the saved samples."""
        if self._is_bcf:  # which cannot thin
            return False
        _, num_samples = self._chains_and_samples
        num_burnt = self._model._burnin_trace.grow_prop_count.shape[-1]
        recorded = num_burnt + num_samples
        return int(self._model._mcmc_state.config.steps_done) > recorded

    def predictions(self) -> dict[str, list[Draws]]:
        """For each forest, the draws of what it predicts for each outcome, on the latent scale."""
        from bartz.mcmcloop import evaluate_trace

        # bartz is written for JAX's default rules.
        with device_for(self._num_nodes), standard_promotion():
            points = jnp.asarray(self._points())
            sums = [
                np.asarray(evaluate_trace(points, f, flatten_chains=True), np.float64) for f in self._forests
            ]
        by_forest = self._control_mean_and_effect(*sums) if self._is_bcf else {"mu": sums[0]}
        by_outcome = (*self._chains_and_samples, -1, NUM_POINTS)
        return {name: list(np.moveaxis(draws.reshape(by_outcome), 2, 0)) for name, draws in by_forest.items()}

    def _control_mean_and_effect(self, mu: np.ndarray, tau: np.ndarray) -> dict[str, np.ndarray]:
        """What `bcf.predict` gives. The forests' own sums trade off against the intercept and the coding."""
        tau = tau + np.asarray(self._model._tau_0_trace)[:, None]
        control_code, treated_code = np.asarray(self._model._b_trace).T[..., None]
        return {"mu": mu + control_code * tau, "tau": (treated_code - control_code) * tau}

    def _points(self) -> np.ndarray:
        """Binned predictors, `[predictors, points]`: half training rows, and half new ones, which mix slower."""
        rng = np.random.default_rng(0)
        if self._model._mcmc_state is None:  # a `bcf` loaded from a file keeps its bins, but not its rows
            last_bin = np.asarray(self._model._binner.max_split)[:, None]
            return rng.integers(0, last_bin, (len(last_bin), NUM_POINTS), last_bin.dtype, endpoint=True)
        rows = np.asarray(self._model._mcmc_state.X)
        num_rows, half = rows.shape[1], NUM_POINTS // 2
        seen = rows[:, rng.choice(num_rows, half, replace=num_rows < half)]
        recombined = rng.permuted(seen, axis=1)
        return np.concatenate([seen, recombined], 1)
