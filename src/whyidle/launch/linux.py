"""The system calls that Python's standard library lacks."""

from __future__ import annotations

import ctypes
import os
import signal
import sys

# Options of prctl(2).
_SET_PDEATHSIG = 1
_SET_CHILD_SUBREAPER = 36
_SET_NO_NEW_PRIVS = 38

_libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *args: int | bytes | None) -> int:
    """Call a function of the C library, and raise OSError if it fails."""
    c_args = [ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args]
    result: int = getattr(_libc, function)(*c_args)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
    return result


def die_with_parent(parent_pid: int) -> None:
    """Have the kernel kill this process when the thread that forked it ends."""
    if sys.platform == "linux":
        _libc.prctl(_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_pid:
        signal.raise_signal(signal.SIGKILL)


def adopt_orphans() -> None:
    """Make this process the parent of any descendant whose own parent ends."""
    if sys.platform == "linux":
        call("prctl", _SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def forbid_new_privileges() -> None:
    """Disable setuid programs, here and in all descendants."""
    call("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)
