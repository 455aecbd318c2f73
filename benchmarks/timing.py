"""Time a call, and print a table of ratios."""

import time
from typing import NamedTuple

import jax


class Timing(NamedTuple):
    result: object
    seconds: float  # the best warm call
    first: float  # the first call, which compiles


def timed(call, budget=1.0, repeats=2):
    """Call once to warm up, then repeat for about `budget` seconds and keep the fastest. `repeats` is the fewest."""

    def once():
        start = time.perf_counter()
        result = jax.block_until_ready(call())
        return result, time.perf_counter() - start

    result, first = once()
    deadline, warm = time.perf_counter() + budget, []
    while repeats and (len(warm) < repeats or time.perf_counter() < deadline):
        warm.append(once()[1])
    return Timing(result, min(warm, default=first), first)


def duration(seconds):
    unit, size = next(
        pair for pair in (("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("ns", 0)) if seconds >= pair[1]
    )
    return f"{seconds / (size or 1e-9):.3g} {unit}"


class Row(NamedTuple):
    """One line of the table. Times are divided by `count` items, such as points."""

    work: str
    peer: str
    ours: Timing
    theirs: Timing
    count: float
    item: str

    HEADER = "| work | jaxcp | peer | its time | ratio | compile |\n" + "| --- " * 6 + "|"

    def __str__(self):
        ratio = self.theirs.seconds / self.ours.seconds
        ours, theirs = (f"{duration(t.seconds / self.count)}/{self.item}" for t in (self.ours, self.theirs))
        compiling = max(self.ours.first - self.ours.seconds, 0)
        compiling = f"{compiling:.1f} s" if compiling >= 0.05 else ""
        return f"| {self.work} | {ours} | {self.peer} | {theirs} | **{ratio:.3g}×** | {compiling} |"
