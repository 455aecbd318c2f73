"""The commands' arguments. Each imports its work only when it runs, so that help answers at once."""

import functools
import inspect
import re
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from jaxcp.cli import CHANGED, stop_at_ctrl_c
from jaxcp.cli.reading.options import ReadOptions

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _text(metavar: str, description: str, *flags: str) -> Any:
    return Option(*flags, metavar=metavar, help=description, show_default=False)


Files = Annotated[
    list[str],
    Argument(metavar="FILE...", help="CSV, TSV, Parquet or Excel, with like columns; - for standard input."),
]
Columns = Annotated[list[str] | None, _text("NAME", "A column to analyse. Repeatable; by default all.")]
By = Annotated[
    list[str] | None, _text("NAME", "A column that names each series of a long table, or file. Repeatable.")
]
Time = Annotated[
    str | None, _text("NAME", "The column of dates or times; found by itself where that is plain.")
]
Alpha = Annotated[float, Option(metavar="P", help="The false-alarm rate.")]
Seed = Annotated[int, Option(min=0, max=2**31 - 1, metavar="N", help="The random seed.")]
Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]
Plot = Annotated[Path | None, _text("FILE", "Draw the report in a .png, .svg or .pdf file.")]
Reduce = Annotated[Literal["last", "mean", "max"] | None, Option(help="First make one row of each batch.")]
Batch = Annotated[
    str | None, _text("NAME", "The column of batches. Without it, one begins wherever --time falls.")
]
Exclude = Annotated[list[str] | None, _text("NAME", "A column to leave out. Repeatable.")]
Period = Annotated[
    list[float] | None, _text("N", "A season's period in rows, or 0 for none. Repeatable; found by itself.")
]
Weights = Annotated[str | None, _text("NAME", "The column of each row's precision, such as its trials.")]
JoinNames = Annotated[str | None, _text("FIRST:LAST", "Join these pieces of the header into one name.")]
_READING: dict[str, Any] = {
    "separator": Annotated[str | None, _text("CHAR", "Between columns, such as ';' or tab.")],
    "decimal": Annotated[str | None, _text("CHAR", "The decimal mark, '.' or ','.")],
    "date_format": Annotated[str | None, _text("FORMAT", "How dates are written, such as %d/%m/%Y.")],
    "header_row": Annotated[
        int | None, Option(min=0, metavar="N", help="The line of the names; 0 for none.")
    ],
    "join_names": JoinNames,
    "missing": Annotated[list[str] | None, _text("WORD", "A further word for a missing value. Repeatable.")],
    "sheet": Annotated[str | None, _text("NAME", "The Excel sheet.")],
    "encoding": Annotated[str | None, _text("NAME", "The text's encoding, if not UTF-8.")],
}


