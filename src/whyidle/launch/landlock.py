"""Has the kernel refuse a process's writes, and its children's, outside some folders."""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
import sys

# These numbers are the same on every architecture but Alpha.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_THE_VERSION = _PATH_BENEATH = 1
_NO_NEW_PRIVILEGES = 38
# Version 3, of Linux 6.2, is the first that covers truncating.
_LEAST_VERSION = 3

_WRITE_FILE, _REMOVE_DIR, _REMOVE_FILE, _MAKE_REG = 1 << 1, 1 << 4, 1 << 5, 1 << 8
_MAKE_SYM, _REFER, _TRUNCATE = 1 << 12, 1 << 13, 1 << 14
_ON_A_FILE = _WRITE_FILE | _TRUNCATE
_ON_A_FOLDER = _ON_A_FILE | _REMOVE_DIR | _REMOVE_FILE | _MAKE_REG | _MAKE_SYM | _REFER


def _call(number: int, *args: int | bytes | None) -> int:
    words = [ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args]
    result: int = ctypes.CDLL(None, use_errno=True).syscall(ctypes.c_long(number), *words)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result


def is_available() -> bool:
    with contextlib.suppress(OSError):
        if sys.platform == "linux":
            return _call(_CREATE_RULESET, None, 0, _ASK_THE_VERSION) >= _LEAST_VERSION
    return False


def prctl(option: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def allow_writes_only_under(paths: list[str]) -> None:
    ruleset = _call(_CREATE_RULESET, struct.pack("=Q", _ON_A_FOLDER), 8, 0)
    for path in filter(os.path.exists, paths):
        rights = _ON_A_FOLDER if os.path.isdir(path) else _ON_A_FILE
        place = os.open(path, os.O_PATH)
        _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, place), 0)
        os.close(place)
    prctl(_NO_NEW_PRIVILEGES)
    _call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
