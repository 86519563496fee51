"""Decodes a journal's blocks of tables, in any of their encodings, into NumPy columns."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from whyidle.errors import UnreadableError
from whyidle.journal import framing
from whyidle.model.arrays import Ints

ROWS_AT_ONCE = 1 << 16  # Decoding has a cost for each call, and needs memory for each row.
MAX_INFLATED_BYTES = 64 << 20  # Of one block. The writer's have under 3 MiB.
# Format 1 does not say how many rows a block has. Measured: it has about one in this many bytes.
_BYTES_A_ROW = 4
_BYTES_IN_MASK = [[byte for byte in range(8) if mask >> byte & 1] for mask in range(256)]


class OnDisk(bytes):
    """The first bytes of a large journal's block. The rest is read when it is decoded."""

    path: str
    offset: int
    length: int


class Extent(NamedTuple):
    """Which rows a block holds. `first` and `last` have their first two columns."""

    first_row: int
    row_count: int
    first: tuple[int, int]
    last: tuple[int, int]


def malformed() -> UnreadableError:
    return UnreadableError("a journal has a block that whyidle did not write, so it is not read")


def whole(body: bytes) -> bytes:
    """Return a body, from the disk if it was left there."""
    if not isinstance(body, OnDisk):
        return body
    with open(body.path, "rb", buffering=0) as file:
        file.seek(body.offset)
        data = file.read(body.length)
    if len(data) < body.length or not data.startswith(body):
        raise UnreadableError(f"{body.path}: changed while it was being read")
    return data


def inflate(data: bytes, max_bytes: int, window_bits: int = -zlib.MAX_WBITS) -> bytes:
    max_bytes = min(max_bytes, MAX_INFLATED_BYTES)
    inflater = zlib.decompressobj(window_bits)
    try:
        inflated = inflater.decompress(data, max_bytes + 1)
    except zlib.error:
        raise malformed() from None
    if len(inflated) > max_bytes or not inflater.eof:
        raise malformed()
    return inflated


def first_row_of(body: bytes) -> int:
    return int(framing.TABLE.unpack_from(body)[2])


def extent(body: bytes) -> Extent:
    """Return which rows a block holds. Only a block of format 1 is inflated for that."""
    if body[0] & framing.MERGED:
        _, _, first_row, count, *ends = framing.MERGED_TABLE.unpack_from(body)
    else:
        rows = decode([body], body[0] & framing.KIND_MASK)[0]
        first_row = first_row_of(body)
        count = rows.shape[1]
        ends = [*rows[:2, 0].tolist(), *rows[:2, -1].tolist()]
    return Extent(first_row, count, (ends[0], ends[1]), (ends[2], ends[3]))


def row_count(body: bytes) -> int:
    """Return how many rows a block has or, in format 1, an estimate."""
    if body[0] & framing.RAW:
        return (len(body) - framing.TABLE.size) // (8 * framing.COLUMNS[body[0] ^ framing.RAW])
    if body[0] & framing.MERGED:
        return int(framing.MERGED_TABLE.unpack_from(body)[3])
    return len(body) // _BYTES_A_ROW


def batches(bodies: list[bytes], rows: int = ROWS_AT_ONCE) -> Iterator[list[bytes]]:
    """Yield the blocks in lists of about that many rows."""
    start = 0
    count = 0
    for stop, block_rows in enumerate(map(row_count, bodies), 1):
        count += block_rows
        if count >= rows or stop == len(bodies):
            yield bodies[start:stop]
            start = stop
            count = 0


def decode(bodies: list[bytes], kind: int, columns: int | None = None) -> tuple[Ints, list[int]]:
    """Return the blocks' columns, and how many rows each block has.

    With `columns`, only that many of the first columns are decoded.
    """
    width = framing.COLUMNS[kind]
    columns = columns or width
    pieces = []
    counts: list[int] = []
    for first_byte, grouped in groupby(bodies, lambda body: body[0]):
        if first_byte & framing.MERGED:
            rows, its_counts = _decode_merged(list(grouped), kind, columns)
        elif first_byte & framing.RAW:
            rows, its_counts = _decode_raw(list(grouped), width)
        else:
            rows, its_counts = _decode_format_1(list(grouped), width)
        pieces.append(rows[:columns])
        counts += its_counts
    return joined(pieces), counts


def joined(pieces: list[Ints]) -> Ints:
    """Return the rows of all the pieces, with no copy of a single one."""
    if len(pieces) == 1:
        return pieces[0]
    return np.concatenate(pieces, axis=-1)


def _decode_raw(bodies: list[bytes], width: int) -> tuple[Ints, list[int]]:
    cells = [body[framing.TABLE.size :] for body in bodies]
    if any(not data or len(data) % (8 * width) for data in cells):
        raise malformed()
    rows = np.frombuffer(b"".join(cells), "<i8").reshape(-1, width)
    return rows.T.copy(), [len(data) // (8 * width) for data in cells]


def _decode_merged(bodies: list[bytes], kind: int, columns: int) -> tuple[Ints, list[int]]:
    width = framing.COLUMNS[kind]
    counts = list(map(row_count, bodies))
    rows = np.zeros((columns, sum(counts)), "<i8")
    by_byte = rows.view(np.uint8).reshape(columns, -1, 8)
    data_at = framing.MERGED_TABLE.size + width
    start = 0
    for body, count in zip(map(whole, bodies), counts, strict=True):
        masks = body[framing.MERGED_TABLE.size : data_at]
        places = [(at, byte) for at, mask in enumerate(masks) for byte in _BYTES_IN_MASK[mask]]
        data = inflate(body[data_at:], len(places) * count)
        if len(data) < len(places) * count:
            raise malformed()
        stop = start + count
        planes = np.frombuffer(data, np.uint8).reshape(-1, count)
        for (column, byte), plane in zip(places, planes, strict=True):
            if column < columns:
                by_byte[column, start:stop, byte] = plane
        first = framing.MERGED_TABLE.unpack_from(body)[4:6]
        for column in range(min(framing.differenced_columns(kind), columns)):
            rows[column, start] = first[column]
            rows[column, start:stop].cumsum(out=rows[column, start:stop])
        start = stop
    return rows, counts


def _decode_format_1(bodies: list[bytes], width: int) -> tuple[Ints, list[int]]:
    """A block holds the differences between rows, as 64-bit integers split into planes by byte."""
    planes = [
        inflate(body[framing.TABLE.size :], framing.MAX_TABLE_RATIO * len(body), zlib.MAX_WBITS)
        for body in bodies
    ]
    if any(not data or len(data) % (8 * width) for data in planes):
        raise malformed()
    counts = [len(data) // (8 * width) for data in planes]
    shaped = [
        np.ndarray((8 * width, count), "u1", data)
        for count, data in zip(counts, planes, strict=True)
    ]
    by_byte = np.concatenate(shaped, axis=1).reshape(8, width, -1)
    interleaved = np.zeros((*by_byte.shape[1:], 8), np.uint8)
    for byte, column in np.argwhere(by_byte.any(axis=2)):  # Most are all zero.
        interleaved[column, :, byte] = by_byte[byte, column]
    differences = interleaved.view("<i8")[..., 0]
    # Each block starts with a value, not a difference, so take off where the last one ended.
    starts = np.cumsum(counts) - counts
    differences[:, starts[1:]] -= np.add.reduceat(differences, starts, axis=1)[:, :-1]
    return differences.cumsum(axis=1), counts
