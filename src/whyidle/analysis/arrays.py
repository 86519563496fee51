"""Array helpers: scans over a timeline's marks, and quicker forms of some of NumPy's functions."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from whyidle.model.arrays import Floats, Ints, Mask

PIECE = 1 << 16  # The rows in one slice of `in_pieces`.


def latest(where: Mask, value: Mask) -> Mask:
    """Return, for each mark, `value` at the last mark of `where` up to it, or else False."""
    values = np.concatenate(([False], value[where]))
    return _forward_fill(where, values)


def upcoming(where: Mask, value: Mask) -> Mask:
    """Return, for each mark, `value` at the next mark of `where` after it, or else False."""
    values = np.concatenate((value[where], [False]))
    return _forward_fill(where, values)


def _forward_fill(where: Mask, values: Mask) -> Mask:
    """Return a mask that starts as `values[0]` and takes the next value at each `where`."""
    if values.all() or not values.any():
        return np.full(len(where), values[0])
    flips = np.zeros(len(where), dtype=bool)
    flips[where] = values[1:] ^ values[:-1]
    flips[:1] ^= values[0]
    return np.logical_xor.accumulate(flips, out=flips)


def durations(times_us: Floats | Ints) -> Floats:
    """Return the time from each mark to the next, and 0 for the last."""
    lengths_us = np.zeros(len(times_us))
    np.subtract(times_us[1:], times_us[:-1], out=lengths_us[:-1])
    return lengths_us


def in_pieces(count: int) -> Iterator[slice]:
    """Return slices that cover `count` rows, so that temporary arrays stay small."""
    return (slice(at, min(at + PIECE, count)) for at in range(0, count, PIECE))


def thinned(values: NDArray[Any], enough: int = PIECE) -> NDArray[Any]:
    """Return the rows or, if there are very many, enough of them for their quantiles."""
    return values[:: len(values) // enough | 1]


def is_any_of(values: NDArray[Any], *wanted: int) -> Mask:
    """Return what np.isin does. For a few wanted values, it is far quicker."""
    found = np.zeros(len(values), dtype=bool)
    for value in wanted:
        found |= values == value
    return found


def distinct(values: Ints) -> Ints:
    """Return what np.unique does. For one of many ranks, it is far quicker."""
    ordered = np.sort(values)
    return np.concatenate((ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]))


def quantiles(values: Floats, *shares: float) -> list[float]:
    """Return what np.quantile does. For the steps of one of many ranks, it is far quicker."""
    ordered = np.sort(values)
    found = []
    for share in shares:
        at, fraction = divmod(share * (len(ordered) - 1), 1)
        lower, *higher = ordered[int(at) : int(at) + 2].tolist()
        found.append(lower + (max(higher, default=lower) - lower) * fraction)
    return found


def higher_quantile(values: Floats, share: float) -> Floats:
    """Return the first value at or above that quantile, of each column."""
    higher: Floats = np.sort(values, axis=0)[math.ceil(share * (len(values) - 1))]
    return higher


def any_between(where: Mask, after: Ints, before: Ints) -> Mask:
    """Return, for each pair of indices, whether a mark of `where` lies strictly between them."""
    at = np.flatnonzero(where)
    return np.searchsorted(at, before, "left") > np.searchsorted(at, after, "right")


def sum_between(edges: Ints, positions: Ints, values: Ints) -> Floats:
    """Return the sum of the values from each edge up to, but not at, the next."""
    interval = np.searchsorted(edges, positions, "right")
    return np.bincount(interval, values, len(edges) + 1)[1:-1].astype(float, copy=False)
