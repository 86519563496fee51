"""whyidle's own words go to stderr, so that stdout stays the job's or the JSON's."""

from __future__ import annotations

import contextlib
import sys


def show(text: str) -> None:
    # A closed terminal or pipe must not change how the job is seen to end.
    with contextlib.suppress(OSError, AttributeError):
        sys.stderr.write(text)
        sys.stderr.flush()


def say(message: str) -> None:
    show(f"whyidle: {message}\n")
