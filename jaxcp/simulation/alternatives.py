"""The changes that `compare` puts into null series, and how it scores what was found of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcp.base import checks, tables
from jaxcp.base.pytrees import Pytree
from jaxcp.metrics import of_masks
from jaxcp.signals import Signal
from jaxcp.simulation.judges import Call, Finding

Alternative = Callable[..., tuple[Array, Array]] | Signal  # the function is of (y) or (key, y)


class Step(NamedTuple):
    """One change of level, which lasts to the end."""

    shift: float
    onset: int
    tolerance: int

    def scores(self, found: Finding) -> dict[str, Array]:
        if found.is_change is None:
            return {"power": found.fires & self._is_near(found.location) & (found.location >= 0)}
        return {"power": (found.is_change & self._is_near(jnp.arange(found.is_change.shape[-1]))).any(-1)}

    def _is_near(self, time: Array) -> Array:
        return abs(time - self.onset) <= self.tolerance


def scores_on_mask(n: Array | int, tolerance: int, true: Array, found: Finding) -> dict[str, Array]:
    """At each threshold. `power` is the share of the true changes that are matched, and NaN if there are none."""
    time = jnp.arange(len(true))
    is_first, is_inside = time == 0, (time > 0) & (time < n)
    true = true & is_inside

    def of_one(is_change: Array) -> dict[str, Array]:
        is_change = is_change & is_inside
        # As in `f1_score`, index 0 is a change of both, which matches itself.
        num_matched = of_masks.num_matched(true | is_first, is_change | is_first, tolerance).astype(float)
        return {
            "power": (num_matched - 1) / true.sum(),
            "f1": 2 * num_matched / (true.sum() + is_change.sum() + 2),
            "covering": of_masks.covering(true[None], is_change, n),
        }

    if found.is_change is None:
        return jax.vmap(of_one)(found.fires[:, None] & (time == found.location))
    return jax.vmap(of_one)(found.is_change)


class Alteration(Pytree):
    """An alternative as a function from a key and a padded null series to the same, changed, and its mask."""

    name: str
    call: Call
    n: int

    @classmethod
    def of(cls, name: str, alternative: Alternative, n: int) -> "Alteration":
        is_signal = isinstance(alternative, Signal)
        return cls(name, Call.of(jax.tree_util.Partial(_added, alternative) if is_signal else alternative), n)  # type: ignore[arg-type]

    def __call__(self, key: Array, padded: Array) -> tuple[Array, Array]:
        null, name = padded[..., : self.n], f"alternatives[{self.name!r}]"
        result = self.call(key, null)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ValueError(f"{name} must return a pair: the changed series, and the mask of its changes")
        series, is_change = map(jnp.asarray, result)
        if series.shape != null.shape:
            raise ValueError(f"{name} must keep the series' shape, {null.shape}; got {series.shape}")
        if is_change.dtype != bool or is_change.shape not in (null.shape, (self.n,)):
            raise ValueError(
                f"{name} must return a boolean mask of {self.n} points, got {is_change.dtype}{list(is_change.shape)}"
            )
        is_change = jnp.pad(is_change.reshape(-1, self.n).any(0), (0, padded.shape[-1] - self.n))
        return padded.at[..., : self.n].set(series.astype(padded.dtype)), is_change


def _added(signal: Signal, null: Array) -> tuple[Array, Array]:
    """In the units of the null, and from its level, so that its threshold holds."""
    return null + (signal.mean - signal.mean[0]) / signal.sd, signal.is_change


class Case(NamedTuple):
    """One alternative of a comparison, and the columns that name it."""

    labels: tables.Row
    change: float | Alternative | None

    def suits(self, n: int) -> bool:
        return not isinstance(self.change, Signal) or len(self.change.mean) == n


def cases_of(
    shift: float | Sequence[float] | None, alternatives: Mapping[str, Alternative] | None, lengths: list[int]
) -> list[Case]:
    """Check `compare`'s arguments. A lone shift, or None, has no labels."""
    shifts = [] if shift is None else _checked_shifts(shift)
    if alternatives is None:
        if np.asarray(shift).ndim == 0:
            return [Case({}, shifts[0] if shifts else None)]
        return [Case({"shift": size}, size) for size in shifts]

    if not isinstance(alternatives, Mapping) or not alternatives:
        raise ValueError(
            "alternatives must be a dict from names to functions or signals, with at least one entry"
        )
    cases = [Case({"alternative": "shift", "shift": size}, size) for size in shifts]
    for name, alternative in alternatives.items():
        _check_alternative(f"alternatives[{name!r}]", alternative, lengths)
        cases.append(Case({"alternative": name} | ({"shift": None} if shifts else {}), alternative))
    for n in lengths:
        if not any(case.suits(n) for case in cases):
            raise ValueError(f"lengths must each be that of a signal in alternatives, got {n}")
    return cases


def _checked_shifts(shift: object) -> list[float]:
    sizes = np.asarray(checks.as_numbers(shift, "shift"), float)
    if sizes.ndim > 1 or not sizes.size:
        raise ValueError(f"shift must be a number or a list of at least one, got shape {sizes.shape}")
    checks.FINITE.check(shift=sizes)
    return sizes.ravel().tolist()


def _check_alternative(name: str, alternative: Alternative, lengths: list[int]) -> None:
    if not isinstance(alternative, Signal):
        checks.check_callable("(y) or (key, y), or a signal", **{name: alternative})
        if getattr(alternative, "__module__", None) == Signal.__module__:
            raise ValueError(
                f"{name} must be a signal, such as signals.teeth(); got the function that makes one"
            )
    elif np.ndim(alternative.mean) != 1 or len(alternative.mean) not in lengths:
        raise ValueError(
            f"{name} must be one signal of a length in lengths, got shape {np.shape(alternative.mean)}"
        )
    else:
        checks.POSITIVE.check_scalar(**{f"{name}.sd": alternative.sd})
