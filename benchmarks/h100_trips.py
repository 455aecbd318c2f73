"""Count what a GPU's open loops and branches do on an input, by running its program on a CPU."""

import contextlib
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import jax
from jax import lax

from jaxcp.backend.platforms import known_platform

SCOPE = "counted_"  # the compiled program keeps this name for each loop and branch


def place_in_jaxcp():
    """The innermost line of jaxcp that is running."""
    frame = sys._getframe()
    while frame and not frame.f_globals["__name__"].startswith("jaxcp."):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).stem}_{frame.f_lineno}" if frame else "outside"


@contextlib.contextmanager
def naming_control_flow(tally=None):
    """Trace a GPU's program with a name for each loop and branch. With a `tally`, running it counts them there."""
    while_loop, fori_loop, cond, switch = lax.while_loop, lax.fori_loop, lax.cond, lax.switch

    def count(*key):
        if tally is not None:
            jax.debug.callback(lambda: tally.update([key]))

    def named(run, *sides, name=""):
        site = place_in_jaxcp() + name

        def counting(index, side):
            return lambda *args: (count(site, index), side(*args))[1]

        count(site, "entered")
        with jax.named_scope(SCOPE + site):
            return run(*(counting(index, side) for index, side in enumerate(sides)))

    def named_while_loop(goes_on, body, start):
        return named(lambda body: while_loop(goes_on, body, start), body, name="_" + body.__name__)

    def named_fori_loop(first, end, body, start, **options):
        if isinstance(first, int) and isinstance(end, int):
            return fori_loop(first, end, body, start, **options)
        return named(lambda body: fori_loop(first, end, body, start, **options), body)

    def named_cond(holds, if_so, if_not, *args):
        return named(lambda if_not, if_so: cond(holds, if_so, if_not, *args), if_not, if_so)

    def named_switch(index, sides, *args):
        return named(lambda *sides: switch(index, sides, *args), *sides)

    replaced = {
        "while_loop": named_while_loop,
        "fori_loop": named_fori_loop,
        "cond": named_cond,
        "switch": named_switch,
    }
    jax.clear_caches()
    with mock.patch.multiple(lax, **replaced), known_platform("gpu"):
        yield
    jax.clear_caches()


def mean_runs(function, *inputs):
    """How often a loop's body or a branch's side runs each time that it is reached, by `(name, side)`."""
    tally = Counter()
    with naming_control_flow(tally):
        jax.block_until_ready(jax.jit(function)(*inputs))
        jax.effects_barrier()
    return Counter({(site, side): count / tally[site, "entered"] for (site, side), count in tally.items()})
