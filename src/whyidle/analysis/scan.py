"""Looks backwards and forwards along a timeline's columns."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from whyidle.model.run import Floats, Ints, Mask

PIECE = 1 << 16


def latest(where: Mask, value: Mask) -> Mask:
    """At each mark, `value` as it was at the last mark of `where` up to here; False before any."""
    values = np.concatenate(([False], value[where]))
    return _held(where, values)


def upcoming(where: Mask, value: Mask) -> Mask:
    """At each mark, `value` as it will be at the next mark of `where` after it; else False."""
    values = np.concatenate((value[where], [False]))
    return _held(where, values)


def _held(where: Mask, values: Mask) -> Mask:
    """Starts as the first value, and moves on to the next at each mark of `where`."""
    if values.all() or not values.any():
        return np.full(len(where), values[0])
    flips = np.zeros(len(where), dtype=bool)
    flips[where] = values[1:] ^ values[:-1]
    flips[:1] ^= values[0]
    return np.logical_xor.accumulate(flips, out=flips)


def durations(times_us: Floats | Ints) -> Floats:
    """From each mark to the next. The last lasts no time."""
    lengths_us = np.zeros(len(times_us))
    np.subtract(times_us[1:], times_us[:-1], out=lengths_us[:-1])
    return lengths_us


def in_pieces(count: int) -> Iterator[slice]:
    """So that what a sum over a long run needs on the way stays small."""
    return (slice(at, min(at + PIECE, count)) for at in range(0, count, PIECE))


def any_between(where: Mask, after: Ints, before: Ints) -> Mask:
    """For each pair of indices, whether a mark of `where` lies strictly between them."""
    at = np.flatnonzero(where)
    return np.searchsorted(at, before, "left") > np.searchsorted(at, after, "right")


def sum_between(edges: Ints, positions: Ints, values: Ints) -> Floats:
    """The sum of the values from each edge up to, but not at, the next."""
    stretch = np.searchsorted(edges, positions, "right")
    return np.bincount(stretch, values, len(edges) + 1)[1:-1].astype(float, copy=False)
