"""Measures one process: picks its training thread, counts its steps, and times them."""

from __future__ import annotations

from dataclasses import dataclass

from whyidle.analysis.ranks.align import align_steps
from whyidle.analysis.ranks.aligned_steps import AlignedSteps
from whyidle.analysis.ranks.routed_calls import RoutedCalls, find_routed_calls
from whyidle.analysis.ranks.side_streams import never_waits_in_the_model
from whyidle.analysis.rollouts.find import split_off_rollouts
from whyidle.analysis.stages.stage_steps import StageSteps, measure_stage
from whyidle.analysis.steps.cut_steps import BY_HAND, find_steps
from whyidle.analysis.steps.stand_ins import has_its_edges, has_its_steps
from whyidle.analysis.steps.steady_state import SteadyState, measure_steady
from whyidle.analysis.steps.step_ends import MODEL, StepEnds, by_counting, find_step_ends
from whyidle.analysis.steps.step_table import StepTable, usable_device_times
from whyidle.analysis.steps.steps_with_stacks import (
    SampledSteps,
    count_as_input,
    find_hand_made_batches,
    sample_steps,
)
from whyidle.analysis.steps.validation import find_validation
from whyidle.journal import marks
from whyidle.model.interleaving import InParts, finish
from whyidle.model.process import Process
from whyidle.model.timeline import Timeline


@dataclass(frozen=True)
class StepStats:
    """The steps of one process, and where their time went."""

    process: Process
    count: int
    warmup_count: int
    late_compile_count: int
    skipped_count: int  # Left out of an excerpt.
    found_by: str
    trains: bool
    on_device_clock: bool
    edges_unix_s: tuple[float, float, float]  # First step, end of warm-up, end of the last step.
    saw_modules: bool
    fed_by_a_thread: bool
    steps_on_other_threads: int
    work_outside_steps_s: float  # Loading and model calls before the first step or after the last.
    steady: SteadyState | None
    aligned: AlignedSteps | None
    stage: StageSteps | None  # If it sends or receives, and so may be a pipeline's stage.
    never_waits: bool  # The collectives that its model starts do not hold up its device.
    routed: RoutedCalls | None
    passes_per_step: int | None  # Set where only a pipeline's first stage shows what a step is.
    sampled: SampledSteps | None  # It is large, so it is kept only where it is asked for.


def with_samples(stats: StepStats) -> StepStats:
    """Return the same steps with `sampled` set, if they have a steady state."""
    if stats.sampled or stats.steady is None:
        return stats
    return measure_steps(stats.process.unpacked(), True, stats.passes_per_step) or stats


def trainer_of(process: Process) -> tuple[Timeline, StepEnds]:
    """Return the timeline of the thread that trains, and its step ends."""
    return _threads_trainer_first(process)[0]


def _threads_trainer_first(process: Process) -> list[tuple[Timeline, StepEnds]]:
    threads = [(timeline, find_step_ends(timeline)) for timeline in process.timelines]
    if not all(has_its_steps(*pair) for pair in threads):
        process.read_every_mark()
        return _threads_trainer_first(process)
    if len(threads) > 1:
        threads.sort(key=lambda pair: _trainer_score(*pair), reverse=True)
    return threads


def step_table_of(packed: Process) -> StepTable | None:
    """Return the training thread's step table, or None if the process took no step."""
    process = packed.unpacked(with_causes=False)
    if not process.timelines:
        return None
    return finish(_step_table(process, *trainer_of(process)))


def _step_table(
    process: Process, timeline: Timeline, step_ends: StepEnds
) -> InParts[StepTable | None]:
    validation = find_validation(timeline, step_ends, process.span_names)
    validation, rollouts = split_off_rollouts(process, timeline, step_ends, validation)
    steps = find_steps(timeline, step_ends, validation)
    if not len(steps):
        return None
    if timeline.excerpt and (rollouts or timeline.excerpt.is_cut_at_first_work):
        if steps.found_by == BY_HAND:  # Rollouts are counted by updates.
            process.read_every_mark()
        elif not has_its_edges(timeline, steps.edges):
            process.cut_steps_anew()
        if not any(timeline is each for each in process.timelines):
            return (yield from _step_table(process, *trainer_of(process)))
    yield
    device = usable_device_times(process, timeline, steps)
    yield
    return StepTable(process, timeline, step_ends, steps, validation, rollouts, device)


