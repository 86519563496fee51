"""Finds the Python code that a backward pass runs on the autograd engine's own threads.

For a device, the engine runs gradient hooks and custom backward functions on a thread of its own,
while the training thread only waits.
"""

from __future__ import annotations

import sys
import threading
from itertools import chain, starmap

from whyidle.probe import hidden_thread
from whyidle.probe.stacks import frames, walk


def current_stack() -> list[walk.Position]:
    """Return the stack of a thread that native code started, if one is running Python now."""
    started_by_python = threading._active  # type: ignore[attr-defined]
    # As in `walk`, C functions alone handle the frames.
    for ident in list(chain.from_iterable(starmap(sys._current_frames, [()]))):
        thread = started_by_python.get(ident)
        if thread is not None and not isinstance(thread, threading._DummyThread):
            continue
        stack = walk.stack_of(ident)
        if stack and frames.library_of(stack[-1][0].co_filename) != hidden_thread.__name__:
            return stack
    return []
