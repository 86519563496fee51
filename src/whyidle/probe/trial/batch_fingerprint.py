"""Reduces a batch to a few of its values, enough to tell whether another holds the same samples."""

from __future__ import annotations

import itertools
import math
import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

# A leaf is a tensor, an array, a scalar or a list of scalars, anywhere in the batch.
MAX_LEAVES = 12
MAX_DEPTH = 5
MAX_ROWS = 128
MAX_VALUES_PER_LEAF = 512
MIN_COLUMNS = 8  # So that two samples seldom agree in every value that is kept.


def fingerprint(batch: Any) -> list[list[list[float]]]:
    """Return, for each leaf of the batch, a table of values from across its rows and columns."""
    leaves = itertools.islice(_leaves(batch, MAX_DEPTH), MAX_LEAVES)
    return [_spread_of_values(leaf) for leaf in leaves]


def row_count(batch: Any) -> int:
    """Return the number of samples in the batch, going by its first leaf."""
    first = next(_leaves(batch, MAX_DEPTH), None)
    if first is None or not first.ndim:
        return 1
    return len(first)


def _leaves(value: Any, depth: int) -> Iterator[torch.Tensor]:
    numpy = sys.modules.get("numpy")
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            yield from _leaves(value.unbind(), depth - 1)
        elif value.layout == torch.strided and not value.is_meta:
            yield value.detach().as_subclass(torch.Tensor)
    elif numpy and isinstance(value, numpy.ndarray | numpy.generic):
        if value.dtype.kind in "biuf":
            yield _array_to_tensor(numpy.atleast_1d(value))
        else:
            yield from _leaves(value.tolist(), depth - 1)
    elif _is_scalar(value):
        yield torch.tensor([_to_number(value)], dtype=torch.float64, device="cpu")
    elif isinstance(value, list | tuple) and value and all(map(_is_scalar, value[:MAX_ROWS])):
        numbers = [_to_number(item) for item in value[:MAX_ROWS]]
        yield torch.tensor(numbers, dtype=torch.float64, device="cpu")
    elif depth > 0:
        for child in itertools.islice(_children(value), MAX_LEAVES):
            yield from _leaves(child, depth - 1)


def _children(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        fields = value
    else:
        fields = getattr(value, "__dict__", {})
    return [fields[name] for name in sorted(fields, key=str)]


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | bytes | int | float)


def _to_number(value: str | bytes | int | float) -> float:
    if isinstance(value, str):
        value = value.encode(errors="replace")
    if isinstance(value, bytes):
        return zlib.crc32(value)
    if isinstance(value, int) and abs(value) > 2**53:  # A float64 cannot hold it exactly.
        return value % 2**53
    return value


def _array_to_tensor(array: Any) -> torch.Tensor:
    """Return some of the array's columns, so that the whole of it is not converted."""
    rows = array.reshape(len(array), array.size // max(len(array), 1))
    columns = rows[:, :: _column_stride(len(rows), rows.shape[1])]
    return torch.from_numpy(columns.astype("float64"))


def _spread_of_values(leaf: torch.Tensor) -> list[list[float]]:
    if not leaf.numel():
        return []
    rows = leaf.reshape(len(leaf) if leaf.ndim else 1, -1)
    row_stride = math.ceil(len(rows) / MAX_ROWS)
    values = rows[::row_stride, :: _column_stride(len(rows), rows.shape[1])].cpu()
    if values.is_complex():
        values = values.abs()
    return values.double().nan_to_num(0, 1e30, -1e30).tolist()


def _column_stride(rows: int, columns: int) -> int:
    """Return a stride that is coprime with the row's length, so as not to follow an image edge."""
    wanted_columns = max(MAX_VALUES_PER_LEAF // max(rows, 1), MIN_COLUMNS)
    stride = max(math.ceil(columns / wanted_columns), 1)
    while columns and math.gcd(stride, columns) != 1:
        stride += 1
    return stride
