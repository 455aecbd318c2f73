"""The public scores. One series with known changes is scored on the host, and anything else on a device."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike

from jaxcp.backend.compiling import program
from jaxcp.backend.entry import entry_point
from jaxcp.backend.shapes import Work, in_rounded_shape
from jaxcp.base import checks
from jaxcp.base.types import Numbers
from jaxcp.metrics import of_lists, of_masks
from jaxcp.metrics.of_lists import Annotations, as_indices, by_annotator

Changes = Iterable[int] | Array
"""Indices, or a boolean mask `[..., n]`."""

Score = Array | float
"""One for each series."""

_STEPS_A_POINT = 10


@entry_point
def f1_score(true: Annotations | Array, found: Changes, *, margin: int = 5) -> Score:
    """The F1 score of van den Burg and Williams (2020): a found change within `margin` matches one true one.

    Index 0 counts as a change in both, so two empty sets score 1. `true` may be a list or dict of several
    annotators' changes: precision is then against their union, and recall is their mean. `margin` is static.
    """
    if isinstance(margin, jax.core.Tracer):
        raise ValueError("margin must be static, such as a Python integer; got a traced value")
    checks.NON_NEGATIVE.check_scalar(margin=margin)
    if _is_for_a_device(true, found):
        marked, guessed = _as_masks(true, found)
        return _scores(of_masks.f1_score, marked, guessed, margin=min(int(margin), guessed.shape[-1]))
    return _typed_for(found, of_lists.f1_score(by_annotator(true), as_indices(found, "found"), margin))


@entry_point
def covering(true: Annotations | Array, found: Changes, n: ArrayLike | None = None) -> Score:
    """How well the found segments cover the true ones, from 0 to 1; the mean, for several annotators.

    It is the covering of Arbeláez and others (2011), as van den Burg and Williams (2020) apply it to changes.
    A series with no change is one segment, so two empty sets score 1.

    `n` is the length of the series, which only lists need. For a padded batch, give each series' own.
    """
    n = _length_of(true, found) if n is None else n
    if n is None:
        raise ValueError("n, the length of the series, must be given unless true or found is a mask")
    if _is_for_a_device(true, found) or isinstance(n, jax.core.Tracer):
        marked, guessed = _as_masks(true, found)
        longest = guessed.shape[-1]
        checks.COUNT.check(n=n)
        checks.Rule(f"at most the masks' length, {longest}", lambda size: size <= longest).check(n=n)
        checks.check_per_series(np.broadcast_shapes(marked.shape[:-2], guessed.shape[:-1]), n=n)
        return _scores(of_masks.covering, marked, guessed, checks.as_numbers(n, "n").astype("int32"))
    checks.check_static_count(n=n)
    return _typed_for(found, of_lists.covering(by_annotator(true), as_indices(found, "found"), int(n)))  # type: ignore[arg-type]


@entry_point
def hausdorff(true: Changes, found: Changes) -> Score:
    """The largest distance from a change in either set to the other set: 0 if both are empty, inf if one is."""
    if _is_for_a_device(true, found):
        return _scores(
            of_masks.hausdorff, *_as_masks(true if _is_mask(true) else as_indices(true, "true"), found)
        )
    return _typed_for(found, of_lists.hausdorff(as_indices(true, "true"), as_indices(found, "found")))


def detection_delay(true: Iterable[int], alarms: Iterable[int]) -> list[float]:
    """For each true change, the points until the first alarm at or after it; inf if the next change comes first."""
    return of_lists.detection_delay(as_indices(true, "true"), as_indices(alarms, "alarms"))


def _is_mask(changes: object) -> bool:
    return isinstance(changes, Array | np.ndarray) and changes.dtype == bool and changes.ndim > 0


def _is_for_a_device(true: object, found: object) -> bool:
    for name, changes in (("true", true), ("found", found)):
        if isinstance(changes, jax.core.Tracer) and not _is_mask(changes):
            raise ValueError(f"{name} must be a boolean mask [..., n] when it is traced, got {changes.aval}")
    _length_of(true, found)
    masks = filter(_is_mask, (true, found))
    return any(isinstance(mask, jax.core.Tracer) or np.ndim(mask) > 1 for mask in masks)  # type: ignore[arg-type]


def _length_of(true: Any, found: Any) -> int | None:
    """That of the masks, if there are any."""
    lengths = [np.shape(changes)[-1] for changes in (true, found) if _is_mask(changes)]
    if len(set(lengths)) > 1:
        raise ValueError(f"true and found must be masks of one length, got {lengths[0]} and {lengths[1]}")
    return lengths[0] if lengths else None


def _typed_for(found: object, score: float) -> float:
    """A mask's score has a `shape`, as a batch's has. It is a Python float too."""
    return np.float64(score) if _is_mask(found) else score


def _as_masks(true: Any, found: Any) -> tuple[Numbers, Numbers]:
    """As `[..., annotators, n]` and `[..., n]`."""
    n = _length_of(true, found)
    if not n:
        raise ValueError("true or found must be a mask of at least one point")

    def mask_of(indices: list[int], name: str) -> np.ndarray:
        if indices and indices[-1] >= n:
            raise ValueError(f"{name} must lie within the mask's {n} points, got a change at {indices[-1]}")
        return np.isin(np.arange(n), indices)

    if _is_mask(true):
        marked = (true if isinstance(true, jax.core.Tracer) else np.asarray(true))[..., None, :]
    else:
        marked = np.stack([mask_of(changes, "true") for changes in by_annotator(true)])
    guessed = found if _is_mask(found) else mask_of(as_indices(found, "found"), "found")
    try:
        np.broadcast_shapes(marked.shape[:-2], guessed.shape[:-1])
    except ValueError:
        raise ValueError(
            f"true and found must have batches that broadcast, got {marked.shape[:-2]} and {guessed.shape[:-1]}"
        ) from None
    return marked, guessed


def _scores(
    score: Callable[..., Array], true: Numbers, found: Numbers, *sizes: Numbers, **static: int
) -> Array:
    def of_batch(masks: tuple[Array, Array], *sizes: Array) -> Array:
        return _of_batch(masks[1], masks[0], sizes, score=score, static=tuple(static.items()))

    work = Work((score, true.shape[-2]), lambda n: _STEPS_A_POINT)
    found = jax.device_put(found) if isinstance(found, np.ndarray) else found
    shared_batch = found.shape[:-1] if true.ndim == 2 else None
    return in_rounded_shape(work, of_batch, (found, true), shared_batch, *sizes)


@partial(program, static=("score", "static"))
def _of_batch(
    true: Array,
    found: Array,
    sizes: tuple[Array, ...],
    score: Callable[..., Array],
    static: tuple[tuple[str, int], ...],
) -> Array:
    signature = ",".join(["(a,n)", "(n)", *["()"] * len(sizes)]) + "->()"
    return jnp.vectorize(partial(score, **dict(static)), signature=signature)(true, found, *sizes)
