"""What `tune` asked of this trial, and the facts that the trial tells it in return."""

from __future__ import annotations

import json
import os
import sys
from typing import Any

from whyidle import probe
from whyidle.changes import Changes
from whyidle.probe import frames
from whyidle.probe.trial.shadow import Shadow

plan: dict[str, Any] = json.loads(os.environ[probe.TRIAL_VARIABLE])
changes: Changes = plan["changes"]
shadow, cache_view = Shadow(**plan["shadow"]), Shadow(**plan["cache_view"])

_told: set[str] = set()


def tell(fact: str, **fields: Any) -> None:
    line = json.dumps({"fact": fact, **fields})
    if line not in _told:
        _told.add(line)
        with open(plan["facts"], "a", encoding="ascii") as file:
            file.write(line + "\n")


def callers_line() -> str | None:
    """Of whoever called the caller, if that is the user's own code."""
    frame = sys._getframe(2)
    path = frame.f_code.co_filename
    return None if frames.library_of(path) else f"{shadow.plain(path)}:{frame.f_lineno}"
