"""Measures a sudden slowdown: when it came, which phases grew, and what else changed then."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from whyidle.analysis.loader.batch_cost import BatchCost, BatchProducer, measure_batch_cost
from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.series import between, mean_of
from whyidle.analysis.stacks.hotspots import Hotspot, hottest
from whyidle.analysis.stacks.samples import MIN_THINNED_SAMPLES
from whyidle.analysis.steps import phases
from whyidle.analysis.steps.slow_stretch import SlowStretch, find_slow_stretch
from whyidle.analysis.steps.step_ends import main_model_calls
from whyidle.analysis.steps.step_table import StepTable
from whyidle.analysis.steps.work_per_step import WorkPerStep
from whyidle.journal import marks
from whyidle.model.arrays import Floats, Ints
from whyidle.model.readings import Series
from whyidle.model.summary import PHASES

# Policy: a line is named if its samples show this share of the phase's growth.
MIN_LINE_SHARE = 0.3


class Shift(NamedTuple):
    """A figure before the change, and in the slow steps."""

    before: float
    after: float

    @property
    def rise(self) -> float:
        return self.after - self.before

    @property
    def factor(self) -> float:
        return self.after / max(self.before, 1e-9)


class _Span(NamedTuple):
    """Some steps, and when they ran on the host's clock."""

    steps: Ints
    start_us: int
    stop_us: int


@dataclass(frozen=True)
class SuddenChange:
    """Steps that turned slow at one point. A reading that is missing on either side is None."""

    first_step: int
    last_step: int | None  # None if they stayed slow.
    steps_before: int
    slow_steps: int
    slow_share: float  # Of the timed steps.
    into_the_run_s: float
    step_ms: Shift  # Less validation, compiling and pauses.
    phases_ms: dict[str, Shift]
    phase: str  # The one that grew most.
    spot: Hotspot | None
    is_blocked: bool  # The added time is spent asleep, and not working.
    is_collecting: bool  # It is garbage collection.
    work_growth: float
    has_a_new_model: bool
    core_wait_share: Shift | None  # Of the time of whoever does the phase's work.
    gpu_clock_mhz: Shift | None
    swap_bytes_per_s: Shift | None
    disk_bytes_per_s: Shift | None

    @property
    def slow_s(self) -> float:
        return self.slow_steps * self.step_ms.after / 1000

    @property
    def lost_ms(self) -> float:
        """Return the loss per step, over the whole run."""
        return self.step_ms.rise * self.slow_share


def find_sudden_changes(rank: RankFacts) -> Iterator[SuddenChange]:
    """Yield the change in the whole step, and then any outside the model, which its noise hides."""
    table = rank.sampled.table
    phases_us = _phases_less_validation_us(table)
    step_us = np.maximum(sum(phases_us) - table.compile_us, 0)
    stretch = find_slow_stretch(step_us[table.timed])
    if stretch:
        yield _measure(rank, stretch, phases_us, step_us)
    outside_us = reduce(np.add, (phases_us[phase] for phase in phases.OUTSIDE_THE_MODEL))
    stretch = find_slow_stretch(outside_us[table.timed].astype(float, copy=False))
    if stretch:
        change = _measure(rank, stretch, phases_us, step_us)
        if PHASES.index(change.phase) not in phases.IN_THE_MODEL:
            yield change


def _measure(
    rank: RankFacts, stretch: SlowStretch, phases_us: list[Floats], step_us: Floats
) -> SuddenChange:
    table = rank.sampled.table
    timed = np.flatnonzero(table.timed)
    before = _span(table, timed[stretch.before])
    during = _span(table, timed[stretch.during])

    def shift_ms(time_us: Floats) -> Shift:
        return Shift(*(time_us[span.steps].mean(dtype=float) / 1000 for span in (before, during)))

    phases_ms = {name: shift_ms(phases_us[i]) for i, name in enumerate(PHASES)}
    phase = max(phases_ms, key=lambda name: phases_ms[name].rise)
    added = _added_by_workers(rank, phase, before, during)
    if added is None:
        added = _added_by_the_trainer(rank, phase, phases_ms[phase].rise, before, during)
    began_unix_s = rank.process.unix_s(during.start_us)
    work = WorkPerStep.of(table.timeline, table.steps.edges, table.validation, table.rows)
    gpu_series = next((card.series for card in rank.cards), None)
    return SuddenChange(
        first_step=int(table.numbers_of(timed)[stretch.start]),
        last_step=_last_step(table.numbers_of(timed), stretch),
        steps_before=stretch.start,
        slow_steps=stretch.stop - stretch.start,
        slow_share=(stretch.stop - stretch.start) / len(timed),
        into_the_run_s=began_unix_s - (rank.node.started_unix_s or rank.process.started_unix_s),
        step_ms=shift_ms(step_us),
        phases_ms=phases_ms,
        phase=phase,
        spot=added.spot,
        is_blocked=added.is_blocked,
        is_collecting=added.is_collecting,
        work_growth=work.growth(before.steps, during.steps),
        has_a_new_model=_has_a_new_model(table, before, during),
        core_wait_share=added.core_wait_share,
        gpu_clock_mhz=_reading(rank, gpu_series, "sm_clock_mhz", before, during),
        swap_bytes_per_s=_reading(rank, rank.node.host, "swap_in_bytes_per_s", before, during),
        disk_bytes_per_s=_reading(rank, rank.node.host, "disk_read_bytes_per_s", before, during),
    )


