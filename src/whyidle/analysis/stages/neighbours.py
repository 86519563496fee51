"""Tells from the order of a rank's calls whom it takes activations from, and passes them to.

A stage receives before its model runs, and sends once it has, before any backward. Ring attention
exchanges in the middle of the model, and a hand-written all-reduce after backward.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.arrays import latest, upcoming
from whyidle.analysis.stages.passes import collectives
from whyidle.analysis.steps import phases
from whyidle.analysis.steps.step_ends import MODEL, main_model_calls
from whyidle.analysis.steps.step_table import StepTable
from whyidle.journal import marks
from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.process import Process

# Policy: a module that receives and sends for itself does so within this share of either end.
EDGE_OF_A_CALL_SHARE = 0.1
# Policy: a pipeline's transfers are in at least this share of the steps.
MIN_STEP_SHARE = 0.5


@dataclass(frozen=True)
class Neighbours:
    """The ranks that one exchanges with outside its model, in most steps."""

    fed_by: frozenset[int]  # It receives from these before its first model call.
    sent_kib: dict[int, float]  # By peer: the largest send between that call and any backward.
    begins_unfed: bool  # Its very first model call came before any receive.


def find_neighbours(table: StepTable, process: Process, first_calls: Mask) -> Neighbours:
    """`first_calls` are the marks that begin each step's first model call."""
    timeline = table.timeline
    sends = collectives(timeline, process, lambda each: each.operation == "send")
    receives = collectives(timeline, process, lambda each: each.operation == "recv")
    calls = main_model_calls(timeline)
    done_share = _share_of_the_call_done(table, calls)
    is_early = done_share < EDGE_OF_A_CALL_SHARE
    is_late = done_share > 1 - EDGE_OF_A_CALL_SHARE
    in_a_call = latest(calls, timeline.begins(*MODEL))
    in_the_model = (sends | receives) & in_a_call & ~is_early & ~is_late
    in_a_ring = set(_peers(table, process, np.flatnonzero(in_the_model)).tolist())

    work = calls | timeline.about(marks.BACKWARD)
    in_a_first_call = latest(calls, first_calls)
    before = (upcoming(work, first_calls) & ~in_a_call) | (in_a_first_call & is_early)
    after = latest(first_calls | timeline.about(marks.BACKWARD, marks.OPTIMIZER), first_calls)
    after &= ~in_a_call | is_late
    fed_by = _usual_sizes_kib(table, process, receives & before)
    sent_kib = _usual_sizes_kib(table, process, sends & after)
    return Neighbours(
        frozenset(fed_by.keys() - in_a_ring),
        {peer: kib for peer, kib in sent_kib.items() if peer not in in_a_ring},
        not receives[: first_calls.argmax()].any(),
    )


def _share_of_the_call_done(table: StepTable, calls: Mask) -> Floats:
    """Return, for each mark inside a model call, how much of that call's own time has passed."""
    own_us = table.duration_us * (table.phase != phases.COLLECTIVE)
    so_far_us = np.cumsum(own_us) - own_us
    began_us = np.maximum.accumulate(so_far_us * calls)
    ended_us = np.minimum.accumulate(np.where(calls, so_far_us, so_far_us[-1])[::-1])[::-1]
    share: Floats = (so_far_us - began_us) / np.maximum(ended_us - began_us, 1)
    return share


def _peers(table: StepTable, process: Process, at: Ints) -> Ints:
    """Return the peer of each of these calls, or -1 where that is not known."""
    keys, which = np.unique(table.timeline.key[at], return_inverse=True)
    peers = (process.collectives[key].peer for key in keys)
    return np.array([-1 if peer is None else peer for peer in peers], dtype=int)[which]


def _usual_sizes_kib(table: StepTable, process: Process, transfers: Mask) -> dict[int, float]:
    """Return the largest of these transfers with each peer that has one in most steps."""
    at = np.flatnonzero(transfers & table.in_steady)
    peers = _peers(table, process, at)
    sizes_kib = {}
    for peer in np.unique(peers[peers >= 0]).tolist():
        own = at[peers == peer]
        if len(np.unique(table.step_of(own))) >= MIN_STEP_SHARE * table.timed_count:
            sizes_kib[peer] = float(table.timeline.size[own + 1].max())
    return sizes_kib
