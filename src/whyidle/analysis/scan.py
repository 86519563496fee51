"""Looks backwards and forwards along a timeline's columns."""

from __future__ import annotations

import numpy as np

from whyidle.model.run import Floats, Ints, Mask


def latest(where: Mask, value: Mask) -> Mask:
    """At each mark, `value` as it was at the last mark of `where` up to here; False before any."""
    (at,) = where.nonzero()
    return np.concatenate(([False], value[at])).repeat(_stretches(at, len(where)))


def upcoming(where: Mask, value: Mask) -> Mask:
    """At each mark, `value` as it will be at the next mark of `where` after it; else False."""
    (at,) = where.nonzero()
    return np.concatenate((value[at], [False])).repeat(_stretches(at, len(where)))


def _stretches(cuts: Ints, length: int) -> Ints:
    edges = np.concatenate(([0], cuts, [length]))
    return edges[1:] - edges[:-1]


def any_between(where: Mask, after: Ints, before: Ints) -> Mask:
    """For each pair of indices, whether a mark of `where` lies strictly between them."""
    at = np.flatnonzero(where)
    return np.searchsorted(at, before, "left") > np.searchsorted(at, after, "right")


def sum_between(edges: Ints, positions: Ints, values: Ints) -> Floats:
    """The sum of the values from each edge up to, but not at, the next."""
    stretch = np.searchsorted(edges, positions, "right")
    return np.bincount(stretch, values, len(edges) + 1)[1:-1].astype(float)
