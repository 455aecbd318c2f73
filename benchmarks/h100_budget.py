"""What each array function would cost on an H100, by a model: `python -m benchmarks.h100_budget [CASE...]`.

It needs Python 3.12 or later and the `cuda` extra, but no card.
"""

import os
import sys

os.environ["JAX_PLATFORMS"] = "cpu"  # the CUDA plugin then loads without a driver

from benchmarks.gpu_cases import EXAMPLES, chosen, described
from benchmarks.h100_model import measure

if __name__ == "__main__":
    cases = chosen(sys.argv[1:])
    print("| case | input | kernels | open loops | scratch, GB | modelled ms |\n" + "| --- " * 6 + "|")
    for name, (function, inputs) in cases.items():
        example = EXAMPLES[name](inputs[0][0]) if name in EXAMPLES else None
        budget, scratch = measure(function, *inputs, example=example)
        cells = f"{budget.kernels:,.0f} | {budget.open_loops:,} | {scratch / 1e9:.2f} | {budget.seconds * 1e3:,.1f}"
        print(f"| `{name}` | {described(inputs)} | {cells} |", flush=True)