def _reads_a_table(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options for reading files, which reach it as `reading`."""

    @functools.wraps(command)
    def with_options(**arguments: Any) -> None:
        stop_at_ctrl_c()
        given = {name: value for name in _READING if (value := arguments.pop(name)) is not None}
        command(reading=ReadOptions(**given), **arguments)

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "reading"]
    shared = [
        inspect.Parameter(name, own[0].KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in _READING.items()
    ]
    with_options.__signature__ = inspect.Signature(own + shared)  # type: ignore[attr-defined]
    with_options.__annotations__ = {p.name: p.annotation for p in own + shared}
    return with_options


def _periods(given: list[float] | None) -> list[float] | str:
    return [period for period in given if period] if given else "auto"


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"jaxcp {version('jaxcp')}")
        raise typer.Exit


@app.callback()
def _jaxcp(
    _: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Find changes in series.

    \b
    Examples:
      jaxcp detect sales.csv --time date --plot sales.png
      jaxcp screen plant.parquet --exclude fault
      jaxcp monitor runs.csv --recent 3 --direction down --fail-on-change
      jaxcp study --quick
    """


@app.command()
@_reads_a_table
def detect(
    files: Files,
    reading: ReadOptions,
    column: Columns = None,
    time: Time = None,
    exclude: Exclude = None,
    period: Period = None,
    weights: Weights = None,
    json: Json = False,
    plot: Plot = None,
    alpha: Alpha = 0.05,
    seed: Seed = 0,
    reduce: Reduce = None,
    batch: Batch = None,
) -> None:
    """Say whether a series changed, when, and by how much.

    \b
    Examples:
      jaxcp detect nile.csv --time time
      jaxcp detect runs.xlsx --column yield --column purity --plot changes.png
      cat metrics.csv | jaxcp detect - --json
    """
    from jaxcp import detect
    from jaxcp.cli.analyses import Output, Selection, run_on_series

    chosen = Selection(column or (), exclude or (), (), time, weights, reduce, batch)
    run_on_series(
        detect, files, reading, chosen, Output(json, plot), alpha=alpha, seed=seed, period=_periods(period)
    )


@app.command()
@_reads_a_table
def screen(
    files: Files,
    reading: ReadOptions,
    by: By = None,
    column: Columns = None,
    time: Time = None,
    exclude: Exclude = None,
    period: Period = None,
    weights: Weights = None,
    json: Json = False,
    plot: Plot = None,
    alpha: Alpha = 0.05,
    control: Annotated[
        Literal["family-wise", "false-discovery"], Option(help="The error rate that --alpha holds.")
    ] = "family-wise",
    seed: Seed = 0,
    reduce: Reduce = None,
    batch: Batch = None,
) -> None:
    """Find which of many columns, or of a long table's series, changed.

    \b
    Examples:
      jaxcp screen batch_end.csv --exclude fault
      jaxcp screen sales.csv --by store
      jaxcp screen historian.csv --reduce mean --batch lot
      jaxcp screen all_rows.csv --reduce last --time "Time (h)"
    """
    from jaxcp import screen
    from jaxcp.cli.analyses import Output, Selection, run_on_series

    chosen = Selection(column or (), exclude or (), by or (), time, weights, reduce, batch)
    settings = {"alpha": alpha, "seed": seed, "control": control, "period": _periods(period)}
    run_on_series(screen, files, reading, chosen, Output(json, plot), **settings)


@app.command()
@_reads_a_table
def monitor(
    files: Files,
    reading: ReadOptions,
    recent: Annotated[int, Option(min=1, metavar="N", help="How many of the latest rows to judge.")] = 15,
    reference: Annotated[
        int | None,
        _text("N", "How many rows before those to compare with; by default, since the last change."),
    ] = None,
    direction: Annotated[Literal["both", "up", "down"], Option(help="Which way a change counts.")] = "both",
    min_change: Annotated[
        float, Option(metavar="SHARE", help="The least change that counts, such as 0.05 of the level.")
    ] = 0.0,
    fail_on_change: Annotated[
        bool, Option("--fail-on-change", help="Exit with status 1 on a change.")
    ] = False,
    by: By = None,
    column: Columns = None,
    time: Time = None,
    exclude: Exclude = None,
    period: Period = None,
    weights: Weights = None,
    json: Json = False,
    plot: Plot = None,
    alpha: Alpha = 0.05,
    seed: Seed = 0,
    reduce: Reduce = None,
    batch: Batch = None,
) -> None:
    """Say whether the latest rows have left the reference period.

    \b
    Examples:
      jaxcp monitor batches.csv --column yield
      jaxcp monitor runs.csv --by benchmark --recent 3 --direction down --min-change 0.05 --fail-on-change
    """
    from jaxcp import monitor
    from jaxcp.cli.analyses import Output, Selection, run_on_series

    chosen = Selection(column or (), exclude or (), by or (), time, weights, reduce, batch)
    gate = {"recent": recent, "reference": reference, "direction": direction, "min_change": min_change}
    settings = {"alpha": alpha, "seed": seed, "period": _periods(period)}
    report = run_on_series(monitor, files, reading, chosen, Output(json, plot), **gate, **settings)
    if fail_on_change and report.verdict == "change":
        raise typer.Exit(CHANGED)


@app.command()
@_reads_a_table
def wave(
    files: Files,
    reading: ReadOptions,
    geo: Annotated[str, _text("NAME", "The column of geos.")],
    period: Annotated[str, _text("NAME", "The column of dates or period numbers.")],
    outcome: Annotated[str, _text("NAME", "The column of outcomes.")],
    cell: Annotated[str | None, _text("NAME", "The column of cells, here or in --assignment.")] = None,
    assignment: Annotated[str | None, _text("FILE", "A table of each geo's cell.")] = None,
    control: Annotated[str | None, _text("VALUE", "The control cell; by default the first.")] = None,
    start: Annotated[str | None, _text("P", "The first test period; by default that of the spend.")] = None,
    end: Annotated[str | None, _text("P", "The last test period; by default that of the spend.")] = None,
    spend: Annotated[
        list[str] | None, _text("NAME", "Spend, which shows the test periods; by default spend or cost.")
    ] = None,
    plan: Annotated[
        int | None,
        _text("PERIODS", "Say how large a shock a test of this length would catch, from past data."),
    ] = None,
    cell_sizes: Annotated[
        str | None, _text("N,N...", "With --plan and no --cell: the geos in each cell.")
    ] = None,
    json: Json = False,
    plot: Plot = None,
    alpha: Alpha = 0.05,
    seed: Seed = 0,
) -> None:
    """Check a geo experiment for a shock to some of its cells, or to a few large geos.

    \b
    Examples:
      jaxcp wave past.csv --geo geo --period date --outcome sales --plan 28 --cell-sizes 50,50
      jaxcp wave sales.csv --geo geo --period date --outcome sales \\
        --cell group --assignment groups.csv --start 2015-02-16 --end 2015-03-15
    """
    from jaxcp.cli.analyses import Output, run_wave

    if cell_sizes is not None and (
        plan is None or cell or assignment or not re.fullmatch(r"\d+(, ?\d+)+", cell_sizes)
    ):
        raise ValueError("--cell-sizes takes sizes such as 50,50; it goes with --plan, in place of --cell")
    if cell is None and cell_sizes is None:
        raise ValueError("name the column of cells with --cell, or with --plan give --cell-sizes")
    layout = {"geo": geo, "period": period, "outcome": outcome, "cell": cell, "assignment": assignment}
    window = {"control": control, "start": start, "end": end, "spend": spend or []}
    sizes = cell_sizes and [int(size) for size in cell_sizes.split(",")]
    design = {} if plan is None else {"num_periods": plan, "cell_sizes": sizes}
    run_wave(files, reading, Output(json, plot), layout | window, design, alpha=alpha, seed=seed)


@app.command()
def study(
    quick: Annotated[bool, Option("--quick", help="Use fewer series than the study did.")] = False,
    seed: Seed = 0,
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write to.")] = Path("jaxcp-study"),
    indpensim: Annotated[
        str | None, _text("FILE", "IndPenSim's table, to add the case study and the screen.")
    ] = None,
    join_names: JoinNames = None,
    distributed: Annotated[
        bool, Option("--distributed", help="Share the work with the job's other processes, as under srun.")
    ] = False,
) -> None:
    """Rerun the published comparison of five detectors.

    \b
    Examples:
      jaxcp study --quick
      jaxcp study --indpensim batch_end_all_channels.csv --out results
    """
    stop_at_ctrl_c()
    from jaxcp.cli.run_study import run_study

    run_study(quick, seed, out, indpensim, join_names, distributed)
