"""Open the detector states that release 0.1.0 saved."""

from collections.abc import Mapping

import numpy as np

from jaxcp.base.archive import Header
from jaxcp.base.types import Numbers
from jaxcp.online.detector import Detector, Setting

_STATS = "memory.runs.stats"
_NUM_SKIPPED = "memory.runs.tallies.num_skipped"
_PRIOR_TOLERANCE = 1e-4
_ROUNDINGS_IN_A_SCALE = 8  # how far a scale from float32 data may be off, in spacings of those floats
_NAMED_SINCE = {"mean": "0", "scatter": "1"}, {"coefficients": "0", "root": "1", "scatter": "2"}


def comparable_settings(
    saved: Header, settings: dict[str, Setting], detector: Detector
) -> tuple[Header, dict[str, Setting]]:
    """The saved settings under today's names, and those of today's that version 1 recorded."""
    kind, detail = saved["kind"].split()
    saved = {name.removeprefix("model."): value for name, value in saved.items()}
    if kind != "Bocd":
        saved |= {"kind": kind, "direction": detail}
    else:  # inside `Channels`, the model was not named
        saved |= {"kind": "StreamingBocd"} | ({} if detail == "Channels" else {"model": detail})
    recorded = {name: setting for name, setting in settings.items() if name in saved or name == "mean"}

    # It rounded the level, and any warm-up data, to float32.
    _, sd = detector.expected_noise() or (0, 1)
    spacing = np.finfo(np.float32).eps * abs(np.asarray(detector.level_setting().value))
    for name, (value, tolerance) in recorded.items():
        if name in ("mean", "mu0"):
            recorded[name] = Setting(value, tolerance + spacing)
        elif name in ("beta0", "variance", "rounding"):
            slack = _ROUNDINGS_IN_A_SCALE * spacing / np.asarray(sd)
            recorded[name] = Setting(value, tolerance + slack * np.asarray(value))
    return saved, recorded


def renamed(arrays: dict[str, np.ndarray], fresh: Mapping[str, Numbers]) -> dict[str, np.ndarray]:
    """The Gaussian models' statistics were stored by their positions, and a trend counted no missing point."""
    arrays = dict(arrays)
    if _NUM_SKIPPED in fresh:
        arrays[_NUM_SKIPPED] = np.asarray(fresh[_NUM_SKIPPED])
    for positions in _NAMED_SINCE:
        for name in fresh.keys() - arrays.keys():
            field, _, rest = name.removeprefix(f"{_STATS}.").partition(".")
            old = ".".join(filter(None, (_STATS, positions.get(field), rest)))
            if field in positions and old in arrays:
                arrays[name] = arrays.pop(old)
    return arrays


def has_same_prior(arrays: dict[str, np.ndarray], fresh: Mapping[str, Numbers]) -> bool:
    """BOCD's first slot holds its model's prior, which tells apart models whose settings look alike."""
    names = (name for name in arrays if name.startswith(_STATS))
    return all(np.allclose(arrays[name][..., 0], fresh[name][..., 0], _PRIOR_TOLERANCE, 0) for name in names)
