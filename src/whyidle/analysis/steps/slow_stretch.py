"""Finds the one stretch of a series of step times that is suddenly slower than what came before.

Steps are taken in blocks of several widths. Narrow blocks see past pauses, and wide ones see a
slowness that only every few steps show, as when they wait for workers in turn.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from whyidle.model.arrays import Floats, Ints, Mask

MAX_BLOCKS = 2000  # This bounds the cost.
LEVEL_BLOCKS = 5  # A level is the median of this many blocks, so no stretch is shorter.
THRESHOLDS = 5  # This many are tried, between the lowest level and the highest.
# The rest are policies. Fewer steps than these show no usual pace, or are one pause.
MIN_STEPS_BEFORE = 10
MIN_PASSING_STEPS = 8
MIN_STEP_GROWTH = 1.25
# This share of the stretch's blocks are slow, and it holds this share of all the slow ones.
MIN_SLOW_SHARE = 0.8
MIN_HELD_SHARE = 0.7
# This share of the growth comes within this many blocks of the start. Less is a gradual rise.
MIN_JUMP_SHARE = 0.65
JUMP_BLOCKS = 3
# The rise is this many standard errors. Simulated noise then passes in about 1% of short runs.
MIN_STANDARD_ERRORS = 8
# A block that exceeds its level by this many slow ones holds a pause, such as a checkpoint.
PAUSE_FACTOR = 2
# Wider blocks place the change less well, so they must find this many times the loss.
WIDER_GAIN = 1.5


@dataclass(frozen=True)
class SlowStretch:
    """The slow steps, from `start` up to `stop`. All are positions in the series."""

    start: int
    stop: int
    before: Ints  # The steps to take the usual pace from, which leave out pauses.
    during: Ints  # Likewise, for the slow pace.
    lost: float  # In all, in the series' unit.


def find_slow_stretch(times: Floats) -> SlowStretch | None:
    """Return the stretch that loses most, or None if the series has no sudden, single one."""
    best = None
    width = max(len(times) // MAX_BLOCKS, 1)
    while len(times) // width >= 3 * LEVEL_BLOCKS:
        found = max(_candidates(times, width), key=lambda stretch: stretch.lost, default=None)
        if found and (best is None or found.lost > WIDER_GAIN * best.lost):
            best = found
        width *= 2
    return best


def _candidates(times: Floats, width: int) -> Iterator[SlowStretch]:
    edges = np.linspace(0, len(times), len(times) // width + 1).astype(int)
    blocks = np.add.reduceat(times, edges[:-1]) / np.diff(edges)
    levels = np.median(sliding_window_view(blocks, LEVEL_BLOCKS), axis=1)
    if levels.min() <= 0 or levels.max() < MIN_STEP_GROWTH * levels.min():
        return
    for threshold in np.geomspace(levels.min(), levels.max(), THRESHOLDS + 2)[1:-1]:
        slow = blocks > threshold
        first, stop = _densest(slow)
        if not (_is_a_jump(blocks, first, stop) and _stands_alone(slow, first, stop)):
            continue
        is_plain = _without_pauses(blocks, first, stop)
        if _is_beyond_chance(blocks, is_plain, first, stop):
            stretch = _placed(times, edges, blocks, is_plain, first, stop)
            if _is_long_enough(stretch, len(times)):
                yield stretch


def _densest(slow: Mask) -> tuple[int, int]:
    """Return the range in which slow blocks outnumber the others by most."""
    lead = np.append(0, np.cumsum(np.where(slow, 1, -1)))
    stop = int((lead - np.minimum.accumulate(lead)).argmax())
    first = stop - int(lead[stop::-1].argmin())
    if len(slow) - stop < LEVEL_BLOCKS // 2 + 1:  # That is too few to show a recovery.
        stop = len(slow)
    return first, stop


def _is_a_jump(blocks: Floats, first: int, stop: int) -> bool:
    if min(first, stop - first) < LEVEL_BLOCKS:
        return False
    usual = np.median(blocks[:first])
    slow = np.median(blocks[first:stop])
    just_before = np.median(blocks[first - JUMP_BLOCKS : first])
    just_after = np.median(blocks[first : first + JUMP_BLOCKS])
    is_sudden = just_after - just_before >= MIN_JUMP_SHARE * (slow - usual)
    return bool(is_sudden and slow >= MIN_STEP_GROWTH * usual)


def _stands_alone(slow: Mask, first: int, stop: int) -> bool:
    """Return whether the stretch is slow throughout, and is not one of several."""
    if slow[first:stop].mean() < MIN_SLOW_SHARE:
        return False
    # A slow block between quick ones is a pause, and no rival.
    lasting = slow & (np.roll(slow, 1) | np.roll(slow, -1))
    return bool(lasting[first:stop].sum() >= MIN_HELD_SHARE * lasting.sum())


def _without_pauses(blocks: Floats, first: int, stop: int) -> Mask:
    slow = np.median(blocks[first:stop])
    levels = np.full(len(blocks), np.median(blocks[:first]))
    levels[first:stop] = slow
    is_plain: Mask = blocks - levels < PAUSE_FACTOR * slow
    return is_plain


def _is_beyond_chance(blocks: Floats, is_plain: Mask, first: int, stop: int) -> bool:
    inside = np.zeros(len(blocks), dtype=bool)
    inside[first:stop] = True
    slow = blocks[inside & is_plain]
    others = blocks[~inside & is_plain]
    standard_error = others.std(ddof=1) * np.sqrt(1 / len(slow) + 1 / len(others))
    return bool(slow.mean() - others.mean() >= MIN_STANDARD_ERRORS * standard_error)


def _placed(
    times: Floats, edges: Ints, blocks: Floats, is_plain: Mask, first: int, stop: int
) -> SlowStretch:
    """Return the stretch of these blocks, with its ends found to the step."""
    middle = (np.median(blocks[:first]) + np.median(blocks[first:stop])) / 2
    excess = np.append(0, np.cumsum(times - middle))
    start = int(edges[first])
    end = int(edges[stop])
    if len(blocks) < len(times):
        start = int(edges[first - 1] + excess[edges[first - 1] : edges[first + 1]].argmin())
        if stop < len(blocks):
            end = int(edges[stop - 1] + excess[edges[stop - 1] : edges[stop + 1] + 1].argmax())
    is_a_plain_step = np.repeat(is_plain, np.diff(edges))
    before = np.flatnonzero(is_a_plain_step[:start])
    during = start + np.flatnonzero(is_a_plain_step[start:end])
    lost = (times[during].mean() - times[before].mean()) * (end - start)
    return SlowStretch(start, end, before, during, float(lost))


def _is_long_enough(stretch: SlowStretch, step_count: int) -> bool:
    if stretch.start < MIN_STEPS_BEFORE:
        return False
    return stretch.stop == step_count or stretch.stop - stretch.start >= MIN_PASSING_STEPS
