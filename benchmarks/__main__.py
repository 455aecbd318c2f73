"""Print the speed table. Each row first checks that jaxcp and its peer agree."""

import argparse
import importlib
import os

# The study is first because a child's peak memory includes its parent's at the fork.
WITH_PEERS = "study", "single_change", "bayes", "segmentation", "detection", "trees", "waves"
GROUPS = *WITH_PEERS, "functions", "costs", "calls", "sweeps", "gpu"

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument(
    "groups",
    nargs="*",
    metavar="GROUP",
    help=f"any of {', '.join(GROUPS)}; by default all, and gpu only if there is one",
)
parser.add_argument("--all-cores", action="store_true", help="do not pin the process to one core")
parser.add_argument(
    "--study-share", type=float, default=1.0, help="run this share of the NumPy study, and scale"
)
options = parser.parse_args()
if unknown := set(options.groups) - set(GROUPS):
    parser.error(f"no such group: {', '.join(unknown)}")
cores = sorted(os.sched_getaffinity(0))
if not options.all_cores:  # before any library sizes its thread pool
    os.sched_setaffinity(0, cores[:1])
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # child processes need the GPU too

import jax  # noqa: E402

from benchmarks.timing import Row  # noqa: E402

print(
    f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {len(os.sched_getaffinity(0))} CPU core(s)\n"
)
jax.block_until_ready(jax.numpy.zeros(1) + 1)  # the back end's start is no function's compile time
groups = options.groups or (GROUPS[:-1] if jax.default_backend() == "cpu" else GROUPS)
if set(groups) & set(WITH_PEERS):
    print(Row.HEADER)
for group in (group for group in WITH_PEERS if group in groups):
    for row in importlib.import_module(f"benchmarks.{group}").rows(options):
        print(row, flush=True)
if "functions" in groups:
    importlib.import_module("benchmarks.functions").print_table()
if "costs" in groups:
    importlib.import_module("benchmarks.costs").print_table()
if "calls" in groups:
    importlib.import_module("benchmarks.whole_calls").print_table(cores)
if "sweeps" in groups:
    importlib.import_module("benchmarks.sweeps").print_table()
if "gpu" in groups:
    importlib.import_module("benchmarks.gpu").print_table()
