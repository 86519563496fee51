"""Measures one of many ranks, and keeps no more of it than comparing it with the others needs.

That is each aligned step's own work and time in collectives, so that no pause is lost. The phases
are kept as means over short stretches, and single calls only for a sample of the steps.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from whyidle.analysis.ranks.aligned_steps import AlignedSteps, DrawnSteps, ThinnedSteps
from whyidle.analysis.ranks.routed_calls import RoutedCalls
from whyidle.analysis.steps import phases
from whyidle.analysis.steps.step_stats import StepStats, measure_in_parts
from whyidle.model.arrays import Ints, Mask
from whyidle.model.interleaving import InParts
from whyidle.model.process import Process

# All of these are policies. The ranks' samples take about this much together,
SAMPLE_BYTES = 16 << 20
# but hold this many steps at least.
MIN_SAMPLED_STEPS = 32
# So that a rare collective is seen, twice this many are kept for each number of calls in a step,
STEPS_PER_CALL_COUNT = 4
# or for this many such numbers, if it keeps changing.
MAX_CALL_COUNTS = 8

_STEP_BYTES = 100  # A sampled step's columns, and its stretch's.
_CALL_BYTES = 12
_ROUTED_CALL_BYTES = 32


def digest_steps(process: Process) -> InParts[StepStats | None]:
    """Return the process's step stats, thinned if all ranks' would not fit in memory."""
    stats = yield from measure_in_parts(process)
    yield
    if stats is None or stats.aligned is None or stats.steady is None:
        return stats
    aligned = stats.aligned
    budget_bytes = SAMPLE_BYTES / (process.world_size or 1)
    if stats.routed:
        stats = replace(stats, routed=_thin_routed_calls(stats.routed, budget_bytes))
    count = len(aligned.timed)
    stride = _stride(count, count * _STEP_BYTES + len(aligned.call_us) * _CALL_BYTES, budget_bytes)
    is_drawn = isinstance(aligned, DrawnSteps)
    if stride == 1 and not is_drawn:
        return stats
    assert stats.steady
    steady = replace(stats.steady, step_ms=stats.steady.step_ms.astype(np.float32))
    if not is_drawn:
        aligned = thin(aligned, stride)
    return replace(stats, aligned=aligned, steady=steady)


def _stride(step_count: int, size_bytes: int, budget_bytes: float) -> int:
    """Return a power of two, so that of two ranks' samples one is part of the other."""
    stride = 1
    while size_bytes / stride > budget_bytes and step_count >= 2 * stride * MIN_SAMPLED_STEPS:
        stride *= 2
    return stride


def _is_sampled(numbers: Ints, stride: int) -> Mask:
    """Return one step in `stride`, chosen alike on all ranks, and in step with no job's period."""
    mixed = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    sampled: Mask = mixed < np.uint64(2**64 // stride - 1)
    return sampled


def thin(aligned: AlignedSteps, stride: int) -> ThinnedSteps:
    count = len(aligned.timed)
    sampled = _is_sampled(aligned.first + np.arange(count), stride) & aligned.timed
    if aligned.calls.min() < aligned.calls.max():
        _add_steps_with_rare_calls(sampled, aligned)
    sample = aligned.only(sampled)

    by_column = np.empty((phases.RESIDUAL + 3, count), np.float32)
    by_column[:-2] = aligned.phases_us.T
    by_column[-2] = aligned.input_elements
    by_column[-1] = aligned.updates
    phases_us = by_column[:-2]
    inside_us = phases_us[phases.COLLECTIVE].copy()
    own_us = phases_us.sum(axis=0, dtype=float) - inside_us
    by_column *= aligned.timed
    starts = np.arange(0, count, stride)
    timed_counts = np.add.reduceat(aligned.timed, starts, dtype=int)
    totals = np.add.reduceat(by_column, starts, axis=1, dtype=float)
    phases_us -= totals[:-2].sum(axis=1, keepdims=True) / max(timed_counts.sum(), 1)
    phases_us[phases.COLLECTIVE] = -np.inf
    return ThinnedSteps(
        **{
            **vars(sample),
            "timed": aligned.timed,
            "steps": _narrowed(aligned.steps),
            "calls": _narrowed(aligned.calls),
            "ended_unix_s": aligned.ended_unix_s[-1:].copy(),
        },
        sampled=np.flatnonzero(sampled).astype(np.int32),
        each_own_us=own_us.astype(np.float32),
        each_inside_us=inside_us,
        slow_phase=phases_us.argmax(axis=0).astype(np.int8),
        stretch_starts=starts.astype(np.int32),
        stretch_means=(totals / np.maximum(timed_counts, 1)).T.astype(np.float32),
    )


def _add_steps_with_rare_calls(sampled: Mask, aligned: AlignedSteps) -> None:
    for calls in np.unique(aligned.calls[aligned.timed])[-MAX_CALL_COUNTS:]:
        # From both ends: ranks disagree on where warm-up ends, and on where a live run does.
        alike = np.flatnonzero((aligned.calls == calls) & aligned.timed)
        sampled[alike[-STEPS_PER_CALL_COUNT:]] = True
        sampled[alike[:STEPS_PER_CALL_COUNT]] = True


def _narrowed(counts: Ints) -> Ints:
    return counts.astype(np.min_scalar_type(-int(counts.max()) - 1))


def _thin_routed_calls(routed: RoutedCalls, budget_bytes: float) -> RoutedCalls:
    step_count = len(np.unique(routed.step))
    stride = _stride(step_count, len(routed.step) * _ROUTED_CALL_BYTES, budget_bytes)
    if stride == 1:
        return routed
    kept = _is_sampled(routed.step, stride)
    columns = {name: column[kept] for name, column in vars(routed).items() if name != "kinds"}
    return replace(routed, **columns)
