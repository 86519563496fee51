"""Has Landlock refuse a process's writes, and its children's, outside some folders."""

from __future__ import annotations

import contextlib
import os
import struct
import sys

from whyidle.launch import linux

# These numbers are the same on every architecture but Alpha.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_THE_VERSION = _PATH_BENEATH = 1
# The first versions that cover truncating (Linux 6.2), signals (6.12) and Unix sockets.
_LEAST_VERSION, _SIGNALS_VERSION, _SOCKETS_VERSION = 3, 6, 9

_WRITE_FILE, _TRUNCATE, _RESOLVE_UNIX = 1 << 1, 1 << 14, 1 << 16
_MAKE_REMOVE_OR_MOVE = sum(1 << bit for bit in range(4, 14))  # Any kind of entry.
_SCOPE_SIGNAL = 1 << 1


def _version() -> int:
    with contextlib.suppress(OSError):
        if sys.platform == "linux":
            return linux.call("syscall", _CREATE_RULESET, None, 0, _ASK_THE_VERSION)
    return 0


def is_available() -> bool:
    return _version() >= _LEAST_VERSION


def confine(writable: list[str], sockets: list[str] | None) -> None:
    """Allow writes only under `writable` and, where the kernel can, no signal to other processes.

    Unless `sockets` is None, a Unix socket must be among them or under `writable` too.
    """
    version = _version()
    connecting = _RESOLVE_UNIX if sockets is not None and version >= _SOCKETS_VERSION else 0
    on_a_file = _WRITE_FILE | _TRUNCATE | connecting
    on_a_folder = on_a_file | _MAKE_REMOVE_OR_MOVE
    scopes = _SCOPE_SIGNAL if version >= _SIGNALS_VERSION else 0
    handled = struct.pack("=QQQ", on_a_folder, 0, scopes)
    ruleset = linux.call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    for path in filter(os.path.exists, [*writable, *(sockets or ())]):
        rights = on_a_folder if os.path.isdir(path) else on_a_file
        place = os.open(path, os.O_PATH)
        linux.call(
            "syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, place), 0
        )
        os.close(place)
    linux.forbid_new_privileges()
    linux.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
