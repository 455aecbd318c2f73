"""The `jaxcp` command."""

import importlib.util
import io
import signal
import sys
import traceback

CHANGED = 1  # only with --fail-on-change
_BAD_INPUT = 2
_CRASHED = 3
_EXTRA = ("typer", "matplotlib", "jinja2", "python_calamine")


def main() -> None:
    """Run the command line. Bad input ends with one line on standard error, and status 2."""
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        sys.exit(_run())
    except ValueError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except SystemExit:
        raise
    except BaseException:  # Polars' panics are no Exception; and Python's own status would be CHANGED
        traceback.print_exc()
        sys.exit(_CRASHED)
    finally:
        signal.signal(signal.SIGINT, handler)


def stop_at_ctrl_c() -> None:
    """Python would wait for the compiler or a running program to return. Nothing here needs cleaning up."""
    importlib.import_module("polars")  # first, since it installs a handler that would swallow the signal
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def _run() -> int | None:
    if absent := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        raise ValueError(
            f"the command line needs the cli extra ({absent[0]} is missing). In a clone, run: pip install '.[cli]'"
        )

    import typer

    from jaxcp.cli.commands import app

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a legacy console can't show φ or ±
    try:
        return app(args=sys.argv[1:] or ["--help"], prog_name="jaxcp", standalone_mode=False)
    except typer.TyperException as error:
        raise ValueError(error.format_message()) from None


def _fail(cause: str) -> None:
    line = "".join(char if char.isprintable() else " " for char in cause)
    print(f"jaxcp: {line}", file=sys.stderr)
    sys.exit(_BAD_INPUT)
