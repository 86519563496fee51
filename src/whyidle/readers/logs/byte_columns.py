"""Converts many rows at once, from NumPy columns of their cells' bytes.

The result is that of `batches.convert`. NumPy parses the plain numbers and the seconds of a time,
and any other cell goes to the usual parser, once for each distinct text.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from whyidle.model.arrays import Floats, Ints
from whyidle.model.log import FIRST_DATED_S
from whyidle.readers.logs import fields
from whyidle.readers.logs.batches import GARBLED, Batch, Fields, convert, merged, number_in
from whyidle.readers.logs.blocks import shape_of
from whyidle.readers.logs.cells import is_blank, parse_time_s
from whyidle.readers.logs.fields import Field

Cells = NDArray[np.bytes_]  # Each is padded with NULs to a whole number of words.

WORD_BYTES = 8
FEW_CELLS = 32  # So many are parsed sooner one by one.

_WHEN = (fields.DATE, fields.TIME)
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(WORD_BYTES + 1)], "<u8")
# These match shapes. DCGM's values for "not supported" have ten digits or more.
_PLAIN_NUMBER = re.compile(rb"(0{1,9}(?:\.0+)?)( ?[a-zA-Z%]*)")
_SECONDS = re.compile(rb"[^:]*(?<!0)00?:00:(00)(?:[.,](0{1,9}))?(?![0.,])[^:]*(?::00)?")
_UNIX_TIME = re.compile(rb"0{10}(?:\.0+)?")


class CellCutter:
    """Cuts cells out of a text, a word of each at a time."""

    def __init__(self, text: bytes) -> None:
        self._word_at = np.ndarray(len(text) + 1, "<u8", text + bytes(WORD_BYTES), strides=(1,))

    def cut(self, starts: Ints, widths: Ints) -> Cells:
        word_count = max(-(-int(widths.max()) // WORD_BYTES), 1)
        words = np.empty((len(starts), word_count), "<u8")
        for at in range(word_count):
            skipped = np.minimum(widths, at * WORD_BYTES)
            kept = _FIRST_BYTES[np.minimum(widths - skipped, WORD_BYTES)]
            words[:, at] = self._word_at[starts + skipped] & kept
        return words.view(f"S{word_count * WORD_BYTES}")[:, 0]


def distinct(*columns: Cells) -> tuple[Ints, Ints]:
    """Return one row of each kind, and each row's position among those."""
    kinds = np.zeros(len(columns[0]), np.intp)
    kind_count = 1
    for cells in columns:
        for words in cells.view("<u8").reshape(len(cells), -1).T:
            if (words != words[0]).any():
                found, numbers = np.unique(words, return_inverse=True)
                if kind_count > 1:
                    found, numbers = np.unique(kinds * len(found) + numbers, return_inverse=True)
                kinds = numbers
                kind_count = len(found)
    examples = np.empty(kind_count, np.intp)
    examples[kinds] = np.arange(len(kinds))
    return examples, kinds


def can_convert(row_fields: Fields, cells: Sequence[str]) -> bool:
    """Return whether a row says its time in one way, as `convert_columns` takes for granted."""
    pairs = zip(row_fields, cells, strict=True)
    whens = [(field.column, cell) for field, cell in pairs if field and field.column in _WHEN]
    return len(dict(whens)) == len(whens) and not any(is_blank(cell) for _, cell in whens)


def convert_columns(
    columns: Sequence[tuple[Field, Cells]], line_times_s: Callable[[], Floats], row_count: int
) -> Batch:
    values: dict[str, Floats] = {}
    whens: dict[str, Cells] = {}
    naming: list[tuple[Field, Cells]] = []
    is_sound = np.ones(row_count, dtype=bool)
    for field, cells in columns:
        if field.column in _WHEN:
            whens[field.column] = cells
        elif field.column in fields.TEXT_COLUMNS:
            naming.append((field, cells))
        else:
            examples, kinds = distinct(cells)
            numbers = _numbers(field, cells[examples])[kinds]
            is_sound &= numbers != GARBLED
            if field.column in values:
                numbers = merged(field.column, values[field.column], numbers)
            values[field.column] = numbers
    gpus, kinds = _convert_the_distinct(naming, row_count)
    values |= {name: numbers[kinds] for name, numbers in gpus.values.items()}
    elapsed_s = values.pop(fields.ELAPSED, None)
    if len(whens) > 1:
        times_s = times_in(_joined(whens[fields.DATE], whens[fields.TIME]))
    elif whens:
        times_s = times_in(*whens.values())
    elif elapsed_s is None:
        times_s = line_times_s()
    else:
        times_s = elapsed_s
    has_own_times = bool(whens) or elapsed_s is not None
    is_sound &= gpus.is_sound[kinds]
    return Batch(
        is_sound, gpus.identities, gpus.identity_numbers[kinds], times_s, has_own_times, values
    )


