"""`jaxcp detect`, `screen` and `wave`: from a file to a printed report."""

import dataclasses
import json
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from jaxcp.base.tables import Cell, Row
from jaxcp.cli.cache import use_compilation_cache
from jaxcp.cli.reading.options import ReadOptions
from jaxcp.cli.reading.series import Selection, read_series
from jaxcp.cli.reading.table import as_labels, convert, naming_file, open_table
from jaxcp.cli.reading.times import as_times
from jaxcp.facade.report import Report


class Output(NamedTuple):
    """How to show a report."""

    as_json: bool
    plot: Path | None

    def prepare(self) -> None:
        """Fail on a plot that can't be written before the work, not after."""
        use_compilation_cache()
        if self.plot is not None:
            from jaxcp.facade.plots.canvas import check_path

            check_path(self.plot)

    def show(self, report: Report) -> None:
        print(json.dumps(report.to_dict(), indent=1, allow_nan=False) if self.as_json else report)
        if self.plot is not None:
            report.plot(self.plot)


def _expecting(options: ReadOptions, *names: str | None) -> ReadOptions:
    return dataclasses.replace(options, expected_names=tuple(name for name in names if name is not None))


def _series(path: str, options: ReadOptions, selection: Selection) -> tuple[pl.DataFrame, Row]:
    """The table, and the options that name its columns."""
    names = *selection.columns, *selection.exclude, selection.time, selection.batch
    table, time = read_series(path, _expecting(options, *names), selection)
    # Excluded columns were never parsed; blanks stand in, so that the report lists them.
    exclude = [name for name in selection.exclude if name != time]
    table = table.with_columns(pl.lit(None).alias(name) for name in dict.fromkeys(exclude))
    return table, {"time": time, "exclude": exclude}


def run_detect(
    path: str, options: ReadOptions, selection: Selection, output: Output, **settings: Cell
) -> None:
    """Detect changes in the chosen columns jointly."""
    from jaxcp.facade.detection.detect import detect

    output.prepare()
    table, names = _series(path, options, selection)
    output.show(detect(table, **names, **settings))


def run_screen(
    path: str, options: ReadOptions, selection: Selection, output: Output, **settings: Cell
) -> None:
    """Screen every column that is not excluded."""
    from jaxcp.facade.detection.screen import screen

    output.prepare()
    table, names = _series(path, options, selection)
    output.show(screen(table, **names, **settings))


def run_wave(path: str, options: ReadOptions, output: Output, assignment: str | None, **layout: Cell) -> None:
    """Check a geo experiment's long table."""
    from jaxcp.facade.wave.check import InconclusiveWarning, wave_stationarity_check
    from jaxcp.facade.wave.panel import SPEND_NAME

    output.prepare()
    geo, period, outcome, cell = (layout[role] for role in ("geo", "period", "outcome", "cell"))
    labels = list(dict.fromkeys([geo] if assignment else [geo, cell]))
    with naming_file(path):
        names, blocks = open_table(path, _expecting(options, *labels, period, outcome, *layout["spend"]))
        has_window = layout["start"] and layout["end"]
        spend = layout["spend"] or [name for name in names if SPEND_NAME.match(name) and not has_window]
        table, lines = convert(
            blocks,
            list(dict.fromkeys([outcome, *spend])),
            options,
            as_text=list(dict.fromkeys([*labels, period])),
        )
        times = as_times(table.get_column(period), lines, options)
        table = table.with_columns(times, *(as_labels(table.get_column(name)) for name in labels))
    assigned = None
    if assignment is not None:
        own = ReadOptions(encoding=options.encoding, expected_names=(geo, cell))
        with naming_file(assignment):
            assigned = pl.DataFrame(
                [
                    as_labels(column)
                    for column in convert(open_table(assignment, own)[1], [], own, [geo, cell])[0]
                ]
            )
    for bound in ("start", "end"):
        if layout[bound] is not None and times.dtype.is_temporal():
            layout[bound] = _as_date(layout[bound], bound, options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", InconclusiveWarning)  # the report gives the reason
        output.show(wave_stationarity_check(table, assignment=assigned, **layout))


def _as_date(text: str, name: str, options: ReadOptions) -> Cell:
    """A bound as ISO text, or spelled as the file's dates are."""
    is_iso = text[:4].isdigit() and text[4:5] == "-"
    return as_times(pl.Series(f"--{name}", [text]), np.array([1]), ReadOptions() if is_iso else options)[0]
