"""Chooses the steps of a long timeline whose marks are kept, and a stand-in for each other one."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from whyidle.model.arrays import Ints, Mask
from whyidle.readers.run.step_scan import Scan, Times

# All of these are policies. At most this many marks are drawn, or this many steps if that is more.
DRAWN_MARKS = 200_000
DRAWN_STEPS = 4096
MIN_STRIDE = 4  # Keeping more than one step in this many saves too little.
STRETCH_STEPS = 128  # Steps are drawn this many in a row. So many are also kept at each end.
# A step's chance of being drawn doubles at twice this many mean steps, and at each doubling after.
STALL_STEPS = 8
STALL_REACH_STEPS = 2  # Other ranks, and the host, may feel a stall this many steps away.
# A stretch is slow if it takes this many median ones. Ranks' lateness counts from 5% of a step.
SLOW_STRETCH_RATIO = 1.05
KIND_RATIO = 1.2  # Steps of one kind differ in length by less than this factor,
KIND_SHARE = 0.1  # and in their input, or their time in no call, by less than this share of it.
MAX_PATTERNS = 64  # Rarer patterns are told apart only by their number of marks.
# A kind has at least this many stand-ins for all of the run's time, within the next two limits.
STAND_INS_PER_RUN = 5000
FEWEST_STAND_INS = 8
MOST_STAND_INS = 256
STAND_IN_MARKS = 50_000  # A kind of very large steps has fewer, but no fewer than two.
MAX_NOTED_STEPS = 512  # For each kind of note.
# Where no ranks are compared, fewer steps are kept if they have more marks than this on average:
# half as many for each doubling, down to one in MAX_SCALE.
LARGE_STEP_MARKS = 128
MAX_SCALE = 32
LARGE_KIND_RATIO = 1.5  # The KIND_RATIO of such steps, whose lengths and sizes may vary widely.
LARGE_STALL_MARKS = 1024  # There, a stall with this many has no more chance than a usual step.

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_SIZE_CLASSES = 128
_SHARE_CLASSES = 2 * round(1 / KIND_SHARE) + 1


class Choice(NamedTuple):
    """These have a row for each of a scan's steps."""

    kept: Mask
    stand_in: Ints  # The step itself, if it and both its neighbours are kept.
    draw_weight: Ints  # One over its chance if it was drawn, and else 0.
    is_evenly_drawn: Mask  # Its lot would have drawn it with a usual step's chance.


def _scale_for(mark_count: int, step_count: float, has_peers: bool) -> int:
    """Return how many times fewer steps are kept for their size."""
    if has_peers:  # Ranks must draw the same steps, and enough of them to show a rare straggler.
        return 1
    return min(_power_of_two(mark_count / max(step_count, 1) / LARGE_STEP_MARKS), MAX_SCALE)


def _power_of_two(ratio: float) -> int:
    return 1 << math.ceil(math.log2(max(ratio, 1)))


def stride_for(mark_count: int, step_count: float, has_peers: bool) -> int:
    """Return of how many usual steps one is drawn: a power of two, or 1 to keep them all."""
    drawn_steps = DRAWN_STEPS / _scale_for(mark_count, step_count, has_peers)
    stride = _power_of_two(min(mark_count / DRAWN_MARKS, step_count / drawn_steps))
    if stride < MIN_STRIDE:
        return 1
    return stride


