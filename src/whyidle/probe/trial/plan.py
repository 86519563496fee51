"""Reads the plan that `tune` wrote for this trial, and logs events for `tune` to read."""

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
overlay = Overlay(**plan["overlay"])
cache_overlay = Overlay(plan["cache_overlay_root"], {}, [], keeps_links_inside=True)

_logged: set[str] = set()


def log_event(event: str, **fields: Any) -> None:
    """Append the event to the trial's event file, unless this process has already done so."""
    line = json.dumps({"event": event, **fields})
    if line not in _logged:
        _logged.add(line)
        with open(plan["events_path"], "a", encoding="ascii") as file:
            file.write(line + "\n")


def callers_line() -> str | None:
    """Return the `file:line` that called this function's caller, if it is in the user's code."""
    frame = sys._getframe(2)
    path = frame.f_code.co_filename
    if frames.library_of(path):
        return None
    return f"{overlay.canonical_path(path)}:{frame.f_lineno}"
