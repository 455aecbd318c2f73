"""Save a stream's state, and resume from it."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jaxcp.core import archive
from jaxcp.online.stream import Detector, State

# Arrays are stored under their paths in the state, so renaming a field of a state needs a migration here.
_FORMAT = archive.Format("jaxcp detector state", version=1)


def _named(tree: object) -> dict[str, jax.Array]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _settings(detector: Detector) -> dict[str, list[float] | str]:
    """What gives a state its meaning. The threshold and the hazard may change along a stream."""
    numbers = {
        name: leaf
        for name, leaf in _named(detector).items()
        if name in ("mean", "sd") or name.startswith("prior.model")
    }
    settings: dict[str, list[float] | str] = {
        name.removeprefix("prior.model."): np.ravel(leaf).tolist() for name, leaf in numbers.items()
    }
    model = getattr(getattr(detector, "prior", None), "model", None)
    return settings | {
        "kind": f"{type(detector).__name__} {getattr(detector, 'direction', type(model).__name__)}"
    }


def save(path: str | os.PathLike[str], detector: Detector, state: State) -> None:
    """Write a state to one `.npz` file with a format version. An interrupted save leaves the old file whole."""
    if not isinstance(detector, Detector) or not isinstance(state, State):
        raise ValueError("save takes a path, an online detector and its state, in that order")
    arrays = {name: np.asarray(leaf) for name, leaf in _named(state).items()}
    archive.write(Path(path), _FORMAT, {"settings": _settings(detector)}, arrays)


def load(path: str | os.PathLike[str], detector: Detector) -> State:
    """Read a state that `save` wrote. A damaged file, or one from a different detector, is refused."""
    header, arrays = archive.read(Path(path), _FORMAT)
    saved, settings = header["settings"], _settings(detector)
    for name in ("kind", *saved, *settings):
        then, now = saved.get(name), settings.get(name)
        is_numbers = isinstance(then, list) and isinstance(now, list) and len(then) == len(now)
        if not (np.allclose(then, now, rtol=1e-6, atol=0) if is_numbers else then == now):  # type: ignore[arg-type]
            raise ValueError(f"{path} was saved from a detector whose {name} was {then}, not {now}")
    template = detector.init(arrays["time"].shape)
    if {name: a.shape for name, a in arrays.items()} != {
        name: a.shape for name, a in _named(template).items()
    }:
        raise ValueError(
            f"{path} was saved with a different max_run_length, capacity or number of regressors"
        )
    leaves = [jnp.asarray(arrays[name], leaf.dtype) for name, leaf in _named(template).items()]
    return jax.tree.unflatten(jax.tree.structure(template), leaves)
