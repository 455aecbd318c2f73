"""Versioned files of arrays: a NumPy `.npz` with a JSON header."""

import json
import os
import threading
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_HEADER = "__header__"

Header = dict[str, Any]  # JSON


class Format(NamedTuple):
    """What a file holds, and the newest layout of it that this release knows."""

    name: str
    version: int


def write(path: Path, kind: Format, header: Header, arrays: dict[str, np.ndarray]) -> None:
    """Write beside `path` and then rename, so that a kill at any moment leaves a whole file."""
    text = json.dumps({"format": kind.name, "version": kind.version, "arrays": sorted(arrays), **header})
    entries: dict[str, Any] = {_HEADER: np.array(text), **arrays}
    # Each writer has its own name, so that two can't mix their bytes.
    partial = path.with_name(f"{path.name}.{os.getpid()}-{threading.get_ident()}.partial")
    try:
        with partial.open("wb") as file:
            np.savez(file, **entries)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path, kind: Format) -> tuple[Header, dict[str, np.ndarray]]:
    """The header and arrays. The archive's checksums reveal damage."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder, but a {kind.name} is a file")
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as zipped:
                if zipped.testzip() is not None:
                    raise ValueError("wrong checksum")
            file.seek(0)
            arrays = dict(np.load(file, allow_pickle=False))
            header = json.loads(arrays.pop(_HEADER).item())
            name, version = header["format"], header["version"]
        except Exception as error:  # damaged bytes can raise nearly anything inside zipfile
            raise ValueError(
                f"{path} is damaged or not a {kind.name} ({error}). It is left as it is"
            ) from None
    if name != kind.name:
        raise ValueError(f"{path} holds a {name}, not a {kind.name}")
    if version > kind.version:
        raise ValueError(
            f"{path} has format version {version}; this jaxcp reads up to {kind.version}. Upgrade it"
        )
    if header.get("arrays") != sorted(arrays):
        raise ValueError(f"{path} is damaged: some of its arrays are missing. It is left as it is")
    return header, arrays
