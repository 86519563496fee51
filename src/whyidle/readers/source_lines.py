"""Reads the user's source code around a blamed line, with possible secrets masked."""

from __future__ import annotations

import contextlib
import itertools
import os
import tokenize

from whyidle.masking import masked_source
from whyidle.model.run import Run

CONTEXT_LINES = 4
LONGEST_LINE_CHARS = 200


def source_around(where: str | None, run: Run) -> dict[int, str]:
    """Return the lines around a "file.py:12", by line number.

    There are none if the file has changed since the run began, as its lines may then have moved.
    """
    name, _, number = (where or "").rpartition(":")
    if not name.endswith(".py") or not number.isdecimal() or not run.cwd:
        return {}
    path = os.path.join(run.cwd, name)
    first = max(int(number) - CONTEXT_LINES, 1)
    last = int(number) + CONTEXT_LINES
    with contextlib.suppress(OSError, SyntaxError, ValueError, tokenize.TokenError):
        if os.path.isfile(path) and os.path.getmtime(path) <= (run.started_unix_s or 0):
            with tokenize.open(path) as file:
                masked = masked_source(file.read().removesuffix("\n"))
            lines = itertools.islice(enumerate(masked, 1), first - 1, last)
            return {at: line.rstrip()[:LONGEST_LINE_CHARS].expandtabs(4) for at, line in lines}
    return {}
