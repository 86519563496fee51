"""What `tune` asked of this trial, and the facts that the trial tells it in return."""

from __future__ import annotations

import json
import os
import sys
from typing import Any

from whyidle import probe
from whyidle.changes import Changes
from whyidle.probe.stacks import frames
from whyidle.probe.trial.overlay import Overlay

with open(os.environ[probe.TRIAL_VARIABLE], encoding="ascii") as _file:
    plan: dict[str, Any] = json.load(_file)
changes: Changes = plan["changes"]
shadow = Overlay(**plan["shadow"])
cache_view = Overlay(plan["cache_view"], {}, [], keeps_links_inside=True)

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
