"""Save a stream's state, and resume from it."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcp.backend.entry import entry_point
from jaxcp.base import archive
from jaxcp.online import version_1
from jaxcp.online.detector import Detector, Setting
from jaxcp.online.stream import State

# Arrays are stored under their paths in the state, so renaming a field of a built-in memory needs a migration.
_FORMAT = archive.Format("jaxcp detector state", version=2)


def save(path: str | os.PathLike[str], detector: Detector, state: State) -> None:
    """Write a state to one `.npz` file with a format version. An interrupted save leaves the old file whole."""
    if not isinstance(detector, Detector) or not isinstance(state, State):
        raise ValueError("save takes a path, an online detector and its state, in that order")
    settings = {name: np.asarray(setting.value).tolist() for name, setting in _settings(detector).items()}
    arrays = {name: np.asarray(leaf) for name, leaf in _by_path(state).items()}
    archive.write(Path(path), _FORMAT, {"settings": settings, "origin": _origin(detector).tolist()}, arrays)


@entry_point
def load(path: str | os.PathLike[str], detector: Detector) -> State:
    """Read a state that `save` wrote. A damaged file, or one from a different detector, is refused."""
    header, arrays = archive.read(Path(path), _FORMAT)
    template = detector.init(arrays["time"].shape)
    saved, settings, fresh = header["settings"], _settings(detector), _by_path(template)
    if header["version"] == 1:
        saved, settings = version_1.comparable_settings(saved, settings, detector)
        arrays = version_1.renamed(arrays, fresh)
    arrays = _with_optional_memory(arrays, fresh, detector)
    for name in (*settings, *saved):
        if name not in settings or name not in saved or not _is_same(saved[name], settings[name]):
            now = np.asarray(settings[name].value).tolist() if name in settings else None
            raise ValueError(
                f"{path} was saved from a detector whose {name} was {saved.get(name)}, not {now}"
            )
    if jax.tree.map(np.shape, arrays) != jax.tree.map(np.shape, fresh):
        raise ValueError(
            f"{path} holds a state of another size, as from a different max_run_length, capacity or "
            "number of regressors"
        )
    if header["version"] == 1 and not version_1.has_same_prior(arrays, fresh):
        raise ValueError(f"{path} was saved from a detector with another model")
    state = jax.tree.unflatten(
        jax.tree.structure(template), [jnp.asarray(arrays[name], fresh[name].dtype) for name in fresh]
    )
    shift = np.asarray(header.get("origin", 0.0)) - _origin(detector)
    return state._replace(memory=detector.shifted_memory(state.memory, shift)) if shift.any() else state


def _with_optional_memory(
    arrays: dict[str, np.ndarray], fresh: dict[str, Array], detector: Detector
) -> dict[str, np.ndarray]:
    """The saved arrays, with just those optional ones that this detector has."""
    optional = tuple(f"memory.{field}." for field in detector.optional_memory)
    defaults = {name: np.asarray(leaf) for name, leaf in fresh.items() if f"{name}.".startswith(optional)}
    wanted = (name for name in arrays if name in fresh or not f"{name}.".startswith(optional))
    return defaults | {name: arrays[name] for name in wanted}


def _by_path(state: State) -> dict[str, Array]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _origin(detector: Detector) -> np.ndarray:
    return np.asarray(0 if detector.origin is None else detector.origin, np.float64)


def _settings(detector: Detector) -> dict[str, Setting]:
    return {"kind": Setting(type(detector).__name__), **detector.settings()}


def _is_same(saved: object, setting: Setting) -> bool:
    if isinstance(saved, str) or isinstance(setting.value, str):
        return isinstance(setting.value, str) and saved == setting.value
    then, now = np.ravel(np.asarray(saved)), np.ravel(setting.value)
    return then.shape == now.shape and np.allclose(then, now, rtol=0, atol=np.ravel(setting.tolerance))
