"""The loop that sweeps and comparisons share: simulate a chunk, add it to the totals, save."""

import os
import sys

import jax
from tqdm import tqdm

from jaxcp.simulation import checkpoint, resuming
from jaxcp.simulation.checkpoint import Progress, Totals
from jaxcp.simulation.stages import Chunking, Stage, num_outcomes

_QUIET_SECONDS = 2


def run_stages(
    stages: list[Stage],
    chunking: Chunking,
    path: str | os.PathLike[str] | None,
    settings: checkpoint.Settings,
    *,
    show_progress: bool,
    restart_on: str | None = None,
) -> list[Totals]:
    """The totals of each stage. If the count `restart_on` has grown, the saved totals are of no use."""
    with checkpoint.owned(path, settings, chunking.mesh) as file:
        progress = [Progress() for _ in stages]
        if path is not None:
            progress = resuming.checked_progress(file, stages, chunking)
            if restart_on is not None and file.has_grown(restart_on):
                progress = [resuming.blank_progress(stage) for stage in stages]
        totals = [own.totals for own in progress]
        with _progress_bar(stages, progress, show_progress) as bar:
            for stage, own in zip(stages, progress):
                absorb = stage.absorber(totals)
                for first, outcomes in chunking.outcomes(stage, own.done, stage.num_reps):
                    absorb(own.totals, outcomes, first)
                    own.done = first + num_outcomes(outcomes)
                    own.sample = own.sample or resuming.sample_of(outcomes)
                    file.save(progress, only_if_due=True)
                    bar.update(num_outcomes(outcomes))
        # After an error the totals may hold half a chunk, so then the last save stands.
        file.save(progress)
    return totals


def _progress_bar(stages: list[Stage], progress: list[Progress], is_wanted: bool) -> tqdm:
    return tqdm(
        total=sum(stage.num_reps for stage in stages),
        initial=sum(own.done for own in progress),
        unit="rep",
        unit_scale=True,
        delay=_QUIET_SECONDS,
        mininterval=0.2 if sys.stderr.isatty() else 5,
        leave=False,
        disable=not is_wanted or jax.process_index() != 0,
    )
