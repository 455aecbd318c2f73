"""R-hat and the effective size of MCMC draws, as in Gelman and others, Bayesian Data Analysis, 11.4 and 11.5.

Draws are `[chains, iterations, quantities]`. A quantity that never moves has an infinite R-hat, and each
chain counts as about half a draw of it.
"""

import numpy as np
from jaxtyping import Float

Draws = Float[np.ndarray, "chains iterations quantities"]
PerQuantity = Float[np.ndarray, "quantities"]


def split_r_hat(draws: Draws) -> PerQuantity:
    """By what factor the spread of all the draws exceeds that within half a chain. It is 1 once they mix."""
    half = draws.shape[1] // 2
    within, pooled = _variances(np.concatenate([draws[:, :half], draws[:, -half:]]))
    return np.sqrt(np.divide(pooled, within, out=np.full_like(pooled, np.inf), where=within > 0))


def effective_size(draws: Draws) -> PerQuantity:
    """How many independent draws would give the mean as precisely."""
    chains, iterations, _ = draws.shape
    within, pooled = _variances(draws)
    variogram = within - _autocovariance(draws).mean(0)
    correlation = 1 - np.divide(variogram, pooled, out=np.zeros_like(variogram), where=pooled > 0)
    correlation[0] = 1

    # Geyer's (1992) rule: sums of neighbouring lags are positive and falling, until noise takes over.
    pairs = correlation[: iterations - 1 : 2] + correlation[1::2]
    trusted = np.minimum.accumulate(np.maximum(pairs, 0))
    iterations_per_draw = np.maximum(2 * trusted.sum(0) - 1, 1)
    return chains * iterations / iterations_per_draw


def _variances(draws: Draws) -> tuple[PerQuantity, PerQuantity]:
    """The variance within a chain, and the estimate of the posterior's that adds the variance between them."""
    chains, iterations, _ = draws.shape
    within = draws.var(1, ddof=1).mean(0)
    between = draws.mean(1).var(0, ddof=1) if chains > 1 else 0
    return within, (iterations - 1) / iterations * within + between


def _autocovariance(draws: Draws) -> Draws:
    """Each chain's, at every lag."""
    iterations = draws.shape[1]
    padded = 2 * iterations  # so that no lag wraps around
    spectrum = np.fft.rfft(draws - draws.mean(1, keepdims=True), padded, axis=1)
    return np.fft.irfft(np.abs(spectrum) ** 2, padded, axis=1)[:, :iterations] / iterations
