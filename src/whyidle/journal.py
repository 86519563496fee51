"""The append-only file that each process records into. docs/formats.md has the layout."""

from __future__ import annotations

import json
import os
import struct
import sys
import zlib
from array import array
from collections.abc import Iterator, Sequence
from operator import sub
from typing import Any, NamedTuple

VERSION = 1
FOLDER = "recordings"
SUFFIX = ".journal"
LAUNCHER = "launcher" + SUFFIX

NOTE, MARKS, STAMPS, SAMPLES, FETCHES = 1, 2, 3, 4, 5
COLUMNS = {MARKS: 4, STAMPS: 3, SAMPLES: 6, FETCHES: 9}  # whyidle.model names them.

_MAGIC = b"\xf7WHY"
_FRAME = struct.Struct("<4sII")  # magic, length of the body, its CRC-32
_TABLE = struct.Struct("<IQ")  # lane, index of the first row

Notes = list[tuple[str, dict[str, Any]]]  # Names with their fields.


class Block(NamedTuple):
    kind: int
    payload: bytes
    after_damage: bool


class Table(NamedTuple):
    """`planes` holds byte 0 of every 64-bit difference, then byte 1, and so on."""

    lane: int
    first_row: int
    planes: bytes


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

    def _holds_its_file(self) -> bool:
        """A job that closes all its descriptors may since have got this one for its own file."""
        try:
            return os.path.samestat(os.fstat(self._fd), self._file)
        except OSError:
            return False


def blocks(data: bytes) -> Iterator[Block]:
    """Yield every intact block, passing over damage and a torn tail."""
    expected = 0
    position = data.find(_MAGIC)
    while 0 <= position <= len(data) - _FRAME.size:
        _, length, checksum = _FRAME.unpack_from(data, position)
        start = position + _FRAME.size
        body = data[start : start + length] if start + length <= len(data) else b""
        if body and zlib.crc32(body) == checksum:
            yield Block(body[0], body[1:], position != expected)
            expected = start + length
            position = data.find(_MAGIC, expected)
        else:
            position = data.find(_MAGIC, position + 1)


def read_note(block: Block) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(block.payload)
    return fields


def read_table(block: Block) -> Table:
    lane, first_row = _TABLE.unpack_from(block.payload)
    return Table(lane, first_row, zlib.decompress(block.payload[_TABLE.size :]))
