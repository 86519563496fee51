"""The append-only file that each process records into. docs/formats.md has the layout."""

from __future__ import annotations

import json
import os
import socket
import struct
import sys
import zlib
from array import array
from collections.abc import Iterator, Sequence
from operator import sub
from typing import Any

VERSION = 1
FOLDER = "recordings"
SUFFIX = ".journal"
LAUNCHER = "launcher" + SUFFIX
LAUNCHERS = "launcher*"  # A job has several if each node or task has its own.
# Files beside the journals, by which a job's processes agree on things while it runs.
STILL, TASKS, SAMPLER = "still", "tasks", "sampler"

NOTE, MARKS, STAMPS, SAMPLES, FETCHES = 1, 2, 3, 4, 5
COLUMNS = {MARKS: 4, STAMPS: 3, SAMPLES: 6, FETCHES: 9}  # whyidle.model names them.

_MAGIC = b"\xf7WHY"
_FRAME = struct.Struct("<4sII")  # magic, length of the body, its CRC-32
_TABLE = struct.Struct("<IQ")  # lane, index of the first row
LANE_BYTES = 4

Notes = list[tuple[str, dict[str, Any]]]  # Names with their fields.


Block = tuple[int, bytes, bool]  # Its kind, its payload, and whether damage came before it.


def of_this_host(name: str) -> str:
    return f"{name}-{socket.gethostname().replace(os.sep, '_')}"


def note(name: str, /, **fields: Any) -> bytes:
    return _frame(NOTE, json.dumps({"note": name, **fields}, separators=(",", ":")).encode())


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
    """Appends blocks to a file that must not exist yet."""

    def __init__(self, path: str, **header: Any) -> None:
        self._path = os.path.abspath(path)
        self._fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o666)
        self._file = os.fstat(self._fd)
        self.append(note("header", version=VERSION, **header))

    def append(self, data: bytes) -> None:
        if not self._holds_its_file():
            self._fd = os.open(self._path, os.O_WRONLY | os.O_APPEND)
        while data:
            data = data[os.write(self._fd, data) :]

    def close(self) -> None:
        os.close(self._fd)

    def _holds_its_file(self) -> bool:
        """A job that closes all its descriptors may since have got this one for its own file."""
        try:
            return os.path.samestat(os.fstat(self._fd), self._file)
        except OSError:
            return False


def blocks(data: bytes) -> Iterator[Block]:
    """Yield every intact block, passing over damage and a torn tail."""
    unpack, crc32, frame_size, size = _FRAME.unpack_from, zlib.crc32, _FRAME.size, len(data)
    expected = position = 0
    while 0 <= position <= size - frame_size:
        magic, length, checksum = unpack(data, position)
        start = position + frame_size
        stop = start + length
        if magic == _MAGIC and start < stop <= size and crc32(data[start:stop]) == checksum:
            yield data[start], data[start + 1 : stop], position != expected
            expected = position = stop
        else:
            position = data.find(_MAGIC, position + 1)


def read_header(data: bytes) -> dict[str, Any]:
    kind, payload, _ = next(blocks(data), (None, b"", False))
    fields: dict[str, Any] = json.loads(payload) if kind == NOTE else {}
    return fields if fields.get("note") == "header" else {}


def read_table(payload: bytes) -> tuple[int, bytes]:
    """Its first row's index; and byte 0 of every 64-bit difference, then byte 1, and so on."""
    return _TABLE.unpack_from(payload)[1], zlib.decompress(payload[_TABLE.size :])
