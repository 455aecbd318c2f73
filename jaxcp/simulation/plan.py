"""The stages of a comparison."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from jaxcp.backend import sizing
from jaxcp.backend.snapshots import Reader, Snapshot
from jaxcp.base import tables
from jaxcp.base.callables import HostKey
from jaxcp.base.random import as_threefry
from jaxcp.base.types import Shape
from jaxcp.noise import Noise
from jaxcp.simulation import rates, scoring, tallies
from jaxcp.simulation.alternatives import Alteration, Case, Step
from jaxcp.simulation.calibration import block_size, series_shape
from jaxcp.simulation.checkpoint import Totals
from jaxcp.simulation.detectors import Detector, Uncalibrated, judge_of
from jaxcp.simulation.judges import ByDecision, Judge
from jaxcp.simulation.stages import Absorb, Stage
from jaxcp.simulation.trials import Trial

_CALIBRATION, _EVALUATION = 0, 1  # two independent streams of draws


@dataclasses.dataclass
class Plan:
    """Take the detectors, then add stages. Adding one gives its index."""

    key: HostKey
    from_end: int
    tolerance: int
    alpha: float
    pad_to: Sequence[int]
    num_channels: int | None
    judges: list[Judge] = dataclasses.field(default_factory=list)
    stages: list[Stage] = dataclasses.field(default_factory=list)
    _reader: Reader = dataclasses.field(default_factory=Reader)
    _known: dict[int, tuple[Totals, rates.Thresholds]] = dataclasses.field(default_factory=dict)

    def take(self, detectors: Mapping[str, Detector | Uncalibrated], n: int) -> None:
        """Try each detector on a series of `n` points, to learn how to judge it."""
        for name, detector in detectors.items():
            self.judges.append(judge_of(f"detectors[{name!r}]", detector, partial(self._snapshot, n=n)))

    @property
    def is_calibrated(self) -> np.ndarray:
        return np.array([not isinstance(judge, ByDecision) for judge in self.judges])

    def add_nulls(self, cell: tables.Row, noise: Noise, count: int) -> int:
        """The series that set the thresholds."""
        trial = self._trial(cell["n"], noise, _CALIBRATION, [judge.on_nulls() for judge in self.judges])

        def simulator(totals: list[Totals]) -> sizing.Simulate:
            return partial(trial.simulate, self.thresholds(totals, None).levels)

        def tally(_: list[Totals], own: Totals) -> tallies.Tally:
            return tallies.Tail(self.alpha, count, own)

        keep_tail = partial(rates.absorb_tail, self.alpha, count)
        return self._add(
            Stage(cell, trial.functions, count, trial.block_shape[0], simulator, lambda _: keep_tail, tally)
        )

    def add_scoring(
        self, cell: tables.Row, noise: Noise, count: int, null_stage: int | None, case: Case
    ) -> int:
        """Fresh series with the case's change. A case without labels also judges them without it."""
        trial = self._trial(cell["n"], noise, _EVALUATION, self.judges)
        trial = trial._replace(judges_nulls=not case.labels, change=self._change(case, cell["n"]))

        def has_threshold(totals: list[Totals]) -> np.ndarray:
            return ~self.is_calibrated | ~np.isnan(self.thresholds(totals, null_stage).levels[1])

        def simulator(totals: list[Totals]) -> sizing.Simulate:
            return partial(trial.simulate, self.thresholds(totals, null_stage).levels)

        def absorber(totals: list[Totals]) -> Absorb:
            return partial(scoring.absorb, has_threshold(totals))

        def tally(totals: list[Totals], own: Totals) -> tallies.Tally:
            return tallies.Summed(scoring.score, rates.add_counts, own, has_threshold(totals))

        size = trial.block_shape[0]
        return self._add(Stage(cell | case.labels, trial.functions, count, size, simulator, absorber, tally))

    def thresholds(self, totals: list[Totals], null_stage: int | None) -> rates.Thresholds:
        if null_stage is None:
            return rates.Thresholds.unset(len(self.judges))
        tails = totals[null_stage]
        # Reading them off sorts the tails, so it is done once.
        if null_stage not in self._known or self._known[null_stage][0] is not tails:
            self._known[null_stage] = tails, rates.thresholds_from(tails, self.alpha, self.is_calibrated)
        return self._known[null_stage][1]

    def _add(self, stage: Stage) -> int:
        self.stages.append(stage)
        return len(self.stages) - 1

    def _shape(self, n: int) -> Shape:
        return series_shape(
            min((padded for padded in self.pad_to if padded >= n), default=n), self.num_channels
        )

    def _snapshot(self, function: Callable[..., object], *args: object, n: int) -> Snapshot:
        """Noises and detectors are handed Threefry keys."""
        return self._reader.snapshot(function, as_threefry(self.key.key), np.zeros(self._shape(n)), *args)

    def _trial(self, n: int, noise: Noise, stream: int, judges: list[Judge]) -> Trial:
        block_shape = block_size(int(np.prod(self._shape(n)))), *self._shape(n)
        source = self._reader.snapshot(noise, as_threefry(self.key.key), block_shape)
        snapshots = [self._snapshot(judge, np.zeros(rates.NUM_LEVELS), n=n) for judge in judges]
        return Trial(self.key, stream, source, block_shape, n, snapshots, self.tolerance)

    def _change(self, case: Case, n: int) -> Step | Snapshot | None:
        if case.change is None:
            return None
        if isinstance(case.change, float):
            return Step(case.change, n - self.from_end, self.tolerance)
        return self._snapshot(Alteration.of(case.labels["alternative"], case.change, n), n=n)
