"""Reduces a batch to a few of its values, enough to tell whether another holds the same samples."""

from __future__ import annotations

import itertools
import math
import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

MOST_LEAVES, MOST_ROWS, DEPTH = 12, 128, 5
# Of a leaf; and of each of its rows, so that two samples are seldom alike in all.
MOST_VALUES, FEWEST_COLUMNS = 512, 8


def sketch(batch: Any) -> list[list[list[float]]]:
    """Return, for each tensor or like thing in the batch, rows of values from across its rows."""
    return [_values_of(leaf) for leaf in itertools.islice(_leaves(batch, DEPTH), MOST_LEAVES)]


def rows_in(batch: Any) -> int:
    first = next(_leaves(batch, DEPTH), None)
    return len(first) if first is not None and first.ndim else 1


def _leaves(value: Any, depth: int) -> Iterator[torch.Tensor]:
    numpy = sys.modules.get("numpy")
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            yield from _leaves(value.unbind(), depth - 1)
        elif value.layout == torch.strided and not value.is_meta:
            yield value.detach().as_subclass(torch.Tensor)
    elif numpy and isinstance(value, numpy.ndarray | numpy.generic):
        if value.dtype.kind in "biuf":
            yield _of_an_array(numpy.atleast_1d(value))
        else:
            yield from _leaves(value.tolist(), depth - 1)
    elif _is_a_scalar(value):
        yield torch.tensor([_number(value)], dtype=torch.float64, device="cpu")
    elif isinstance(value, list | tuple) and value and all(map(_is_a_scalar, value[:MOST_ROWS])):
        numbers = [_number(item) for item in value[:MOST_ROWS]]
        yield torch.tensor(numbers, dtype=torch.float64, device="cpu")
    elif depth > 0:
        for item in itertools.islice(_items(value), MOST_LEAVES):
            yield from _leaves(item, depth - 1)


def _items(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value
    fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return [fields[name] for name in sorted(fields, key=str)]


def _is_a_scalar(value: Any) -> bool:
    return isinstance(value, str | bytes | int | float)


def _number(value: str | bytes | int | float) -> float:
    if isinstance(value, str):
        value = value.encode(errors="replace")
    if isinstance(value, bytes):
        return zlib.crc32(value)
    return value % 2**53 if isinstance(value, int) and abs(value) > 2**53 else value


def _of_an_array(array: Any) -> torch.Tensor:
    rows = array.reshape(len(array), array.size // max(len(array), 1))
    columns = rows[:, :: _stride(len(rows), rows.shape[1])]
    return torch.from_numpy(columns.astype("float64"))


def _values_of(leaf: torch.Tensor) -> list[list[float]]:
    if not leaf.numel():
        return []
    rows = leaf.reshape(len(leaf) if leaf.ndim else 1, -1)
    chosen = rows[:: math.ceil(len(rows) / MOST_ROWS), :: _stride(len(rows), rows.shape[1])].cpu()
    return (
        (chosen.abs() if chosen.is_complex() else chosen)
        .double()
        .nan_to_num(0, 1e30, -1e30)
        .tolist()
    )


def _stride(rows: int, columns: int) -> int:
    """Return a step that shares no factor with the row's length, so as not to follow an edge."""
    wanted = max(MOST_VALUES // max(rows, 1), FEWEST_COLUMNS)
    first = max(math.ceil(columns / wanted), 1)
    return next(
        step for step in itertools.count(first) if math.gcd(step, columns) == 1 or not columns
    )
