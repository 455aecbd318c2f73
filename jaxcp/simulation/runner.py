"""The loop that sweeps and comparisons share: simulate a chunk, add it to the totals, save."""

import os
import sys
from collections.abc import Callable, Iterator

import jax
from tqdm import tqdm

from jaxcp.backend import devices
from jaxcp.simulation import checkpoint, resuming
from jaxcp.simulation.checkpoint import Outcomes, Progress, Totals
from jaxcp.simulation.stages import Absorb, Chunking, Stage, num_outcomes
from jaxcp.simulation.tallies import Chunk, Tally

_QUIET_SECONDS = 2

_Step = tuple[int, Callable[[], None]]  # how many replications are done, and what brings the totals that far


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
                if own.done >= stage.num_reps:
                    continue
                if stage.tally is not None and devices.is_gpu(chunking.mesh):
                    chunks = chunking.chunks(stage, totals, own.done, stage.num_reps)
                    tally = stage.tally(totals, own.totals)
                    steps = _on_device(chunks, own, tally, needs_sample=path is not None)
                else:
                    outcomes = chunking.outcomes(stage, totals, own.done, stage.num_reps)
                    steps = _on_host(outcomes, own, stage.absorber(totals))
                for done, settle in steps:
                    bar.update(done - own.done)
                    own.done = done
                    if file.is_due():
                        file.save(progress, settle)
        # After an error the totals may hold half a chunk, so then the last save stands.
        file.save(progress)
    return totals


def _on_host(chunks: Iterator[tuple[int, Outcomes]], own: Progress, absorb: Absorb) -> Iterator[_Step]:
    for first, outcomes in chunks:
        absorb(own.totals, outcomes, first)
        own.sample = own.sample or resuming.sample_of(outcomes)
        yield first + num_outcomes(outcomes), lambda: None


def _on_device(
    chunks: Iterator[Chunk], own: Progress, tally: Tally, *, needs_sample: bool
) -> Iterator[_Step]:
    for chunk in chunks:
        tally.add(chunk)
        if needs_sample and not own.sample:
            own.sample = resuming.sample_of(chunk.read()[1])
        yield chunk.stop, tally.settle
    tally.settle()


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
