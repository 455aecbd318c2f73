"""What the command writes."""

import os
import sys


def print_report(text: str) -> None:
    """A reader that stops early, as `head` does, is no error: the plot and the exit status are still due."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail too
