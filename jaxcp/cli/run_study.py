"""`jaxcp study`."""

import textwrap
from pathlib import Path

import jax
from tqdm import tqdm

from jaxcp.base.tables import format_table
from jaxcp.cli.cache import use_compilation_cache
from jaxcp.cli.reading.batches import reduce_batches
from jaxcp.cli.reading.options import ReadOptions
from jaxcp.cli.reading.table import convert, naming, open_files
from jaxcp.study.claims import judge_claims
from jaxcp.study.experiments import EXPERIMENTS, Experiments, Tables
from jaxcp.study.indpensim import NUM_BATCHES, Plant, case_study
from jaxcp.study.report import main_table, write_report

_TIME, _FULL_FILE_MARK = "Time (h)", "Fault reference(Fault_ref:Fault ref)"
_VERDICTS = {True: "holds", False: "FAILS", None: "not judged"}
_EVIDENCE_WIDTH = 92
_EVIDENCE_INDENT = " " * 16  # under the claim's text


def run_study(
    quick: bool, seed: int, out: Path, indpensim: str | None, join_names: str | None, distributed: bool
) -> None:
    """Run every experiment, then write and print the results."""
    if distributed:
        jax.distributed.initialize()
    use_compilation_cache()
    plant = None if indpensim is None else _read_plant(indpensim, join_names)
    is_first = jax.process_index() == 0
    if is_first:
        out.mkdir(parents=True, exist_ok=True)

    experiments = Experiments(jax.random.key(seed), quick)
    steps = dict(EXPERIMENTS)
    if plant is not None:
        steps["case study"] = lambda run: case_study(run.key, plant, run.gaussian_thresholds(NUM_BATCHES))
    tables: Tables = {}
    with tqdm(
        steps.items(), bar_format="{n}/{total} {bar:20} {elapsed} {desc}", leave=False, disable=not is_first
    ) as bar:
        for name, step in bar:
            bar.set_description_str(name)
            tables |= step(experiments)
    if not is_first:
        return

    claims = judge_claims(tables)
    write_report(out, tables, claims, {} if plant is None else plant.assays, seed=seed, quick=quick)
    print("Power (%) at a matched false-positive rate of 5%, ± one standard error\n")
    print(format_table(main_table(tables)), end="\n\n")
    for claim in claims:
        print(f"{claim['number']:>2}  {_VERDICTS[claim['holds']]:<10}  {claim['claim']}")
        if claim["holds"] is not None:
            print(textwrap.indent(textwrap.fill(claim["evidence"], _EVIDENCE_WIDTH), _EVIDENCE_INDENT))
    verdicts = [claim["holds"] for claim in claims]
    unjudged = f", {verdicts.count(None)} need --indpensim FILE" if None in verdicts else ""
    print(
        f"\n{verdicts.count(True)} claims hold, {verdicts.count(False)} fail{unjudged}. Report: {out / 'report.html'}"
    )


def _read_plant(path: str, join_names: str | None) -> Plant:
    options = ReadOptions(join_names=join_names)
    with naming([path]):
        names, blocks = open_files([path], options)
        # The full file has every row of every batch, and no column that numbers them.
        if "batch" not in names and _TIME in names and _FULL_FILE_MARK in names:
            table, _ = reduce_batches(blocks, names, options, "last", None, _TIME, [])
        else:
            table, _ = convert(blocks, names, options)
        table = table.sort("batch") if "batch" in table.columns else table
        return Plant.from_columns({column.name: column.to_numpy() for column in table})
