"""Keep compiled programs between runs of the command."""

import contextlib
import os
from pathlib import Path

import jax


def use_compilation_cache() -> None:
    """Cache in `JAX_COMPILATION_CACHE_DIR`, else in the user's cache folder if it can be written."""
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        with contextlib.suppress(OSError, RuntimeError):
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxcp"
            folder.mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))
