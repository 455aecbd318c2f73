"""`jaxcp study` as a whole process with an empty compilation cache, beside the NumPy loop."""

import csv
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.numpy_study import Study
from benchmarks.timing import Row, Timing


def run_study(folder):
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"}
    start = time.perf_counter()
    command = [sys.executable, "-m", "jaxcp", "study", "--out", folder]
    subprocess.run(command, env=environment, check=True, capture_output=True)
    return time.perf_counter() - start


def rows(options):
    with tempfile.TemporaryDirectory() as folder:
        cold, cached = run_study(folder), run_study(folder)
        table = list(csv.DictReader(Path(folder, "matched_power.csv").read_text().splitlines()))
    gigabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
    start = time.perf_counter()
    matched = Study(options.study_share).run()
    seconds = (time.perf_counter() - start) / options.study_share
    for row in table:
        if row["detector"] in ("bic", "robin"):
            theirs = matched[row["noise"], int(row["n"])][int(row["detector"] == "robin")]
            error = float(row["power_se"]) * (1 + 1 / options.study_share) ** 0.5
            assert abs(float(row["power"]) - theirs) < 4.5 * error, (row, theirs)
    peer = "a NumPy loop" + ("" if options.study_share == 1 else f", scaled from {options.study_share:.0%}")
    loop = Timing(None, seconds, seconds)
    yield Row(f"`jaxcp study`, cold, {gigabytes:.2f} GB", peer, Timing(None, cold, cold), loop, 1, "run")
    yield Row("the same, with its compilation cache", peer, Timing(None, cached, cached), loop, 1, "run")