def _phases_less_validation_us(table: StepTable) -> list[Floats]:
    """Return each phase's column."""
    at = np.flatnonzero(table.validation)
    phases_us = list(table.phases_us.T)
    validation_us = table.sum_per_step(at, table.duration_us[at].astype(np.int64))
    phases_us[phases.RESIDUAL] = np.maximum(phases_us[phases.RESIDUAL] - validation_us, 0)
    return phases_us


def _span(table: StepTable, steps: Ints) -> _Span:
    start_us, stop_us = table.edges_us[[steps[0], steps[-1] + 1]]
    return _Span(steps, int(start_us), int(stop_us))


def _last_step(numbers: Ints, stretch: SlowStretch) -> int | None:
    if stretch.stop == len(numbers):
        return None
    return int(numbers[stretch.stop - 1])


def _has_a_new_model(table: StepTable, before: _Span, during: _Span) -> bool:
    """Return whether most slow steps call a model that few earlier ones did."""
    timeline = table.timeline
    calls = np.flatnonzero(main_model_calls(timeline) & ~timeline.has(marks.END) & table.in_steady)
    calls = calls[~table.validation[calls]]
    _, model = np.unique(timeline.key[calls], return_inverse=True)
    rows = np.arange(len(table.steps))[table.rows]

    def calls_per_step(span: _Span) -> Floats:
        weights = np.bincount(rows[span.steps], minlength=len(table.steps))[table.row_of(calls)]
        return np.bincount(model, weights) / len(span.steps)

    earlier = calls_per_step(before)
    later = calls_per_step(during)
    is_new = earlier < later / 2
    return bool(later[is_new].sum() >= 0.5)


class _AddedTime(NamedTuple):
    """Where the added time goes, in the thread or the workers that spend it."""

    spot: Hotspot | None
    is_blocked: bool
    is_collecting: bool
    core_wait_share: Shift | None


def _added_by_the_trainer(
    rank: RankFacts, phase: str, rise_ms: float, before: _Span, during: _Span
) -> _AddedTime:
    samples = rank.sampled.samples
    steps = samples.step
    # Summed over any samples, this gives their time in a slow step less that in an earlier one.
    sign = np.isin(steps, during.steps) / len(during.steps)
    sign -= np.isin(steps, before.steps) / len(before.steps)
    chosen = (samples.phase == PHASES.index(phase)) & samples.working & ~samples.validating
    added_us = sign * (samples.own_us + samples.gc_us) * chosen
    grown = [pair for pair in samples.weights(chosen, added_us) if pair[1] > 0]
    spot = hottest(grown)
    rise_us = rise_ms * 1000
    if spot and spot.share * sum(time_us for _, time_us in grown) < MIN_LINE_SHARE * rise_us:
        spot = None
    is_unclear = samples.is_thinned and np.count_nonzero(added_us > 0) < MIN_THINNED_SAMPLES
    if is_unclear:  # A few samples of many seconds each would show growth anywhere.
        spot = None
        sign[:] = added_us[:] = 0
    earlier = _core_wait_share(rank, before)
    later = _core_wait_share(rank, during)
    core_wait_share = None
    if earlier is not None and later is not None:
        core_wait_share = Shift(earlier, later)
    return _AddedTime(
        spot,
        is_blocked=bool(added_us[samples.state == marks.BLOCKED].sum() > rise_us / 2),
        is_collecting=bool((sign * samples.gc_us)[chosen].sum() > rise_us / 2),
        core_wait_share=core_wait_share,
    )


def _core_wait_share(rank: RankFacts, span: _Span) -> float | None:
    """Return the share of a span for which the training thread was ready and had no core."""
    usage = rank.process.usage
    if usage is None:
        return None
    queue_us = usage.column("queue_us")
    known = ~np.isnan(queue_us)
    if np.count_nonzero(known) < 2:
        return None
    ends_unix_s = [rank.process.unix_s(span.start_us), rank.process.unix_s(span.stop_us)]
    waited_us = np.ptp(np.interp(ends_unix_s, usage.unix_s[known], queue_us[known]))
    return min(float(waited_us) / (span.stop_us - span.start_us), 1)


def _added_by_workers(
    rank: RankFacts, phase: str, before: _Span, during: _Span
) -> _AddedTime | None:
    """Return None unless the step waits for workers. The trainer's line says nothing then."""
    waits = rank.loader_waits
    if phase != "input" or waits is None or not waits.loader.workers:
        return None

    def cost_in(span: _Span) -> BatchCost | None:
        producers = []
        for worker in waits.workers:
            start_us = worker.fetches.start_us
            counted = (start_us >= span.start_us) & (start_us < span.stop_us)
            producers.append(BatchProducer(worker.fetches, counted, worker.samples))
        return measure_batch_cost(producers)

    earlier = cost_in(before)
    later = cost_in(during)
    if earlier is None or later is None:
        return _AddedTime(None, False, False, None)
    stage = max(later.stages_ms, key=lambda name: later.stages_ms[name] - earlier.stages_ms[name])
    shares = (cost.queue_ms / max(cost.ms + cost.queue_ms, 1e-6) for cost in (earlier, later))
    return _AddedTime(later.spots[stage], stage == "storage", False, Shift(*shares))


def _reading(
    rank: RankFacts, series: Series | None, column: str, before: _Span, during: _Span
) -> Shift | None:
    if series is None:
        return None
    means = []
    for span in (before, during):
        unix_s = rank.process.unix_s
        inside = between(series, unix_s(span.start_us), unix_s(span.stop_us))
        mean = mean_of(series, column, inside)
        if mean is None:
            return None
        means.append(mean)
    return Shift(*means)
