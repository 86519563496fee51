"""whyidle's own words go to stderr, so that stdout stays the job's or the JSON's."""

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

QUIET_FOR_S = 1.0
# In a log file, each update is a line of its own.
UPDATE_S = {True: 0.2, False: 10.0}


class Parser(argparse.ArgumentParser):
    """A parser whose complaints, which quote the user's words, are inert too."""

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def show(text: str) -> None:
    # A closed terminal or pipe must not change how the job is seen to end.
    with contextlib.suppress(OSError, AttributeError):
        sys.stderr.write(text)
        sys.stderr.flush()


def say(message: str) -> None:
    show(f"whyidle: {printable(message)}\n")


def write(text: str) -> None:
    """A command's result, on stdout."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    except BrokenPipeError:  # As under `| head`. Python would complain again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def would_be_lost(path: Path, suffixes: tuple[str, ...]) -> bool:
    """Only a file of the same kind is replaced: `--html trace.json` is a slip."""
    return path.is_file() and path.suffix.lower() not in suffixes and path.stat().st_size > 0


def write_page(path: Path, text: str) -> None:
    try:
        if would_be_lost(path, (".html", ".htm")):
            raise WhyidleError(f"{path} exists and is no .html file; give --html another name")
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise WhyidleError(f"cannot write to {path} ({error.strerror})") from None


@contextlib.contextmanager
def showing_progress() -> Iterator[Callable[[Path, float], None]]:
    is_a_terminal, has_shown = bool(sys.stderr and sys.stderr.isatty()), False
    due_s = time.monotonic() + max(QUIET_FOR_S, UPDATE_S[is_a_terminal])

    def progress(path: Path, share: float) -> None:
        nonlocal due_s, has_shown
        if time.monotonic() >= due_s:
            due_s, has_shown = time.monotonic() + UPDATE_S[is_a_terminal], True
            line = f"whyidle: reading {printable(path.name)[-50:]}: {share:.0%}"
            show(f"\r{line}\x1b[K" if is_a_terminal else f"{line}\n")

    try:
        yield progress
    finally:
        if has_shown and is_a_terminal:
            show("\r\x1b[K")
