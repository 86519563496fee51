"""The append-only file that each process records into. docs/formats.md has the layout."""

from __future__ import annotations

import json
import os
import socket
import struct
import sys
import time
import zlib
from array import array
from collections.abc import Sequence
from operator import sub
from typing import Any

VERSION = 1
TRACES = "traces"
FOLDER = "recordings"
SUFFIX = ".journal"
LAUNCHER = "launcher" + SUFFIX
LAUNCHERS = "launcher*"  # A job has several if each node or task has its own.
# Files beside the journals, by which a job's processes agree on things while it runs.
STILL, TASKS, SAMPLER = "still", "tasks", "sampler"

NOTE, MARKS, STAMPS, SAMPLES, FETCHES = 1, 2, 3, 4, 5
FLUSHES_PER_TABLE = 4  # For all but marks, while there are any.
COLUMNS = {MARKS: 4, STAMPS: 3, SAMPLES: 6, FETCHES: 9}  # whyidle.model names them.

PUBLISH_EVERY_S = 2
# While the disk is full or stalls, so much is kept for it: about a million steps.
MOST_HELD_BYTES = 32 << 20
STALLED_DISK_S = 5.0

_monotonic = time.monotonic  # The job may mock it.
_MAGIC = b"\xf7WHY"
_FRAME = struct.Struct("<4sII")  # magic, length of the body, its CRC-32
_TABLE = struct.Struct("<IQ")  # lane, index of the first row
KIND_AND_LANE_BYTES = 5

Notes = list[tuple[str, dict[str, Any]]]  # Names with their fields.


def of_this_host(name: str) -> str:
    return f"{name}-{socket.gethostname().replace(os.sep, '_')}"


def note(name: str, /, **fields: Any) -> bytes:
    return _frame(NOTE, json.dumps({"note": name, **fields}, separators=(",", ":")).encode())


def notes(named: Notes) -> bytes:
    return b"".join(note(name, **fields) for name, fields in named)


def table(kind: int, lane: int, first_row: int, cells: Sequence[int]) -> bytes:
    """Encode rows, given end to end. Differences split by byte are mostly runs of zeros."""
    columns, differences = COLUMNS[kind], array("q")
    for index in range(columns):
        column = cells[index::columns]
        differences.append(column[0])
        differences.extend(map(sub, column[1:], column))
    if sys.byteorder == "big":
        differences.byteswap()
    raw = differences.tobytes()
    planes = b"".join(raw[index::8] for index in range(8))
    return _frame(kind, _TABLE.pack(lane, first_row) + zlib.compress(planes, 1))


def _frame(kind: int, payload: bytes) -> bytes:
    body = bytes([kind]) + payload
    return _FRAME.pack(_MAGIC, len(body), zlib.crc32(body)) + body


class Writer:
    """Appends blocks to a file that must not exist yet. What a full disk refuses is tried again."""

    def __init__(self, path: str, **header: Any) -> None:
        self._path = os.path.abspath(path)
        self._fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o666)
        self._file, self._publish_at_s = os.fstat(self._fd), 0.0
        self.unwritten = bytearray()
        self.append(note("header", version=VERSION, **header))

    def append(self, data: bytes) -> None:
        if len(self.unwritten) < MOST_HELD_BYTES:
            self.unwritten += data
        if not is_still_open(self._fd, self._file):
            self._fd = os.open(self._path, os.O_WRONLY | os.O_APPEND)
        while self.unwritten:
            del self.unwritten[: os.write(self._fd, self.unwritten)]
        if _monotonic() >= self._publish_at_s:
            self.publish()

    def publish(self) -> None:
        """NFS shows other nodes what was written once any descriptor of the file is closed."""
        os.close(os.dup(self._fd))
        self._publish_at_s = _monotonic() + PUBLISH_EVERY_S

    def close(self) -> None:
        os.close(self._fd)


def is_still_open(fd: int, identity: os.stat_result) -> bool:
    """A job that closes all its descriptors may since have got this one for its own file."""
    try:
        return os.path.samestat(os.fstat(fd), identity)
    except OSError:
        return False


def blocks(data: bytes) -> tuple[list[bytes], bool, int]:
    """The body of every intact block, whether there was damage before the last, and its end."""
    unpack, crc32, frame_size, size = _FRAME.unpack_from, zlib.crc32, _FRAME.size, len(data)
    bodies, position, end, is_lost, damaged = [], 0, 0, False, False
    while 0 <= position <= size - frame_size:
        magic, length, checksum = unpack(data, position)
        stop = position + frame_size + length
        body = data[position + frame_size : stop] if magic == _MAGIC and stop <= size else b""
        if body and crc32(body) == checksum:
            bodies.append(body)
            position, end, damaged = stop, stop, is_lost
        else:
            position, is_lost = data.find(_MAGIC, position + 1), True
    return bodies, damaged, end


def read_header(data: bytes) -> dict[str, Any]:
    first = [json.loads(body[1:]) for body in blocks(data)[0][:1] if body[0] == NOTE]
    return first[0] if first and first[0].get("note") == "header" else {}


def first_row_of(body: bytes) -> int:
    return int(_TABLE.unpack_from(body, 1)[1])


def read_table(body: bytes) -> tuple[int, bytes]:
    """Its first row's index; and byte 0 of every 64-bit difference, then byte 1, and so on."""
    return first_row_of(body), zlib.decompress(body[1 + _TABLE.size :], 15, 2048)
