"""Check that every saved stage came from the functions that are about to go on with it.

Within one build of JAX and jaxcp, digests of the functions' traces decide. Across builds the traces differ
anyway, so saved replications are simulated again and held against all that the file remembers of them.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxcp.simulation.checkpoint import Checkpoint, Outcomes, Progress, Totals, describe
from jaxcp.simulation.saved import estimates
from jaxcp.simulation.stages import Absorb, Chunking, Stage, num_outcomes

_SAMPLE_SIZE = 64
_REPLAYED_SHARE = 1 / 8
_FEWEST_REPLAYED, _MOST_REPLAYED = 2**12, 2**20
_CHANCE_SDS = 6  # how far the mean of the first replications may lie from that of all
# Other hardware rounds otherwise, and may flip a rare verdict.
_VALUE_TOLERANCE = 1e-3
_MEAN_TOLERANCE = 1e-5
_FLIPPED_SHARE = 0.02
_FLIPPED_STD_ERRORS = 0.03
_CHANGED_DEFAULT = (
    "The file is from another release of jaxcp or JAX, or from other hardware. If the function is as it was, a "
    "corrected default may have changed its results: see the changelog, CHANGELOG.md. Choose another path"
)


def sample_of(outcomes: Outcomes) -> Outcomes:
    """What to remember of a stage's first chunk."""
    return {name: values[:_SAMPLE_SIZE].copy() for name, values in outcomes.items()}


def blank_progress(stage: Stage) -> Progress:
    """A stage that has not begun."""
    revisions = {name for function in stage.functions for name in function.fingerprint.revisions}
    digest = " ".join(function.digest() for function in stage.functions)
    return Progress(cell=describe(stage.cell), digest=digest, revisions=sorted(revisions))


def checked_progress(file: Checkpoint, stages: list[Stage], chunking: Chunking) -> list[Progress]:
    """Each stage's saved progress. All stages are checked before any goes on, so a refusal changes nothing."""
    progress = [blank_progress(stage) for stage in stages]
    is_same_build = file.saved.build == file.build
    for now, saved in zip(progress, file.saved.stages):
        if is_same_build and now.digest != saved.digest:
            raise file.mismatch(f"function: its code, or a value that it reads, differs in cell {now.cell}")

    saved_totals = [saved.totals for saved in file.saved.stages]
    for index, (stage, now, saved) in enumerate(zip(stages, progress, file.saved.stages)):
        if not saved.done:
            continue
        if is_same_build:  # only a host callback or a setting of the generator can still differ
            count, absorb = num_outcomes(saved.sample), None
        else:
            count, absorb = _num_to_replay(saved, now), stage.absorber(saved_totals)
        sample = _replay(chunking.outcomes(stage, saved_totals, 0, count), saved, absorb, file.saved.settings)
        if sample is None:
            difference = f"function: its results differ in cell {now.cell}"
            raise file.mismatch(difference) if is_same_build else file.mismatch(difference, _CHANGED_DEFAULT)
        progress[index] = dataclasses.replace(now, done=saved.done, totals=saved.totals, sample=sample)
    return progress


def _num_to_replay(saved: Progress, now: Progress) -> int:
    if set(now.revisions) - set(saved.revisions):
        return saved.done
    return min(saved.done, int(np.clip(saved.done * _REPLAYED_SHARE, _FEWEST_REPLAYED, _MOST_REPLAYED)))


def _replay(
    chunks: Iterator[tuple[int, Outcomes]], saved: Progress, absorb: Absorb | None, settings: dict[str, str]
) -> Outcomes | None:
    """A sample of the chunks if they agree with what was saved; else None, as soon as that is plain."""
    sample: Outcomes = {}
    totals: Totals = {}
    remembered = list(_remembered(saved))
    for first, outcomes in chunks:
        sample = sample or sample_of(outcomes)
        if not all(known.matches(outcomes, first) for known in remembered):
            return None
        if absorb is not None:
            absorb(totals, outcomes, first)
            if not _means_agree(saved, totals, first + num_outcomes(outcomes), settings):
                return None
    return sample


class _Remembered(NamedTuple):
    """Saved outcomes of single replications, in the order of their indices."""

    name: str
    indices: np.ndarray
    values: np.ndarray
    detector: int | None = None

    def matches(self, outcomes: Outcomes, first: int) -> bool:
        if self.name not in outcomes:
            return False
        inside = slice(*np.searchsorted(self.indices, [first, first + num_outcomes(outcomes)]))
        fresh = outcomes[self.name][self.indices[inside] - first]
        fresh = fresh if self.detector is None else fresh[:, self.detector]
        saved = self.values[inside].astype(float)
        magnitude = np.abs(saved[np.isfinite(saved)]).sum() / max(saved.size, 1)
        is_close = np.isclose(saved, fresh, _VALUE_TOLERANCE, _MEAN_TOLERANCE * magnitude, equal_nan=True)
        return bool((~is_close).sum() <= _FLIPPED_SHARE * is_close.size)


def _remembered(saved: Progress) -> Iterator[_Remembered]:
    for name, values in saved.sample.items():
        yield _Remembered(name, np.arange(len(values)), values)
    for name, values in saved.totals.items():
        if name.startswith("samples/"):
            is_missing = np.isnan(values[:_MOST_REPLAYED])
            (indices,) = np.nonzero(~is_missing.any(tuple(range(1, values.ndim))))
            yield _Remembered(name.removeprefix("samples/"), indices, values[indices])
    for detector, used in enumerate(saved.totals.get("used", ())):  # the tails of null statistics
        indices, values = (saved.totals[name][detector, :used] for name in ("indices", "values"))
        order = np.argsort(indices)
        yield _Remembered("statistic", indices[order], values[order], detector)


def _means_agree(saved: Progress, totals: Totals, count: int, settings: dict[str, str]) -> bool:
    """Whether the first `count` replications could be part of the saved ones. With all of them, it is exact."""
    if "used" in totals:  # a tail has no mean, and its values are checked one by one
        return True
    of_all, of_part = estimates(saved.totals, settings), estimates(totals, settings)
    share = count / saved.done
    if share == 1 and of_all.keys() != of_part.keys():
        return False
    for name, part in of_part.items():
        if (whole := of_all.get(name)) is None:
            return False
        if share == 1 and math.isnan(whole.value) != math.isnan(part.value):
            return False
        # A part is a sample without replacement. Its own error covers the rare event that it happens to hold.
        sd = np.fmax(part.std_error, whole.std_error / math.sqrt(share)) * math.sqrt(1 - share)
        rounding = _FLIPPED_STD_ERRORS * whole.std_error + _MEAN_TOLERANCE * abs(whole.value)
        if abs(part.value - whole.value) > _CHANCE_SDS * sd + rounding:
            return False
    return True
