"""Writes out the last marks, and how the process ended."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import time
import traceback
from _thread import get_ident
from multiprocessing import parent_process

from whyidle.probe import pickling
from whyidle.probe.guard import Guard
from whyidle.probe.recorder import recorder
from whyidle.probe.stacks import frames

_guard = Guard("how the process ends")


def write_ending(others_have_stopped: bool) -> None:
    if not recorder.lanes and parent_process() is not None:
        return  # A worker. Any other process leaves a journal to show that it imported torch.
    for thread, lane in list(recorder.lanes.items()):
        # A watchdog that ends a hung job must not touch the trainer's device.
        if lane.events is not None and (others_have_stopped or thread == get_ident()):
            lane.events.resolve_at_exit()
    # At a prompt, the last exception ended nothing.
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    recorder.note(
        "exit",
        unix_s=time.time(),
        error=None if error is None else type(error).__name__,
        where=None
        if error is None
        else frames.user_line(reversed(list(traceback.walk_tb(error.__traceback__)))),
    )
    recorder.flush()


@functools.cache  # Once, whether torch or whyidle.step() asks first.
def install() -> None:
    atexit.register(_guard.run, write_ending, True)
    exit_now = os._exit

    # Forked children of multiprocessing leave through here, and skip atexit.
    @functools.wraps(exit_now)
    def write_and_exit(status: int) -> None:
        try:
            if recorder.lanes:
                _guard.run(write_ending, False)
        finally:
            exit_now(status)

    pickling.put(os, "_exit", write_and_exit)
