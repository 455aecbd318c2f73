"""`jaxcp detect`, `screen`, `monitor` and `wave`: from files to a printed report."""

import json
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import polars as pl

from jaxcp.base.tables import Cell, Row
from jaxcp.cli.cache import use_compilation_cache
from jaxcp.cli.reading.options import ReadOptions
from jaxcp.cli.reading.table import Selection, as_labels, convert, naming, open_files, read_series
from jaxcp.cli.streams import print_report
from jaxcp.facade.report import Report
from jaxcp.facade.tables import frames
from jaxcp.facade.tables.times import Kind, Neighbours, key_of, read_times

Found = TypeVar("Found", bound=Report)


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
        print_report(json.dumps(report.to_dict(), indent=1, allow_nan=False) if self.as_json else str(report))
        if self.plot is not None:
            report.plot(self.plot)


def run_on_series(
    analyse: Callable[..., Found],
    paths: Sequence[str],
    options: ReadOptions,
    chosen: Selection,
    output: Output,
    **settings: Cell,
) -> Found:
    """Run `detect`, `screen` or `monitor`, and show its report."""
    output.prepare()
    report = analyse(read_series(paths, options, chosen), **settings)
    output.show(report)
    return report


def run_wave(
    paths: Sequence[str], options: ReadOptions, output: Output, layout: Row, plan: Row, **settings: Cell
) -> None:
    """Check a geo experiment's long table, or with a `plan` simulate one."""
    from jaxcp.facade.wave.check import InconclusiveWarning, wave_stationarity_check
    from jaxcp.facade.wave.planning import plan_wave

    output.prepare()
    table, layout = read_wave(paths, options, layout)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", InconclusiveWarning)  # the report gives the reason
        analyse: Callable[..., Report] = plan_wave if plan else wave_stationarity_check
        output.show(analyse(table, **layout, **plan, **settings))


def read_wave(paths: Sequence[str], options: ReadOptions, layout: Row) -> tuple[Row, Row]:
    """The columns, and `layout` with its assignment and bounds read too."""
    from jaxcp.facade.wave.panel import SPEND_NAME

    geo, period, outcome, cell, assignment = (
        layout[role] for role in ("geo", "period", "outcome", "cell", "assignment")
    )
    labels, read = [geo] if assignment or cell is None else [geo, cell], dict(layout)
    with naming(paths):
        names, blocks = open_files(paths, options, [*labels, period, outcome, *layout["spend"]])
        has_window = layout["start"] and layout["end"]
        spend = layout["spend"] or [name for name in names if SPEND_NAME.match(name) and not has_window]
        used = list(dict.fromkeys([*labels, period, outcome, *spend]))
        table, file = convert(blocks, used, options, as_text=labels + [period] * bool(options.date_format))
        unread = [name for name in names if name not in used]
        columns = (
            dict.fromkeys(unread, np.array([""]))
            | table.to_dict()
            | {name: as_labels(table[name]) for name in labels}
        )
        times = read_times(table[period], period, Neighbours(frames.factorize(columns[geo])[0]), file)
    if times and times.kind is not Kind.RANKS:
        columns[period] = times.as_column()
        for bound in ("start", "end"):
            if layout[bound] and (key := key_of(layout[bound], times, {})) is not None:
                (read[bound],) = frames.as_list(times._replace(keys=np.array([key])).as_column())
    if assignment is not None:
        own = ReadOptions(encoding=options.encoding)
        with naming([assignment]):
            cells, _ = convert(
                open_files([assignment], own, [geo, cell])[1], [geo, cell], own, as_text=[geo, cell]
            )
            read["assignment"] = pl.DataFrame([as_labels(column) for column in cells])
    return columns, read