def choose_steps(scan: Scan, noted_us: list[list[int]], has_peers: bool) -> Choice:
    """Return the choice. It keeps the steps under way at each list's times, or at some of many."""
    step_us = np.diff(scan.edges_us)
    count = len(step_us)
    sizes = np.diff(scan.edges)
    scale = _scale_for(scan.mark_count, count, has_peers)
    stride = stride_for(scan.mark_count, count, has_peers)
    stretch = max(STRETCH_STEPS // scale, 2)
    doublings = _stall_doublings(step_us, stride, has_peers | (sizes < LARGE_STALL_MARKS))
    np.maximum(doublings, _stretch_doublings(step_us, stride, stretch), out=doublings)
    draw_weight = _draw(np.int32(stride) >> doublings, stretch)

    alone = scan.must_be_kept  # These stand for no other step.
    alone[:stretch] = alone[-stretch:] = True
    for times_us in noted_us:
        wanted_us = times_us[:: len(times_us) * scale // MAX_NOTED_STEPS + 1]
        alone[(np.searchsorted(scan.edges_us, wanted_us, "right") - 1).clip(0, count - 1)] = True
    alone[step_us.argmax()] = True
    kinds = _steps_by_kind(scan, step_us, doublings, alone, scale)
    run_us = max(int(step_us.sum()), 1)
    stand_ins = [
        _stand_ins(steps, draw_weight, step_us[steps[0]] / run_us, sizes[steps[0]], scale)
        for steps in kinds
    ]

    needed = alone | (draw_weight > 0)
    for steps in stand_ins:
        needed[steps] = True
    # A step next to a seam is not timed. Ranks are compared from the middle of the step before,
    # and a sync costs time in the step after. Neither matters to large steps.
    kept = needed.copy()
    reach = 2
    if scale > 1:
        reach = 1
    for distance in range(1, reach + 1):
        kept[:-distance] |= needed[distance:]
        kept[distance:] |= needed[:-distance]
    is_whole = kept & np.roll(kept, 1) & np.roll(kept, -1)
    stand_in = np.arange(count, dtype=np.int32)
    for steps, chosen in zip(kinds, stand_ins, strict=True):
        others = steps[~is_whole[steps]]
        # In order, so that each has an equal weight, and stands for steps of its part of the run.
        stand_in[others] = chosen[np.arange(len(others)) * len(chosen) // max(len(others), 1)]
    is_evenly_drawn = _draw(np.full(count, stride, np.int32), stretch) > 0
    return Choice(kept, stand_in, draw_weight, is_evenly_drawn)


def _stall_doublings(step_us: Ints, stride: int, may_count: Mask) -> Ints:
    """Return how often each step's chance is doubled, for a stall in it or near it."""
    stall_us = max(STALL_STEPS * step_us.mean(), 1)
    stalls = np.flatnonzero((step_us >= 2 * stall_us) & may_count)
    own = np.log2(np.minimum(step_us[stalls] / stall_us, stride)).astype(np.int8)
    doublings = np.zeros(len(step_us), np.int8)
    for distance in range(-STALL_REACH_STEPS, STALL_REACH_STEPS + 1):
        np.maximum.at(doublings, (stalls + distance).clip(0, len(step_us) - 1), own)
    return doublings


def _stretch_doublings(step_us: Ints, stride: int, stretch: int) -> Ints:
    """Return how often each step's chance is doubled, for being in a slow stretch.

    A usual draw may miss a slow hour of a week. So at most as many stretches again are drawn, each
    with a chance in proportion to the time that it loses. Stalls have a draw of their own.
    """
    starts = np.arange(0, len(step_us), stretch)
    is_plain = step_us < 2 * STALL_STEPS * step_us.mean()
    plain_counts = np.add.reduceat(is_plain, starts, dtype=np.int32)
    means_us = np.add.reduceat(step_us * is_plain, starts) / np.maximum(plain_counts, 1)
    usual_us = np.median(means_us)
    lost_us = (means_us - usual_us) * (means_us >= SLOW_STRETCH_RATIO * usual_us)
    usual_chances = len(starts) * lost_us / max(lost_us.sum(), 1)
    doublings: Ints = np.log2(usual_chances.clip(1, stride)).astype(np.int8)
    return doublings.repeat(stretch)[: len(step_us)]


def _draw(weights: Ints, stretch: int) -> Ints:
    """Return the weights of the steps that are drawn, and 0 for the rest.

    A step's lot depends only on its number, so ranks draw the same ones. Multiples of the golden
    ratio spread them evenly, and fall in with no period of the job's.
    """
    stretches = np.arange(1, len(weights) // stretch + 2)
    highest_weights = (1 / (stretches * _GOLDEN_RATIO % 1)).astype(np.int32)
    return weights * (weights <= highest_weights.repeat(stretch)[: len(weights)])


def _steps_by_kind(
    scan: Scan, step_us: Ints, doublings: Ints, alone: Mask, scale: int
) -> list[Ints]:
    """Return the steps of each kind: those alike in their times, marks and neighbours."""
    ratio = KIND_RATIO
    if scale > 1:
        ratio = LARGE_KIND_RATIO
    pattern = _pattern_classes(scan, MAX_PATTERNS // scale, ratio)
    is_odd = pattern > 0
    kind = _dense(pattern * _SIZE_CLASSES + _size_classes(step_us, ratio))
    for part_us in (scan.input_us, scan.outside_us):
        kind = _dense(kind * _SHARE_CLASSES + _share_classes(part_us, step_us))
    if scale == 1:  # A large step is hardly touched by its neighbours.
        kind = _dense((kind * 32 + doublings) * 4 + 2 * np.roll(is_odd, 1) + np.roll(is_odd, -1))
    kind += 1
    kind[alone] = 0
    order = np.argsort(kind.astype(np.min_scalar_type(kind.max())), kind="stable")
    by_kind = np.split(order, np.cumsum(np.bincount(kind))[:-1])
    return [steps for steps in by_kind[1:] if len(steps)]


def _pattern_classes(scan: Scan, most: int, ratio: float) -> Ints:
    """Return a small number for each step's pattern. The usual one is 0."""
    patterns, counts = np.unique(scan.patterns[:: STRETCH_STEPS - 1], return_counts=True)
    odd = np.flatnonzero(scan.patterns != patterns[counts.argmax()])
    classes = np.zeros(len(scan.patterns), np.int32)
    if len(odd):
        _, which, counts = np.unique(scan.patterns[odd], return_inverse=True, return_counts=True)
        place = np.argsort(np.argsort(-counts, kind="stable"))[which] + 1
        by_size = most + _size_classes(scan.edges[odd + 1] - scan.edges[odd], ratio)
        classes[odd] = np.where(place < most, place, by_size)
    return classes


def _size_classes(sizes: Ints, ratio: float) -> Ints:
    """Return a class for each size. The median lies in the middle of its own."""
    logs = np.log(np.maximum(sizes, 1), dtype=np.float32) / np.float32(math.log(ratio))
    logs += _SIZE_CLASSES // 4 + 0.5 - np.median(logs[:: STRETCH_STEPS - 1])
    classes: Ints = logs.clip(0, _SIZE_CLASSES - 1).astype(np.int32)
    return classes


def _share_classes(part_us: Times, step_us: Ints) -> Ints:
    """Return a class for how far a part of each step is from the usual, as a share of the step."""
    shares = part_us - np.median(part_us[:: STRETCH_STEPS - 1])
    shares /= np.maximum(step_us, 1, dtype=np.float32)
    classes: Ints = (shares.clip(-1, 1) / KIND_SHARE + _SHARE_CLASSES / 2).astype(np.int8)
    return classes


def _dense(numbers: Ints) -> Ints:
    """Return the numbers, renumbered from 0 with none left out."""
    is_used = np.zeros(numbers.max() + 1, dtype=bool)
    is_used[numbers] = True
    return (np.cumsum(is_used, dtype=np.int32) - 1).take(numbers)


def _stand_ins(steps: Ints, draw_weight: Ints, share_of_one: float, size: int, scale: int) -> Ints:
    """Return a kind's drawn steps or, where those are too few, some from all over the run."""
    wanted = np.clip(
        STAND_INS_PER_RUN * share_of_one * len(steps), FEWEST_STAND_INS, MOST_STAND_INS
    )
    wanted = min(max(min(int(wanted), max(STAND_IN_MARKS // size, 2)) // scale, 1), len(steps))
    drawn: Ints = steps[draw_weight[steps] > 0]
    if len(drawn) >= wanted:
        return drawn
    # One from each equal part. Even gaps could fall in with a period of the job's.
    bounds = np.arange(wanted + 1) * len(steps) // wanted
    offsets = np.arange(1, wanted + 1) * _GOLDEN_RATIO % 1 * np.diff(bounds)
    chosen: Ints = steps[bounds[:-1] + offsets.astype(int)]
    return chosen
