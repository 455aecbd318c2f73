"""Keep compiled programs between runs of the command."""

import contextlib
import os
import re
import warnings
from pathlib import Path

import jax

_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '([\w.<>-]+)'")


def use_compilation_cache() -> None:
    """Cache in `JAX_COMPILATION_CACHE_DIR`, else in the user's cache folder if it can be written."""
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        with contextlib.suppress(OSError, RuntimeError):
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxcp"
            folder.mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))
    _drop_entries_that_are_unreadable()


def _drop_entries_that_are_unreadable() -> None:
    """JAX warns of an entry that was cut short and compiles afresh, but never overwrites it."""
    show = warnings.showwarning

    def show_or_drop(message: Warning | str, *where: object) -> None:
        if not (unreadable := _UNREADABLE.match(str(message))):
            return show(message, *where)  # type: ignore[arg-type]
        # The warning names the program but not its shapes, so all its entries go.
        with contextlib.suppress(OSError):
            for entry in Path(jax.config.values["jax_compilation_cache_dir"]).glob(
                f"{unreadable[1]}-*-cache"
            ):
                entry.unlink()

    warnings.filterwarnings("always", _UNREADABLE.pattern)
    warnings.showwarning = show_or_drop  # type: ignore[assignment]
