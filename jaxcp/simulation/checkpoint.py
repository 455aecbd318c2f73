"""The saved progress of a run."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import filelock
import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jaxcp.backend import devices
from jaxcp.base import archive

_FORMAT = archive.Format("jaxcp checkpoint", version=2)
_SHORTEST_INTERVAL = 1.0  # seconds between saves
_TIME_PER_SAVE_TIME = 20  # so saving takes at most 5% of a run
_MAY_GROW = ("num_reps", "num_nulls")

Settings = Mapping[str, object]
Totals = dict[str, np.ndarray]
Outcomes = dict[str, np.ndarray]  # one entry a replication on axis 0


@dataclasses.dataclass
class Progress:
    """How far one stage has come, and what is known of the functions that took it there."""

    done: int = 0
    totals: Totals = dataclasses.field(default_factory=dict)
    sample: Outcomes = dataclasses.field(default_factory=dict)  # its first replications
    cell: str | None = None
    digest: str | None = None
    revisions: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Contents:
    """All that a checkpoint holds."""

    settings: dict[str, str]
    build: str | None  # digests can be compared only within one build
    stages: list[Progress]


def describe(value: object) -> str:
    """Text that is the same for the same settings in any process."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name!r}: {describe(entry)}" for name, entry in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(describe, value)) + "]"
    if isinstance(value, np.ndarray | jax.Array):
        return hashlib.sha256(np.asarray(value).tobytes()).hexdigest()[:16]
    return getattr(value, "__name__", None) or re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


@functools.cache
def _source_digest() -> str:
    source = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        source.update(file.read_bytes())
    return source.hexdigest()[:16]


def read(path: Path) -> Contents:
    """A checkpoint of any released version."""
    header, arrays = archive.read(path, _FORMAT)
    if header["version"] == 1:
        header, arrays = _from_version_1(header, arrays)
    stages = [Progress(header["done"][str(index)], **known) for index, known in enumerate(header["stages"])]
    for name, array in arrays.items():
        owner, field = name.split("/", 1)
        stage = stages[int(owner.removeprefix("sample "))]
        (stage.sample if owner.startswith("sample") else stage.totals)[field] = array
    return Contents(header["settings"], header["build"], stages)


def _from_version_1(header: archive.Header, arrays: Totals) -> tuple[archive.Header, Totals]:
    """Version 1 has no digests, and a sample of the first stage alone."""
    stages: list[archive.Header] = [{} for name in header["done"] if name != "sample"]
    renamed = {re.sub("^sample/", "sample 0/", name): array for name, array in arrays.items()}
    if header["settings"]["kind"] == describe("compare"):
        # A calibrated detector's own decisions are in no total, so they may differ.
        renamed = {name: array for name, array in renamed.items() if not name.endswith("detected")}
    return header | {"stages": stages, "build": None}, renamed


class Checkpoint:
    """The progress of each stage of a run. With no path, nothing is saved."""

    def __init__(self, path: Path | None, settings: Settings, mesh: Mesh, is_writer: bool) -> None:
        self.path = path
        # All that shapes a trace but the user's own code.
        self.build = path and f"jaxcp {_source_digest()}, {devices.describe_tracing(mesh)}"
        self._is_writer = is_writer and path is not None
        self._next_save = 0.0
        self.settings = {} if path is None else {name: describe(value) for name, value in settings.items()}
        self.saved = Contents(self.settings, None, [])
        if path is not None and path.exists():
            self.saved = read(path)
            self._check_settings()

    def _check_settings(self) -> None:
        for name, value in self.settings.items():
            saved = self.saved.settings.get(name)
            if name in _MAY_GROW and saved is not None:
                if int(value) < _as_count(saved):
                    raise self.mismatch(f"{name}: it can grow, but not fall from {saved} to {value}")
            elif saved != value:
                raise self.mismatch(name)
        for name in self.saved.settings.keys() - self.settings.keys():  # one that is left out by default
            raise self.mismatch(name)

    def has_grown(self, setting: str) -> bool:
        """Whether this run asks for more of a count than the saved one did."""
        saved = self.saved.settings.get(setting)
        return saved is not None and _as_count(saved) < int(self.settings[setting])

    def mismatch(self, difference: str, advice: str = "Restore that or choose another path") -> ValueError:
        """The error for a file that belongs to another run."""
        return ValueError(
            f"checkpoint {self.path} was saved with a different {difference}. {advice}. "
            "The file is left as it is, and jaxcp.read_checkpoint shows its totals"
        )

    def is_due(self) -> bool:
        """Whether it is time for this process to save."""
        return self._is_writer and time.monotonic() >= self._next_save

    def save(self, stages: list[Progress], settle: Callable[[], None] = lambda: None) -> None:
        """Replace the file in one step. `settle` first brings the totals up to date, which counts as saving."""
        if self.path is None or not self._is_writer:
            return
        started = time.monotonic()
        settle()
        arrays: Totals = {}
        for index, stage in enumerate(stages):
            arrays |= {f"{index}/{field}": array for field, array in stage.totals.items()}
            arrays |= {f"sample {index}/{field}": array for field, array in stage.sample.items()}
        header = {
            "settings": self.settings,
            "build": self.build,
            "done": {str(index): stage.done for index, stage in enumerate(stages)},
            "stages": [{"cell": s.cell, "digest": s.digest, "revisions": s.revisions} for s in stages],
        }
        archive.write(self.path, _FORMAT, header, arrays)
        now = time.monotonic()
        self._next_save = now + max(_SHORTEST_INTERVAL, _TIME_PER_SAVE_TIME * (now - started))


def _as_count(described: str) -> int:
    """Version 1 may hold a NumPy integer's `repr`, such as `np.int64(100)`."""
    return int(re.findall(r"\d+", described)[-1])


@contextlib.contextmanager
def owned(path: str | os.PathLike[str] | None, settings: Settings, mesh: Mesh) -> Iterator[Checkpoint]:
    """Open a checkpoint that no other run has open. Of a run's several processes, the first writes."""
    if path is None:
        yield Checkpoint(None, settings, mesh, is_writer=False)
        return
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise ValueError(f"checkpoint must be in a folder that exists, got {path}")
    is_writer = not mesh.is_multi_process or jax.process_index() == 0
    with contextlib.ExitStack() as held:
        is_free = True
        if is_writer:
            try:
                # The system frees this lock when its process ends, however that happens.
                held.enter_context(filelock.FileLock(f"{path}.lock", blocking=False))
            except filelock.Timeout:
                is_free = False
        if mesh.is_multi_process:
            is_free = bool(multihost_utils.broadcast_one_to_all(np.int32(is_free)))
        if not is_free:
            raise ValueError(
                f"checkpoint {path} is in use by another run. Wait for it, or choose another path"
            )
        checkpoint = Checkpoint(path, settings, mesh, is_writer)
        if mesh.is_multi_process:
            done = [stage.done for stage in checkpoint.saved.stages]
            multihost_utils.assert_equal(
                np.array([len(done), sum(done) % 2**31]),
                "checkpoint must be on a file system that all processes share.",
            )
        yield checkpoint
