"""Messages and progress bars. They go to standard error, which leaves standard output to results."""

import os
import shlex
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import TextIO

_FIRST_RUN_MESSAGE = "First run: compiling for this computer, which takes a few seconds. Later runs start at once."
_NO_CACHE_MESSAGE = (
    "Compiling without a writable cache. To compile only once, set NUMBA_CACHE_DIR to a writable directory."
)


def escape_control_characters(text: str) -> str:
    """Escape control characters: names from users' files must not act as terminal codes."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def print_message(message: str) -> None:
    """Print ``message`` to standard error, without markup. A closed stream does not stop the command."""
    with suppress(OSError):
        _write_line(escape_control_characters(message), sys.stderr)


def print_result(result: object) -> None:
    """Print a result to standard output."""
    _write_line(str(result), sys.stdout)


def _write_line(text: str, stream: TextIO | None) -> None:
    if stream is None:
        return
    try:
        print(text, file=stream, flush=True)
    except OSError:
        # Python would otherwise flush the buffer again at exit, and print a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise


def format_command(*arguments: object) -> str:
    """Return a laneweave command that can be pasted into a shell."""
    return shlex.join(["laneweave", *map(str, arguments)])


def print_dropped(*counts: Mapping[str, int]) -> None:
    """Print the total of ``counts`` for each drop reason."""
    for reason, count in sum(map(Counter, counts), Counter[str]()).items():
        print_message(f"Dropped {reason}: {count:,}")


def show_progress[T](items: Iterable[T], description: str, total: int, /) -> Iterable[T]:
    """Show a progress bar while ``items`` is consumed, if standard error is a terminal."""
    if total < 2 or not (sys.stderr and sys.stderr.isatty()):
        return items
    from rich.console import Console
    from rich.progress import track

    return track(items, description, total, console=Console(stderr=True), transient=True)


@cache
def announce_compiling() -> None:
    """Print one message when numba starts compiling. Loading cached kernels prints nothing."""
    from numba.core import event

    from laneweave.geometry.jit import UNCACHED_KERNELS

    class CompileListener(event.Listener):
        has_printed = False

        def on_start(self, _: object) -> None:
            if not self.has_printed:
                self.has_printed = True
                print_message(_NO_CACHE_MESSAGE if UNCACHED_KERNELS else _FIRST_RUN_MESSAGE)

        def on_end(self, _: object) -> None:
            pass

    event.register("numba:compile", CompileListener())
