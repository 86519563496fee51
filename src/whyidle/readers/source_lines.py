"""The source around a blamed line, less whatever may be a secret."""

from __future__ import annotations

import contextlib
import itertools
import os
import tokenize

from whyidle.masking import masked_source
from whyidle.model.run import Run

AROUND, LONGEST_LINE = 4, 200


def source_around(where: str | None, run: Run) -> dict[int, str]:
    """Nothing if the file has changed since the run began, as its lines may then have moved."""
    name, _, number = (where or "").rpartition(":")
    if not name.endswith(".py") or not number.isdecimal() or not run.cwd:
        return {}
    path, first = os.path.join(run.cwd, name), max(int(number) - AROUND, 1)
    with contextlib.suppress(OSError, SyntaxError, ValueError, tokenize.TokenError):
        if os.path.isfile(path) and os.path.getmtime(path) <= (run.started_unix_s or 0):
            with tokenize.open(path) as file:
                masked = masked_source(file.read().removesuffix("\n"))
            lines = itertools.islice(enumerate(masked, 1), first - 1, int(number) + AROUND)
            return {at: line.rstrip()[:LONGEST_LINE].expandtabs(4) for at, line in lines}
    return {}