def measure_steps(
    given: Process, keep_samples: bool = False, passes_per_step: int | None = None
) -> StepStats | None:
    """Return the process's step stats, or None if it took no step."""
    return finish(measure_in_parts(given, keep_samples, passes_per_step))


def measure_in_parts(
    given: Process, keep_samples: bool = False, passes_per_step: int | None = None
) -> InParts[StepStats | None]:
    """As `measure_steps`, for interleaving with other ranks."""
    if isinstance(given.digest, StepStats):
        return given.digest
    process = given.unpacked(with_causes=False)
    if not process.timelines:
        return None
    yield
    (timeline, step_ends), *others = _threads_trainer_first(process)
    if passes_per_step:
        step_ends = by_counting(timeline, passes_per_step)
    table = yield from _step_table(process, timeline, step_ends)
    if table is None:
        return None
    yield
    timeline = table.timeline
    steps = table.steps
    first_us, last_us = table.clock_us[steps.edges[[0, -1]]].tolist()
    warm_us = first_us + float(table.phases_us[: table.warmup_count].sum(dtype=float))
    first_unix_s, warm_unix_s, last_unix_s = map(process.unix_s, (first_us, warm_us, last_us))
    fed_by_a_thread = any(other.about(marks.INPUT).any() for other, _ in others)
    steady = None
    sampled = None
    if table.steady_us:
        steady = measure_steady(table, process, fed_by_a_thread)
    # With no DataLoader to time, only the samples can tell input from other host work.
    if steady and not given.unpack and (keep_samples or steady.loader is None):
        sampled = sample_steps(table, process)
        batches = find_hand_made_batches(steady, sampled)
        if batches:
            steady = count_as_input(steady, batches)
    if not keep_samples:
        sampled = None
    yield
    return StepStats(
        process=given,
        count=len(table.timed) + table.trimmed.steps,
        warmup_count=table.trimmed.warmup_steps or table.warmup_count,
        late_compile_count=table.late_compile_count,
        skipped_count=timeline.skipped_steps,
        found_by=steps.found_by,
        trains=table.trains,
        on_device_clock=table.device is not None,
        edges_unix_s=(first_unix_s, warm_unix_s, last_unix_s),
        saw_modules=bool(timeline.about(*MODEL).any()),
        fed_by_a_thread=fed_by_a_thread,
        steps_on_other_threads=sum(
            len(other_ends.at) + other.skipped_steps
            for other, other_ends in others
            if other_ends.found_by == steps.found_by
            and _runs_a_model(other) == _runs_a_model(timeline)
        ),
        work_outside_steps_s=_work_outside_steps_s(table),
        steady=steady,
        aligned=align_steps(table, process),
        routed=find_routed_calls(table, process),
        stage=measure_stage(table, process),
        never_waits=never_waits_in_the_model(table, process),
        passes_per_step=passes_per_step,
        sampled=sampled,
    )


def _work_outside_steps_s(table: StepTable) -> float:
    edges = table.steps.edges
    outside = table.timeline.activity != marks.OTHER
    outside[edges[0] : edges[-1]] = False
    return float(table.duration_us[outside].sum() / 1e6)


def _runs_a_model(timeline: Timeline) -> bool:
    return bool((timeline.about(*MODEL) & timeline.has(marks.WEIGHTS)).any())


def _trainer_score(timeline: Timeline, step_ends: StepEnds) -> tuple[int, ...]:
    """Return the signs that this thread is the one that trains, strongest first."""
    return (
        bool(timeline.about(marks.STEP).any()),
        step_ends.trains,
        _runs_a_model(timeline),
        step_ends.found_by != "fetches",
        len(step_ends.at) + timeline.skipped_steps,
        bool(timeline.about(marks.COLLECTIVE).any()),
    )
