"""Decodes a journal's blocks of notes, single or merged, into dicts or NumPy columns."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import chain, groupby, repeat
from typing import Any

import msgspec
import numpy as np

from whyidle.journal import framing, readings
from whyidle.model.arrays import Floats
from whyidle.readers.run.tables import inflate, malformed, whole

NOTES_AT_ONCE = 4096  # As dicts, they take twenty times the memory of their columns.
MAX_COLUMNS = 100

Note = dict[str, Any]
Columns = dict[str, Floats]

_decode_json = msgspec.json.Decoder().decode


def merged_name(body: bytes) -> bytes:
    return body[framing.NOTES.size :][: body[framing.NOTES.size - 1]]


def note_count(body: bytes) -> int:
    if body[0] == framing.NOTE:
        return 1
    return int(framing.NOTES.unpack_from(body)[1])


def last_unix_s(body: bytes) -> float:
    """Return the time of a block's newest reading."""
    if body[0] == framing.NOTE:
        return float(_parse(body[1:]).get("unix_s") or 0)
    return float(framing.NOTES.unpack_from(body)[2])


def notes_in(bodies: list[bytes]) -> list[Note]:
    notes = []
    for content, name in _contents(bodies):
        if isinstance(content, dict):
            content = [
                {"note": name} | {k: v for k, v in zip(content, row, strict=True) if v is not None}
                for row in zip(*content.values(), strict=False)
            ]
        notes += content
    return notes


def pieces_of_columns(bodies: list[bytes]) -> Iterator[Columns]:
    """Yield the notes' numbers by name, some notes at a time. NaN is one that a note lacks."""
    lists: dict[str, list[Any]] = {}
    count = 0
    for content, _ in _contents(bodies):
        if isinstance(content, list):
            content = readings.columns_of(content)
        if len(lists.keys() | content.keys()) > MAX_COLUMNS:
            raise malformed()
        for name, values in content.items():
            column = lists.setdefault(name, [])
            column += [None] * (count - len(column))
            column += values
        count = max(map(len, lists.values()), default=0)
        if count >= NOTES_AT_ONCE:
            yield _as_arrays(lists, count)
            lists = {}
            count = 0
    if count:
        yield _as_arrays(lists, count)


def _as_arrays(lists: dict[str, list[Any]], count: int) -> Columns:
    try:
        return {name: np.fromiter(chain(lists[name], repeat(None)), float, count) for name in lists}
    except (TypeError, ValueError, OverflowError):
        raise malformed() from None


def join_columns(pieces: list[Columns]) -> Columns:
    """Join the pieces, emptying them column by column so that none is held twice."""
    if len(pieces) == 1:
        return pieces[0]
    counts = [len(next(iter(piece.values()))) for piece in pieces]
    names = dict.fromkeys(name for piece in pieces for name in piece)
    if len(names) > MAX_COLUMNS:
        raise malformed()
    joined = {}
    for name in names:
        joined[name] = np.full(sum(counts), np.nan)
        start = 0
        for piece, count in zip(pieces, counts, strict=True):
            if name in piece:
                joined[name][start : start + count] = piece.pop(name)
            start += count
    return joined


def _contents(bodies: list[bytes]) -> Iterator[tuple[Any, str]]:
    """Yield lists of notes, and dicts of columns with their notes' name."""
    for kind, grouped in groupby(bodies, lambda body: body[0]):
        alike = list(grouped)
        if kind != framing.NOTE:
            yield from map(_merged_content, alike)
            continue
        for at in range(0, len(alike), NOTES_AT_ONCE):
            texts = [body[1:] for body in alike[at : at + NOTES_AT_ONCE]]
            yield _checked(_parse(b"[%b]" % b",".join(texts)), list, dict), ""


def _merged_content(body: bytes) -> tuple[Any, str]:
    body = whole(body)
    name = merged_name(body)
    text = inflate(body[framing.NOTES.size + len(name) :], framing.MAX_NOTES_RATIO * len(body))
    if body[0] == framing.READINGS:
        return _checked(_parse(text), dict, list), name.decode(errors="replace")
    return _checked(_parse(text), list, dict), ""


def _checked(content: Any, outer: type, inner: type) -> Any:
    items = content.values() if isinstance(content, dict) else content
    if type(content) is not outer or set(map(type, items)) != {inner}:
        raise malformed()
    return content


def _parse(text: bytes) -> Any:
    try:
        try:
            return _decode_json(text)
        except msgspec.DecodeError:  # Python writes NaN, and the halves of surrogate pairs.
            return json.loads(text)
    except (ValueError, RecursionError):
        raise malformed() from None
