"""Has Landlock refuse a process's writes, and its children's, outside some folders."""

from __future__ import annotations

import contextlib
import os
import struct
import sys

from whyidle.launch import linux

# These system call numbers are the same on every architecture but Alpha.
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446

_MIN_VERSION = 3  # The first that covers truncating (Linux 6.2).
_SIGNALS_VERSION = 6  # The first that covers signals (Linux 6.12).
_SOCKETS_VERSION = 9  # The first that covers Unix sockets.

# From <linux/landlock.h>.
_CREATE_RULESET_VERSION = 1
_RULE_PATH_BENEATH = 1
_WRITE_FILE = 1 << 1
_TRUNCATE = 1 << 14
_RESOLVE_UNIX = 1 << 16
_MAKE_REMOVE_OR_MOVE = sum(1 << bit for bit in range(4, 14))  # Any kind of entry.
_SCOPE_SIGNAL = 1 << 1


def _version() -> int:
    with contextlib.suppress(OSError):
        if sys.platform == "linux":
            return linux.call("syscall", _CREATE_RULESET, None, 0, _CREATE_RULESET_VERSION)
    return 0


def is_available() -> bool:
    return _version() >= _MIN_VERSION


def confine(writable: list[str], sockets: list[str] | None) -> None:
    """Allow writes only under `writable` and, where the kernel can, no signal to other processes.

    Unless `sockets` is None, a Unix socket must be among them or under `writable` too.
    """
    version = _version()
    file_rights = _WRITE_FILE | _TRUNCATE
    if sockets is not None and version >= _SOCKETS_VERSION:
        file_rights |= _RESOLVE_UNIX
    folder_rights = file_rights | _MAKE_REMOVE_OR_MOVE
    scopes = 0
    if version >= _SIGNALS_VERSION:
        scopes = _SCOPE_SIGNAL
    attributes = struct.pack("=QQQ", folder_rights, 0, scopes)
    ruleset = linux.call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    for path in filter(os.path.exists, [*writable, *(sockets or ())]):
        rights = folder_rights if os.path.isdir(path) else file_rights
        path_fd = os.open(path, os.O_PATH)
        rule = struct.pack("=Qi", rights, path_fd)
        linux.call("syscall", _ADD_RULE, ruleset, _RULE_PATH_BENEATH, rule, 0)
        os.close(path_fd)
    linux.forbid_new_privileges()
    linux.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
