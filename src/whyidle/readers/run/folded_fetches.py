"""Reads a long-lived loader worker's fetches, with those that matter only as a sum folded."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from whyidle import journal
from whyidle.journal import marks
from whyidle.model.arrays import Ints, Mask
from whyidle.model.process import Loader
from whyidle.model.timeline import Fetches, Timeline
from whyidle.readers.run.tables import batches, decode, row_count

# A policy: a worker's fetches are folded into about this many rows, besides those that stay whole.
FOLDED_ROWS = 1 << 13
_TIMES = slice(3, None)  # The columns before these are the first batch's.


class Requested(NamedTuple):
    """The stretches in which the trainer's requests for batches were read."""

    starts_us: Ints
    stops_us: Ints
    lead_rows: int  # A worker may have begun this many batches before they were asked for.


def requested_in(timelines: list[Timeline], loaders: dict[int, Loader]) -> Requested:
    starts_us = [np.zeros(0, np.int64)]
    stops_us = [np.zeros(0, np.int64)]
    for timeline in timelines:
        if timeline.about(marks.INPUT).any():
            seams: Ints = np.zeros(0, np.int64)
            if timeline.excerpt:
                seams = timeline.excerpt.seams
            starts_us.append(timeline.host_us[np.append(0, seams + 1)])
            stops_us.append(timeline.host_us[np.append(seams, -1)])
    ahead = (loader.workers * (loader.prefetch or 2) for loader in loaders.values())
    return Requested(np.concatenate(starts_us), np.concatenate(stops_us), max(ahead, default=0) + 1)


def read_fetches(bodies: list[bytes], sampled_us: Ints, requested: Requested) -> Fetches:
    """Keep a row for each batch that begins a pass, holds a stack sample, or may be requested."""
    most = sum(map(row_count, bodies)) // FOLDED_ROWS + 1
    pieces = []
    counts = []
    for batch in batches(bodies):
        rows = decode(batch, journal.FETCHES)[0]
        is_first = _stays_whole(Fetches(*rows), sampled_us, requested)
        is_first |= np.roll(is_first, 1)
        is_first[::most] = True
        firsts = np.flatnonzero(is_first)
        counts.append(np.diff(firsts, append=len(is_first)))
        folded = rows[:, firsts]
        folded[_TIMES] = np.rint(np.add.reduceat(rows[_TIMES], firsts, axis=1) / counts[-1])
        pieces.append(folded)
    return Fetches(*np.concatenate(pieces, axis=1), counts=np.concatenate(counts))  # type: ignore[misc]


def _stays_whole(fetches: Fetches, sampled_us: Ints, requested: Requested) -> Mask:
    size = len(fetches.start_us) + 1
    firsts = (np.searchsorted(fetches.start_us, requested.starts_us) - requested.lead_rows).clip(0)
    stops = np.searchsorted(fetches.start_us, requested.stops_us, "right")
    changes = np.bincount(firsts, minlength=size) - np.bincount(stops, minlength=size)
    stays: Mask = (np.cumsum(changes)[:-1] > 0) | (fetches.index == 0)
    stays[np.searchsorted(fetches.start_us, sampled_us, "right") - 1] = True
    return stays
