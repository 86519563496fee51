"""Encodes and decodes a journal, the append-only file that each process records into.

docs/journal.md has the layout.
"""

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

# Files beside the journals, through which a job's processes coordinate while it runs.
PAUSE_SIGNAL = "still"  # A process has made no mark for a long time.
TASKS = "tasks"  # The process ids of a node's ranks.
SAMPLER = "sampler"  # The launcher that creates it samples the node.

# The kinds of block. A note is JSON, and the others are tables of integers.
NOTE = 1
MARKS = 2
DEVICE_TIMES = 3
SAMPLES = 4
FETCHES = 5
COLUMNS = {MARKS: 4, DEVICE_TIMES: 3, SAMPLES: 6, FETCHES: 9}  # whyidle.model names them.
# While a thread makes marks, its other tables are written only once in this many flushes.
FLUSHES_PER_TABLE = 4

PUBLISH_EVERY_S = 2
# While the disk is full or stalled, this much is kept in memory: about a million steps.
MAX_BUFFERED_BYTES = 32 << 20
STALLED_DISK_S = 5.0

_monotonic = time.monotonic  # The job may mock it.
_MAGIC = b"\xf7WHY"
_FRAME = struct.Struct("<4sII")  # magic, length of the body, its CRC-32
_TABLE = struct.Struct("<IQ")  # thread, index of the first row
KIND_AND_THREAD_BYTES = 5

Notes = list[tuple[str, dict[str, Any]]]  # The name and the fields of each note.


def of_this_host(name: str) -> str:
    """Return a file name that is specific to this host."""
    return f"{name}-{socket.gethostname().replace(os.sep, '_')}"


def note(name: str, /, **fields: Any) -> bytes:
    """Encode one note as a block."""
    return _frame(NOTE, json.dumps({"note": name, **fields}, separators=(",", ":")).encode())


def notes(named: Notes) -> bytes:
    """Encode several notes, one block each."""
    return b"".join(note(name, **fields) for name, fields in named)


def table(kind: int, thread: int, first_row: int, cells: Sequence[int]) -> bytes:
    """Encode a table as a block. `cells` holds its rows end to end.

    Each column is stored as differences, and those are grouped by byte position. The result is
    mostly runs of zeros, which compress well.
    """
    columns = COLUMNS[kind]
    differences = array("q")
    for index in range(columns):
        column = cells[index::columns]
        differences.append(column[0])
        differences.extend(map(sub, column[1:], column))
    if sys.byteorder == "big":
        differences.byteswap()
    raw = differences.tobytes()
    planes = b"".join(raw[index::8] for index in range(8))
    return _frame(kind, _TABLE.pack(thread, first_row) + zlib.compress(planes, 1))


def _frame(kind: int, payload: bytes) -> bytes:
    body = bytes([kind]) + payload
    return _FRAME.pack(_MAGIC, len(body), zlib.crc32(body)) + body


class Writer:
    """Appends blocks to a new file. Data that a full disk refuses is retried on the next append."""

    def __init__(self, path: str, **header: Any) -> None:
        self._path = os.path.abspath(path)
        self._fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o666)
        self._identity = os.fstat(self._fd)
        self._publish_at_s = 0.0
        self.unwritten = bytearray()
        self.append(note("header", version=VERSION, **header))

    def append(self, data: bytes) -> None:
        if len(self.unwritten) < MAX_BUFFERED_BYTES:
            self.unwritten += data
        if not is_still_open(self._fd, self._identity):
            self._fd = os.open(self._path, os.O_WRONLY | os.O_APPEND)
        while self.unwritten:
            del self.unwritten[: os.write(self._fd, self.unwritten)]
        if _monotonic() >= self._publish_at_s:
            self.publish()

    def publish(self) -> None:
        """Make the data visible to other nodes. NFS does so when any descriptor of it is closed."""
        os.close(os.dup(self._fd))
        self._publish_at_s = _monotonic() + PUBLISH_EVERY_S

    def close(self) -> None:
        os.close(self._fd)


def is_still_open(fd: int, identity: os.stat_result) -> bool:
    """Return whether a descriptor still refers to the same file.

    A job that closes all its descriptors may have reused the number for a file of its own.
    """
    try:
        return os.path.samestat(os.fstat(fd), identity)
    except OSError:
        return False


def blocks(data: bytes) -> tuple[list[bytes], bool, int]:
    """Return the bodies of the intact blocks, whether damage precedes one, and where they end."""
    # Local names, since the loop runs once for every block of a long run.
    unpack = _FRAME.unpack_from
    crc32 = zlib.crc32
    frame_size = _FRAME.size
    size = len(data)

    bodies = []
    position = 0
    end = 0
    has_skipped = False
    is_damaged = False  # An unfinished block at the end of the file is not damage.
    while 0 <= position <= size - frame_size:
        magic, length, checksum = unpack(data, position)
        stop = position + frame_size + length
        body = b""
        if magic == _MAGIC and stop <= size:
            body = data[position + frame_size : stop]
        if body and crc32(body) == checksum:
            bodies.append(body)
            position = end = stop
            is_damaged = has_skipped
        else:
            position = data.find(_MAGIC, position + 1)
            has_skipped = True
    return bodies, is_damaged, end


def read_header(data: bytes) -> dict[str, Any]:
    """Return the header's fields, or an empty dict if the first intact block is not a header."""
    bodies, _, _ = blocks(data)
    if not bodies or bodies[0][0] != NOTE:
        return {}
    fields: dict[str, Any] = json.loads(bodies[0][1:])
    if fields.get("note") != "header":
        return {}
    return fields


def first_row_of(body: bytes) -> int:
    """Return the index of a table's first row."""
    return int(_TABLE.unpack_from(body, 1)[1])


def read_table(body: bytes) -> tuple[int, bytes]:
    """Return the index of a table's first row, and its decompressed differences.

    Those hold byte 0 of every 64-bit difference, then byte 1, and so on.
    """
    return first_row_of(body), zlib.decompress(body[1 + _TABLE.size :], 15, 2048)
