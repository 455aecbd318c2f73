"""Save a stream's state, and resume from it."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcp.backend.entry import entry_point
from jaxcp.base import archive
from jaxcp.online.stream import Detector, State

# Arrays are stored under their paths in the state, so renaming a field of a state needs a migration here.
_FORMAT = archive.Format("jaxcp detector state", version=2)
_LEVELS = "mean", "mu0", "model.mu0"
_LEVEL_TOLERANCE = 1e-3  # in noise sds
_TOLERANCE = 1e-6
_ROUNDINGS_IN_A_SCALE = 8  # how far a scale from float32 data may be off, in spacings of those floats
_NEW_IN_VERSION_2 = "drift", "model"
_LAGS = "memory.runs.previous"  # the one part of a state that is in the data's own units

Settings = dict[str, list[float] | str]


def _named(tree: object) -> dict[str, jax.Array]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _origin(detector: Detector) -> np.ndarray:
    return np.asarray(0 if detector.origin is None else detector.origin, np.float64)


def _settings(detector: Detector) -> Settings:
    """What gives a state its meaning. The threshold and the hazard may change along a stream."""
    model = getattr(getattr(detector, "prior", None), "model", None)
    settings: Settings = {
        "kind": f"{type(detector).__name__} {getattr(detector, 'direction', type(model).__name__)}"
    }
    if model is not None:
        own = model.of_one_channel
        static = (
            field.name for field in dataclasses.fields(own) if field.repr and field.metadata.get("static")
        )
        settings["model"] = (
            f"{type(own).__name__}({', '.join(f'{name}={getattr(own, name)}' for name in static)})"
        )
    for path, leaf in _named(detector).items():
        if path in ("mean", "sd", "drift") or path.startswith("prior.model"):
            name = path.removeprefix("prior.model.")
            origin = _origin(detector) if name in _LEVELS else 0
            settings[name] = np.ravel(np.asarray(leaf, np.float64) + origin).tolist()
    return settings


def save(path: str | os.PathLike[str], detector: Detector, state: State) -> None:
    """Write a state to one `.npz` file with a format version. An interrupted save leaves the old file whole."""
    if not isinstance(detector, Detector) or not isinstance(state, State):
        raise ValueError("save takes a path, an online detector and its state, in that order")
    arrays = {name: np.asarray(leaf) for name, leaf in _named(state).items()}
    header = {"settings": _settings(detector), "origin": _origin(detector).tolist()}
    archive.write(Path(path), _FORMAT, header, arrays)


@entry_point
def load(path: str | os.PathLike[str], detector: Detector) -> State:
    """Read a state that `save` wrote. A damaged file, or one from a different detector, is refused."""
    header, arrays = archive.read(Path(path), _FORMAT)
    _check_settings(path, header, detector)
    template = detector.init(arrays["time"].shape)
    fresh = _named(template)
    if {name: a.shape for name, a in arrays.items()} != {name: a.shape for name, a in fresh.items()}:
        raise ValueError(
            f"{path} was saved with a different max_run_length, capacity or number of regressors"
        )
    if header["version"] == 1:
        _check_empty_run(path, arrays, fresh)
    if _LAGS in arrays:
        arrays[_LAGS] = arrays[_LAGS] + (np.asarray(header.get("origin", 0.0)) - _origin(detector))
    leaves = [jnp.asarray(arrays[name], leaf.dtype) for name, leaf in fresh.items()]
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


def _check_settings(path: object, header: dict[str, Any], detector: Detector) -> None:
    saved, settings = header["settings"], _settings(detector)
    level, sd = (np.ravel(np.asarray(value, np.float64)) for value in detector._null() or (0, 1))
    spacing = np.zeros(1)
    if header["version"] == 1:  # it rounded the level, and any warm-up data, to float32
        spacing = np.finfo(np.float32).eps * abs(level + _origin(detector).ravel())
        settings = {name: value for name, value in settings.items() if name not in _NEW_IN_VERSION_2}

    def is_same(name: str, then: Any, now: Any) -> bool:
        if not (isinstance(then, list) and isinstance(now, list) and len(then) == len(now)):
            return then == now
        if name in _LEVELS and detector._null() is not None:
            return np.allclose(then, now, rtol=0, atol=_LEVEL_TOLERANCE * sd + spacing)
        is_estimated = name.removeprefix("model.") in ("beta0", "variance")
        slack = _ROUNDINGS_IN_A_SCALE * np.max(spacing / sd) if is_estimated else 0
        return np.allclose(then, now, rtol=_TOLERANCE + slack, atol=0)

    for name in (*settings, *saved):
        if not is_same(name, saved.get(name), settings.get(name)):
            raise ValueError(
                f"{path} was saved from a detector whose {name} was {saved.get(name)}, not {settings.get(name)}"
            )


def _check_empty_run(path: object, arrays: dict[str, np.ndarray], fresh: dict[str, jax.Array]) -> None:
    """Version 1 does not name the model inside `Channels`, but BOCD's first slot holds that model's prior."""
    for name in (name for name in arrays if name.startswith("memory.runs.stats")):
        if not np.allclose(arrays[name][..., 0], fresh[name][..., 0], rtol=100 * _TOLERANCE, atol=0):
            raise ValueError(f"{path} was saved from a detector with another model")
