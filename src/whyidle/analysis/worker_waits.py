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
    is_first[asks[np.unique(timeline.key[asks], return_index=True)[1]]] = True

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
    for opening in openings[np.isin(timeline.key[openings], list(passes))]:
        key = int(timeline.key[opening])
        own = asks[timeline.key[asks] == key]
        for worker_id, worker in enumerate(passes[key]):
            if worker is not None:
                opened_us = timeline.host_us[opening]
                yield _split(timeline, own[worker_id::workers], worker.fetches, opened_us)


def _split(timeline: Timeline, asks: Ints, fetches: Fetches, opened_us: int) -> tuple[Ints, Floats]:
    """The trainer's waits for one worker's batches in one pass: a row each, a column per wait."""
    firsts = np.flatnonzero((fetches.index == 0) & (fetches.start_us >= opened_us))
    start, stop = np.append(firsts, [len(fetches.index)] * 2)[:2]
    rows = np.arange(start, stop)
    rows = rows[fetches.index[rows] < np.searchsorted(asks, len(timeline) - 1)]
    at = asks[fetches.index[rows]]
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
