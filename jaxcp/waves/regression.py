"""Least squares for a step in each window, under AR(1) noise with gaps.

Prais and Winsten's transformation whitens the noise, and starts afresh after each gap. The regressors that
every fit shares are projected out first, which leaves one regressor for each window (Frisch and Waugh).
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

Series = Float[Array, "*series periods"]

TINY = 1e-20  # keeps an empty sum from dividing by zero
_COLLINEAR = 1e-3  # a regressor with less than this share of its squares left adds only rounding


def product(a: Array, b: Array | np.ndarray) -> Array:
    """A matrix product at full precision."""
    return jnp.matmul(a, jnp.asarray(b, a.dtype), precision="highest")


def lagged(values: Array, lag: int = 1) -> Array:
    """Each period's value `lag` periods earlier, or later if that is negative; zero beyond the ends."""
    padding = [(0, 0)] * (values.ndim - 1) + [(max(lag, 0), max(-lag, 0))]
    padded = jnp.pad(values, padding)
    return padded[..., :-lag] if lag > 0 else padded[..., -lag:]


class Regression(NamedTuple):
    """The whitening filter `present * x[t] - past * x[t - 1]`, and the shared regressors after it."""

    present: Series
    past: Series
    basis: tuple[Series, ...]  # orthonormal

    def whiten(self, series: Series) -> Series:
        """Independent noise from AR(1) noise."""
        return self.present * series - self.past * lagged(series)

    def project_out(self, whitened: Series) -> Series:
        """What the shared regressors leave."""
        for direction in self.basis:
            whitened = whitened - direction * (direction * whitened).sum(-1, keepdims=True)
        return whitened

    def residuals(self, series: Series) -> Series:
        """The whitened residuals of the fit without a step."""
        return self.project_out(self.whiten(series))

    def scores(self, whitened: Series, inside: np.ndarray) -> Float[Array, "*series windows"]:
        """The inner product with each whitened window."""
        return product(self.present * whitened - lagged(self.past * whitened, -1), inside)

    def precision(self, inside: np.ndarray) -> Float[Array, "*series windows"]:
        """Of each window's step, for noise of unit variance. Infinite if there is none to fit, so `z` is 0."""
        inside_twice = inside & np.roll(inside, 1, axis=0)
        squares = product(self.present**2 + lagged(self.past, -1) ** 2, inside)
        squares -= 2 * product(self.present * self.past, inside_twice)
        left = squares - sum(self.scores(direction, inside) ** 2 for direction in self.basis)
        return jnp.where(left > _COLLINEAR * jnp.sqrt(squares + _COLLINEAR), left, jnp.inf)


def regression(
    seen: Bool[Array, "*series periods"], phi: Array | float = 0.0, covariates: Sequence[Array] = ()
) -> Regression:
    """Prepare to fit a level and `covariates` to each series. `phi` broadcasts against `seen`."""
    phi = jnp.asarray(phi, jnp.result_type(phi, *covariates))
    follows = seen & lagged(seen)
    present = jnp.where(follows, 1, jnp.where(seen, jnp.sqrt(1 - phi**2), 0))
    fit = Regression(present, jnp.where(follows, phi, 0), ())
    for covariate in (jnp.ones_like(present), *covariates):
        whitened = fit.whiten(jnp.broadcast_to(covariate, present.shape))
        left = fit.project_out(whitened)
        squares = (left**2).sum(-1, keepdims=True)
        is_new = squares > _COLLINEAR**2 * (whitened**2).sum(-1, keepdims=True) + TINY
        fit = fit._replace(basis=(*fit.basis, jnp.where(is_new, left / jnp.sqrt(squares + TINY), 0)))
    return fit
