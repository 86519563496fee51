"""Tells the user's code from their libraries'."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from types import FrameType

_OWN = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_LIBRARIES = (_OWN + os.sep, os.path.dirname(os.__file__) + os.sep, "<frozen")


def user_line(innermost_first: Iterable[tuple[FrameType, int]]) -> str | None:
    """`file:line` of the first frame that belongs to no library."""
    for frame, line in innermost_first:
        path = frame.f_code.co_filename
        if not path.startswith(_LIBRARIES) and "-packages" + os.sep not in path:
            return f"{path}:{line}"
    return None


def callers() -> Iterator[tuple[FrameType, int]]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame, frame.f_lineno
        frame = frame.f_back
