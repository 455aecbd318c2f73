"""`jaxcp screen --by` and `monitor --by` on a long CSV: `python -m benchmarks.tables [SERIES]...`, on Linux.

Each command runs on one core, with an empty cache of programs. Polars alone reading the file is the floor.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

ROWS, STEP_AT, CHANGED_EVERY = 365, 355, 100


def write_table(path, count):
    """Daily sales by store, date by date. One store in a hundred drops by ten sds."""
    store, rng = np.arange(count), np.random.default_rng(0)
    names = pl.Series([f"store {number}" for number in store])
    with path.open("wb") as file:
        for day in range(ROWS):
            sales = rng.normal(100, 2, count) - 20 * (store % CHANGED_EVERY == 0) * (day >= STEP_AT)
            date = str(np.datetime64("2024-01-01") + day)
            rows = pl.DataFrame({"date": date, "store": names, "sales": sales.round(2)})
            rows.write_csv(file, include_header=not day)


def run(arguments, folder):
    """What it printed, its seconds, and its peak memory in GB."""
    core, start = min(os.sched_getaffinity(0)), time.perf_counter()
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": tempfile.mkdtemp(dir=folder)}
    command = ["taskset", "-c", str(core), sys.executable, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        printed = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return printed, time.perf_counter() - start, usage.ru_maxrss / 2**20


def main(counts):
    print("| work | series | seconds | GB | changes found |\n" + "| --- " * 5 + "|")
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "sales.csv"
            write_table(path, count)
            _, seconds, memory = run(["-c", f"import polars; polars.read_csv({str(path)!r})"], folder)
            print(f"| `polars.read_csv` | {count:,} | {seconds:.1f} | {memory:.2f} | |")
            for command in ("screen", "monitor"):
                arguments = ["-m", "jaxcp", command, str(path), "--by", "store", "--json"]
                printed, seconds, memory = run(arguments, folder)
                found = sum(row["changepoints"] == [STEP_AT] for row in json.loads(printed)["rows"])
                share = f"{found:,} of {len(range(0, count, CHANGED_EVERY)):,}"
                print(f"| `jaxcp {command} --by` | {count:,} | {seconds:.1f} | {memory:.2f} | {share} |")


if __name__ == "__main__":
    main([int(count) for count in sys.argv[1:]] or [10_000])
