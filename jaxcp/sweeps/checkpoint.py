"""The saved progress of a run."""

import hashlib
import os
import re
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxcp.core import archive

_FORMAT = archive.Format("jaxcp checkpoint", version=1)
_SHORTEST_INTERVAL = 1.0  # seconds between saves
_TIME_PER_SAVE_TIME = 20  # so saving takes at most 5% of a run

Totals = dict[str, np.ndarray]


def describe(value: Any) -> str:
    """Text that is the same for the same settings in any process."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name!r}: {describe(entry)}" for name, entry in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(describe, value)) + "]"
    if isinstance(value, np.ndarray | jax.Array):
        return hashlib.sha256(np.asarray(value).tobytes()).hexdigest()[:16]
    return getattr(value, "__name__", None) or re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


class Checkpoint:
    """The totals of each stage and how many replications they hold. With no path, nothing is saved."""

    def __init__(self, path: str | os.PathLike[str] | None, settings: dict[str, Any]) -> None:
        self.path = None if path is None else Path(path)
        self.done: dict[str, int] = {}
        self.totals: dict[str, Totals] = {}
        self._next_save = 0.0
        if self.path is None:
            return
        self._settings = {name: describe(value) for name, value in settings.items()}
        if self.path.exists():
            self._load(self.path)
        elif not self.path.parent.is_dir():
            raise ValueError(f"checkpoint must be in a folder that exists, got {self.path}")

    def _load(self, path: Path) -> None:
        header, arrays = archive.read(path, _FORMAT)
        for name, value in self._settings.items():
            if header["settings"].get(name) != value:
                raise self.mismatch(name)
        self.done = header["done"]
        self.totals = {stage: {} for stage in self.done}
        for name, array in arrays.items():
            stage, field = name.split("/", 1)
            self.totals[stage][field] = array

    def mismatch(self, setting: str) -> ValueError:
        """The error for a file that belongs to another run."""
        return ValueError(
            f"checkpoint {self.path} was saved with a different {setting}. It is left as it is; "
            "restore that setting or choose another path"
        )

    def save(self, *, only_if_due: bool = False) -> None:
        """Replace the file in one step. Of several processes, the first writes."""
        started = time.monotonic()
        if self.path is None or jax.process_index() != 0 or (only_if_due and started < self._next_save):
            return
        arrays = {f"{stage}/{field}": a for stage in self.done for field, a in self.totals[stage].items()}
        archive.write(self.path, _FORMAT, {"settings": self._settings, "done": self.done}, arrays)
        now = time.monotonic()
        self._next_save = now + max(_SHORTEST_INTERVAL, _TIME_PER_SAVE_TIME * (now - started))