def _convert_the_distinct(
    columns: Sequence[tuple[Field, Cells]], row_count: int
) -> tuple[Batch, Ints]:
    """Return a batch with one row of each kind, and each row's position in it."""
    if not columns:
        return convert((), [()], [""]), np.zeros(row_count, np.intp)
    examples, kinds = distinct(*(cells for _, cells in columns))
    rows = list(zip(*(_texts(cells[examples]) for _, cells in columns), strict=True))
    return convert(tuple(field for field, _ in columns), rows, [""] * len(rows)), kinds


def _texts(cells: Cells) -> list[str]:
    return list(map(bytes.decode, cells.tolist()))


def _by_shape(cells: Cells) -> Iterator[tuple[bytes, Ints]]:
    shapes = np.frombuffer(shape_of(cells.tobytes()), cells.dtype)
    examples, kinds = distinct(shapes)
    rows = np.split(np.argsort(kinds, kind="stable"), np.cumsum(np.bincount(kinds))[:-1])
    return zip(shapes[examples].tolist(), rows, strict=True)


def _numbers(field: Field, cells: Cells) -> Floats:
    numbers = np.full(len(cells), GARBLED)
    if len(cells) > FEW_CELLS and not field.bit:
        for shape, rows in _by_shape(cells):
            plain = _PLAIN_NUMBER.fullmatch(shape)
            if plain and not (field.is_whole and b"." in shape):
                scale = number_in(field, f"1{plain[2].decode()}")
                numbers[rows] = scale * cells[rows].astype(f"S{plain.end(1)}").astype(float)
    left = np.flatnonzero((numbers <= 0) | (numbers > field.highest))
    numbers[left] = [number_in(field, cell) for cell in _texts(cells[left])]
    return numbers


def times_in(cells: Cells) -> Floats:
    """Return what `parse_time_s` gives for each cell."""
    times_s = np.empty(len(cells))
    for shape, rows in _by_shape(cells):
        clock = _SECONDS.fullmatch(shape)
        if clock and shape.isascii():
            times_s[rows] = _clock_times_s(cells[rows], clock)
        elif _UNIX_TIME.fullmatch(shape) and (unix_s := cells[rows].astype(float)).min() > (
            FIRST_DATED_S
        ):
            times_s[rows] = unix_s
        else:
            times_s[rows] = _each_time_s(cells[rows])
    return times_s


def _each_time_s(cells: Cells) -> Floats:
    examples, kinds = distinct(cells)
    return np.array(list(map(parse_time_s, _texts(cells[examples]))))[kinds]


def _clock_times_s(cells: Cells, clock: re.Match[bytes]) -> Floats:
    """Take the seconds out of the cells, so that each minute is parsed once."""
    characters = cells.view(np.uint8).reshape(len(cells), -1)

    def taken_out(start: int, end: int) -> Floats:
        number = np.zeros(len(cells))
        for digits in characters.T[start:end]:
            number = 10 * number + (digits - ord("0"))
            digits[:] = ord("0")
        return number

    seconds = taken_out(*clock.span(1))
    fraction_s = taken_out(*clock.span(2)) / 10 ** len(clock[2] or b"")
    times_s: Floats = _each_time_s(cells) + seconds + fraction_s
    return times_s


def _joined(dates: Cells, times: Cells) -> Cells:
    width = dates.itemsize + WORD_BYTES + times.itemsize
    return np.char.add(np.char.add(dates, b" "), times).astype(f"S{width}")
