"""The `jaxcp` command."""

import importlib.util
import io
import sys

_EXTRA = ("typer", "polars", "matplotlib", "jinja2", "python_calamine")
_BAD_INPUT = 2
_INTERRUPTED = 130  # as a shell reports Ctrl-C


def main() -> None:
    """Run the command line. Bad input ends with one line on standard error, and status 2."""
    if absent := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        _fail(
            f"the command line needs the cli extra ({absent[0]} is missing). In a clone, run: pip install '.[cli]'"
        )

    import typer

    from jaxcp.cli.commands import app

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a legacy console can't show φ or ±
    try:
        sys.exit(app(args=sys.argv[1:] or ["--help"], prog_name="jaxcp", standalone_mode=False))
    except typer.Abort:
        sys.exit(_INTERRUPTED)
    except typer.TyperException as error:
        _fail(error.format_message())
    except ValueError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))


def _fail(cause: str) -> None:
    line = "".join(char if char.isprintable() else " " for char in cause)
    print(f"jaxcp: {line}", file=sys.stderr)
    sys.exit(_BAD_INPUT)
