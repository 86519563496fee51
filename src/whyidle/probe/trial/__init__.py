"""Turns a job into one of `tune`'s trials: short, changed in one way, and unable to do harm."""

from __future__ import annotations

import importlib
import os

from whyidle.probe.import_hook import when_imported
from whyidle.probe.writer import warn


def leave_hooks_out() -> None:
    """Keep the probe from installing the hooks that a trial which only times steps does without."""
    from whyidle.probe.hooks import MEASURES
    from whyidle.probe.trial.plan import plan

    for hook in MEASURES.keys() - (plan["only_hooks"] or MEASURES):
        del MEASURES[hook]


def begin() -> None:
    """Install the trial's hooks.

    Unlike the rest of the probe, this ends the job if it fails, since nothing may run unguarded.
    """
    _install("file_calls", "trackers", "sockets")
    leave_hooks_out()
    from whyidle.probe.trial.plan import plan

    observer = "record_batches"
    if plan["only_hooks"]:
        observer = "timing_only"
    when_imported(
        "torch", lambda _: _install("start_and_stop", "loaders", observer, "loop_patches")
    )


def _install(*modules: str) -> None:
    try:
        for module in modules:
            importlib.import_module(f"{__name__}.{module}").install()
    except Exception as error:  # noqa: BLE001
        warn(f"this process cannot be made a trial ({type(error).__name__}: {error})")
        os._exit(1)
