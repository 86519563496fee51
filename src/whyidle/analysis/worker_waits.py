"""Matches each of the trainer's waits with the worker's record of making that batch.

Workers share the trainer's clock, and take the batches of a pass in turn.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from whyidle import marks
from whyidle.analysis.batch_cost import ready_us
from whyidle.analysis.ledger import Ledger
from whyidle.model.run import Fetches, Floats, Ints, Mask, Timeline, Worker

# `sampling` is the trainer's own work beside the fetch: mostly, choosing the samples.
WAITS = ("making", "handoff", "worker_startup", "sampling")
MAKING, HANDOFF, STARTUP, SAMPLING = range(len(WAITS))


class WorkerWaits(NamedTuple):
    totals_us: Floats  # Exposed, by WAITS.
    # Busy workers also answer slowly. This much of the hand-off would remain if they were idle.
    lasting_handoff_share: float


def split_waits(
    ledger: Ledger,
    passes: dict[int, list[Worker | None]],
    workers: int,
    steady: Mask,
    delivers: Mask,
) -> WorkerWaits:
    """`steady` marks the loader's calls that count, and `delivers` those that gave a batch."""
    timeline = ledger.timeline
    asks = np.flatnonzero(timeline.begins(marks.INPUT) & ~timeline.has(marks.OPENING))
    is_first = np.zeros(len(timeline), dtype=bool)
    keys, firsts = np.unique(timeline.key[asks], return_index=True)
    is_first[asks[firsts]] = [not timeline.forgotten.fetches.get(key) for key in keys]

    observed_us = np.zeros((2, len(WAITS)))  # For later batches, and for each pass's first.
    handoffs_us = []
    for at, split_us in _observed(timeline, asks, passes, workers):
        exposure = ledger.duration_us[at] * delivers[at] / np.maximum(split_us.sum(axis=1), 1)
        np.add.at(observed_us, is_first[at].astype(int), split_us * exposure[:, None])
        handoffs_us += split_us[delivers[at], HANDOFF].tolist()

    totals_us = np.zeros(len(WAITS))
    totals_us[STARTUP] = ledger.duration_us[steady & ~delivers].sum()  # Starting and stopping.
    for first, shares in enumerate(observed_us):
        shares[MAKING] += not shares.any()
        totals_us += (
            ledger.duration_us[delivers & (is_first == first)].sum() * shares / shares.sum()
        )
    lasting = np.quantile(handoffs_us, 0.05) / np.mean(handoffs_us) if any(handoffs_us) else 1
    return WorkerWaits(totals_us, min(float(lasting), 1))


def _observed(
    timeline: Timeline, asks: Ints, passes: dict[int, list[Worker | None]], workers: int
) -> Iterator[tuple[Ints, Floats]]:
    openings = np.flatnonzero(timeline.begins(marks.INPUT) & timeline.has(marks.OPENING))
    opened_us = dict(zip(timeline.key[openings].tolist(), timeline.host_us[openings], strict=True))
    for key, its_workers in passes.items():
        own = asks[(timeline.key[asks] == key) & (asks < len(timeline) - 1)]
        forgotten = timeline.forgotten.fetches.get(key)
        if not len(own) or (key not in opened_us and forgotten is None):
            continue
        for worker_id, fetches in enumerate(its and its.fetches for its in its_workers):
            if fetches:
                rows = _rows_of_a_pass(fetches, opened_us.get(key), timeline.host_us[own[0]])
                turns = fetches.index[rows] * workers + worker_id - (forgotten or 0)
                is_seen = (turns >= 0) & (turns < len(own))
                yield _split(timeline, own[turns[is_seen]], fetches, rows[is_seen])


def _rows_of_a_pass(fetches: Fetches, opened_us: int | None, asked_us: int) -> Ints:
    """The first pass since the opening or, if that was forgotten, the one under way."""
    firsts = np.flatnonzero(fetches.index == 0)
    bounds = np.concatenate([[0], firsts, [len(fetches.index)] * 2])
    if opened_us is None:
        which = np.count_nonzero(fetches.start_us[firsts] <= asked_us)
    else:
        which = np.count_nonzero(fetches.start_us[firsts] < opened_us) + 1
    return np.arange(bounds[which], bounds[which + 1])


def _split(timeline: Timeline, at: Ints, fetches: Fetches, rows: Ints) -> tuple[Ints, Floats]:
    """The trainer's waits for some of a worker's batches: a row each, a column per wait."""
    asked_us, given_us = timeline.host_us[at], timeline.host_us[at + 1]
    made_us = np.clip(ready_us(fetches)[rows], asked_us, given_us)
    walls_us = ready_us(fetches) - fetches.start_us
    usual_us = np.mean(walls_us[fetches.index > 0]) if fetches.index.any() else np.inf
    warm_us = np.maximum(fetches.start_us[rows], ready_us(fetches)[rows] - usual_us)
    began_us = np.where(fetches.index[rows] == 0, np.clip(warm_us, asked_us, made_us), asked_us)
    split_us = np.zeros((len(at), len(WAITS)))
    split_us[:, STARTUP], split_us[:, MAKING] = began_us - asked_us, made_us - began_us
    split_us[:, HANDOFF] = given_us - made_us
    return at, split_us
