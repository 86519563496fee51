"""Prints results on stdout, and messages and progress on stderr, so that pipes stay clean."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from whyidle.errors import WhyidleError
from whyidle.escaping import printable

PROGRESS_DELAY_S = 1.0  # A quick read shows no progress.
TERMINAL_PERIOD_S = 0.2
LOG_PERIOD_S = 10.0  # In a log file, each update is a line of its own.


class Parser(argparse.ArgumentParser):
    """An argument parser that escapes its error messages, since they quote the user's input."""

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def show(text: str) -> None:
    """Write to stderr, and ignore failure: a closed terminal must not change the exit status."""
    with contextlib.suppress(OSError, AttributeError):
        sys.stderr.write(text)
        sys.stderr.flush()


def say(message: str) -> None:
    """Print a one-line message on stderr."""
    show(f"whyidle: {printable(message)}\n")


def write(text: str) -> None:
    """Print a command's result on stdout."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    except BrokenPipeError:  # As under `| head`. Python would complain again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def would_be_lost(path: Path, suffixes: tuple[str, ...]) -> bool:
    """Return whether writing here would destroy another kind of file, as `--html t.json` would."""
    return path.is_file() and path.suffix.lower() not in suffixes and path.stat().st_size > 0


def write_page(path: Path, text: str) -> None:
    try:
        if would_be_lost(path, (".html", ".htm")):
            raise WhyidleError(f"{path} exists and is no .html file; give --html another name")
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise WhyidleError(f"cannot write to {path} ({error.strerror})") from None


def stderr_is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


@contextlib.contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    """Yield a function that redraws one line on a terminal, and prints a new line elsewhere."""
    if not stderr_is_terminal():
        yield say
        return
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    console = Console(stderr=True, soft_wrap=True)
    column = TextColumn("whyidle: {task.description}", markup=False)
    display = Progress(
        column, console=console, transient=True, auto_refresh=False, redirect_stdout=False
    )
    task = display.add_task("")

    def redraw(text: str) -> None:
        with contextlib.suppress(OSError):  # The terminal may have closed.
            display.update(task, description=printable(text), refresh=True)
            if not display.live.is_started:
                display.start()
                console.show_cursor()  # Otherwise Ctrl+Z or a kill would leave it hidden.

    try:
        yield redraw
    finally:
        with contextlib.suppress(OSError):
            display.live.stop()


@contextlib.contextmanager
def reading_progress() -> Iterator[Callable[[Path, float], None]]:
    """Yield the callback that shows what share of a file has been read."""
    period_s = LOG_PERIOD_S
    if stderr_is_terminal():
        period_s = TERMINAL_PERIOD_S
    due_s = time.monotonic() + max(PROGRESS_DELAY_S, period_s)

    with progress_line() as show_line:

        def update(path: Path, share: float) -> None:
            nonlocal due_s
            if time.monotonic() >= due_s:
                due_s = time.monotonic() + period_s
                show_line(f"reading {printable(path.name)[-50:]}: {share:.0%}")

        yield update
