"""Converts a batch of rows from text to columns of numbers, times and GPUs."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from whyidle.errors import UnreadableError
from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.readers.logs import fields
from whyidle.readers.logs.cells import is_blank, parse_quantity, parse_time_s
from whyidle.readers.logs.fields import Field

MAX_GPUS = 4096

Fields = tuple[Field | None, ...]
Value = TypeVar("Value")

_NAMED_INDEX = re.compile(r"(?:gpu|cuda|card|nvidia)[ :_#-]?(?=\d)", re.IGNORECASE)
GARBLED = -1.0  # No reading is negative.


class Identity(NamedTuple):
    """What a row says about the GPU that it describes."""

    host: str | None = None
    number: int | None = None
    uuid: str | None = None
    bus: str | None = None
    name: str | None = None

    @property
    def is_unique(self) -> bool:
        return self.number is not None or bool(self.uuid or self.bus)


def check_gpu_count(gpu_count: int) -> None:
    if gpu_count > MAX_GPUS:
        raise UnreadableError(f"over the limit of {MAX_GPUS:,} GPUs in a log")


@functools.lru_cache(maxsize=1 << 12)
def parse_index(cell: str) -> float | None:
    """Return the number in "1" or "cuda:1": NaN if the cell is blank, None if it is garbled."""
    quantity = parse_quantity(_NAMED_INDEX.sub("", cell))
    if quantity is None or quantity[1] or quantity[0] > MAX_GPUS or quantity[0] % 1 > 0:
        return None
    return quantity[0]


class Batch(NamedTuple):
    """Rows by column. Only the sound ones are of use."""

    is_sound: Mask
    identities: list[Any]  # Each has the fields of an Identity.
    identity_numbers: Ints  # Each row's position in those.
    times_s: Floats
    has_own_times: bool
    values: dict[str, Floats]


def convert(row_fields: Fields, rows: Sequence[Sequence[str]], line_times: Sequence[str]) -> Batch:
    """Where two fields fill one column, the first with a value counts."""
    words: dict[str, list[str | None]] = {}
    values: dict[str, Floats] = {}
    is_sound = np.ones(len(rows), dtype=bool)
    for field, cells in zip(row_fields, zip(*rows, strict=True), strict=True):
        if field is None:
            continue
        column = field.column
        if column in fields.TEXT_COLUMNS:
            texts = _each(_text, cells)
            if column in words:
                texts = [first or text for first, text in zip(words[column], texts, strict=True)]
            words[column] = texts
            continue
        numbers = np.array(_each(functools.partial(number_in, field), cells))
        is_sound &= numbers != GARBLED
        if column in values:
            numbers = merged(column, values[column], numbers)
        values[column] = numbers
    absent: list[str | None] = [None] * len(rows)
    indices = _each(_index, words.get(fields.INDEX, absent))
    is_sound &= [index != GARBLED for index in indices]
    if fields.COUNT in words:
        values[fields.COUNT] = np.array(_each(_count, words[fields.COUNT]))
    hosts, *ids = (
        words.get(name, absent) for name in (fields.HOST, fields.UUID, fields.BUS, fields.NAME)
    )
    identities: dict[tuple[object, ...], int] = defaultdict(itertools.count().__next__)
    of_rows = np.array([identities[each] for each in zip(hosts, indices, *ids, strict=True)])
    whens = words.get(fields.TIME, absent)
    if fields.DATE in words:
        whens = [
            " ".join(filter(None, pair)) for pair in zip(words[fields.DATE], whens, strict=True)
        ]
    has_own_times = any(whens) or fields.ELAPSED in values
    times_s = values.pop(fields.ELAPSED, None)
    if times_s is None or any(whens):
        times_s = np.array(
            _each(parse_time_s, [a or b for a, b in zip(whens, line_times, strict=True)])
        )
    return Batch(is_sound, list(identities), of_rows, times_s, has_own_times, values)


def _each(parse: Callable[[Any], Value], cells: Sequence[str | None]) -> list[Value]:
    parsed = {cell: parse(cell) for cell in set(cells)}
    return list(map(parsed.__getitem__, cells))


def _text(cell: str) -> str | None:
    if not cell[:1].isdigit() and is_blank(cell):
        return None
    return cell


def number_in(field: Field, cell: str) -> float:
    value = fields.value_of(field, cell)
    if value is None:
        return GARBLED
    return float(value)


def _index(cell: str | None) -> int | None:
    index = parse_index(cell or "")
    if index is None:
        return int(GARBLED)
    if math.isnan(index):
        return None
    return int(index)


def _count(cell: str | None) -> float:
    return (parse_quantity(cell or "") or [math.nan])[0]


def merged(column: str, earlier: Floats, later: Floats) -> Floats:
    if column == fields.REASONS:
        bits = np.nan_to_num(earlier).astype(np.int64) | np.nan_to_num(later).astype(np.int64)
        return np.where(np.isnan(earlier) & np.isnan(later), np.nan, bits)
    return np.where(np.isnan(earlier), later, earlier)
