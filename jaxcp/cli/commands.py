"""The commands' arguments. Each imports its work only when it runs, so that help answers at once."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def _jaxcp() -> None:
    """Find changes in series."""


@app.command()
def study(
    quick: Annotated[bool, Option("--quick", help="Use fewer series than the study did.")] = False,
    seed: Annotated[int, Option(min=0, max=2**31 - 1, metavar="N", help="The random seed.")] = 0,
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write to.")] = Path("jaxcp-study"),
    indpensim: Annotated[
        str | None, Option(metavar="FILE", help="IndPenSim's table, to add the case study and the screen.")
    ] = None,
    distributed: Annotated[
        bool, Option("--distributed", help="Share the work with the job's other processes, as under srun.")
    ] = False,
) -> None:
    """Rerun the published comparison of five detectors, and judge its 18 claims.

    \b
    Examples:
      jaxcp study --quick
      jaxcp study --indpensim batch_end_all_channels.csv --out results
    """
    from jaxcp.cli.run_study import run_study

    run_study(quick, seed, out, indpensim, distributed)
