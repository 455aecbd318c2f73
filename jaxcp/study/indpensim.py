"""The case study: five detectors on the last row of 100 fermentation batches."""

import dataclasses
import itertools
import re
from collections.abc import Mapping

import jax
import numpy as np
from jax import Array

from jaxcp.base.columns import is_counter, standardise, why_flat
from jaxcp.base.random import FIRST_FREE_STREAM, derive_key
from jaxcp.base.tables import Row
from jaxcp.single.permutation import permutation_test
from jaxcp.single.thresholded import Detection, bic, robin
from jaxcp.study import published
from jaxcp.study.experiments import WINDOW, Tables

NUM_BATCHES = 100
_THRESHOLDED = ("bic", "robin", "windowed_bic", "windowed_robin")
DETECTORS = (*_THRESHOLDED, "permutation")
_PHASES = (0, 60, 90, 100)  # recipe and operator control, spectroscopic control, faults
_LABEL = re.compile(r"^(batch|time|fault)(\b|_)|_ref\b", re.I)
_NUM_RERUNS = 60


@dataclasses.dataclass(frozen=True)
class Plant:
    """The channels of the table, by class."""

    assays: dict[str, np.ndarray]  # under their short names
    sensors: dict[str, np.ndarray]
    spectra: dict[str, np.ndarray]
    set_aside: dict[str, str]  # name -> reason

    @classmethod
    def from_columns(cls, columns: Mapping[str, np.ndarray]) -> "Plant":
        """Sort the columns, and refuse a table that is not IndPenSim's."""
        plant = cls({}, {}, {}, {})
        for name, values in columns.items():
            if len(values) != NUM_BATCHES:
                raise ValueError(
                    f"the case study needs one row for each of {NUM_BATCHES} batches, got {len(values)}"
                )
            assay = next((short for short in published.SNR if name == short or f"({short}:" in name), None)
            reason = _why_unusable(values)
            if assay and reason:
                raise ValueError(f"the assay in column {name!r} can't be used: {reason}")
            if assay:
                plant.assays[assay] = values
            elif reason or _LABEL.search(name) or is_counter(values):
                plant.set_aside[name] = reason or "label or counter: it is the event, not evidence of it"
            elif name.replace(".", "", 1).isdigit():  # a spectral bin is named for its place in the spectrum
                plant.spectra[name] = values
            else:
                plant.sensors[name] = values
        if absent := [short for short in published.SNR if short not in plant.assays]:
            raise ValueError(
                f"no column holds the assays {', '.join(absent)}; a name must be that, or contain '({absent[0]}:'"
            )
        return dataclasses.replace(plant, assays={short: plant.assays[short] for short in published.SNR})


def _why_unusable(values: np.ndarray) -> str | None:
    if values.dtype.kind != "f":
        return "text"
    if np.isinf(values).any():
        return "holds an infinity"
    return why_flat(values)


def case_study(key: Array, plant: Plant, thresholds: dict[str, float]) -> Tables:
    """The tables of the case study and of the screen. `thresholds` are Gaussian ones for n = 100."""
    classes = {"assay": plant.assays, "process sensor": plant.sensors, "spectral bin": plant.spectra}
    names = [(kind, name) for kind, channels in classes.items() for name in channels]
    z = standardise(np.stack([classes[kind][name] for kind, name in names]))[0]
    found = {
        f"{prefix}{detector.__name__}": detector(
            z, window=window, threshold=thresholds[prefix + detector.__name__]
        )
        for prefix, window in (("", None), ("windowed_", WINDOW))
        for detector in (bic, robin)
    }
    results = jax.device_get(found | {"permutation": permutation_test(key, z, num_permutations=999)})
    channels = [
        {"class": kind, "channel": name, "location": int(results["bic"].location[i])}
        | {d: bool(results[d].detected[i]) if results[d].valid[i] else None for d in DETECTORS}
        for i, (kind, name) in enumerate(names)
    ]
    assays = z[: len(plant.assays)]
    p_values = np.asarray(permutation_test(key, assays).p_value)
    tables = {
        "assays": [_assay_row(name, i, results, float(p_values[i])) for i, name in enumerate(plant.assays)],
        "paa_phases": _phases(plant.assays["PAA_offline"]),
        "permutation_flips": _flips(key, list(plant.assays), assays),
        "screen": [row for kind in classes for row in _shares(kind, channels)],
        "screen_channels": channels,
        "screen_set_aside": [{"channel": name, "reason": reason} for name, reason in plant.set_aside.items()],
    }
    if len(plant.spectra) > 1:
        tables["spectra"] = [_redundancy(z[-len(plant.spectra) :])]
    return tables


def _assay_row(name: str, i: int, results: Mapping[str, Detection], p_value: float) -> Row:
    row: Row = {"assay": name, "location": int(results["bic"].location[i])}
    row["windowed_location"] = int(results["windowed_bic"].location[i])
    row |= {d: float(results[d].statistic[i]) for d in _THRESHOLDED} | {"p_value": p_value}
    row |= {f"{d}_snr": row[d] / float(results[d].threshold[i]) for d in _THRESHOLDED}
    row["bic_snr_at_published_threshold"] = row["bic"] / published.BIC_THRESHOLD
    row["published_bic_snr"], row["published_robin_snr"] = published.SNR[name]
    return row | {"sd_over_mad": (row["robin"] / row["bic"]) ** 0.5}


def _phases(values: np.ndarray) -> list[Row]:
    return [
        {
            "batches": f"{a + 1} to {b}",
            "mean": float(np.nanmean(values[a:b])),
            "sd": float(np.nanstd(values[a:b], ddof=1)),
        }
        for a, b in itertools.pairwise(_PHASES)
    ]


def _flips(key: Array, names: list[str], assays: np.ndarray) -> list[Row]:
    keys = (derive_key(key, FIRST_FREE_STREAM, run) for run in range(_NUM_RERUNS))
    p_values = np.array([permutation_test(k, assays, num_permutations=99).p_value for k in keys])
    reached = np.rint(p_values * 100)
    return [
        {
            "assay": name,
            "fires": float(np.mean(column <= 5)),
            "fires_by_published_rule": float(np.mean(column < 5)),
        }
        for name, column in zip(names, reached.T)
    ]


def _shares(kind: str, channels: list[Row]) -> list[Row]:
    rows = []
    for detector in DETECTORS:
        verdicts = [channel[detector] for channel in channels if channel["class"] == kind]
        fired, judged = verdicts.count(True), len(verdicts) - verdicts.count(None)
        if verdicts:
            rows.append(
                {
                    "class": kind,
                    "detector": detector,
                    "channels": len(verdicts),
                    "not_judged": len(verdicts) - judged,
                }
                | {
                    "fires": fired / judged if judged else np.nan,
                    "fires_by_published_rule": fired / len(verdicts),
                }
            )
    return rows


def _redundancy(spectra: np.ndarray) -> Row:
    """How many dimensions the spectral bins span between them."""
    centred = np.nan_to_num(spectra - np.nanmean(spectra, 1, keepdims=True))
    unit = centred / np.linalg.norm(centred, axis=1, keepdims=True)
    energy = np.linalg.svd(unit, compute_uv=False) ** 2
    return {
        "bins": len(spectra),
        "participation_ratio": float(energy.sum() ** 2 / np.square(energy).sum()),
        "first_component_share": float(energy[0] / energy.sum()),
        "median_neighbour_correlation": float(np.median((unit[1:] * unit[:-1]).sum(1))),
    }
