"""Puts a real trace through a live run's accounting, which sees only marks and their events."""

from dataclasses import dataclass
from unittest import mock

import numpy as np

from whyidle.analysis.steps import phases
from whyidle.analysis.steps.cut_steps import find_steps
from whyidle.analysis.steps.device_idle import DeviceIdle
from whyidle.analysis.steps.host_device_overlap import idle_between_kernels
from whyidle.analysis.steps.step_stats import trainer_of
from whyidle.analysis.steps.step_table import StepTable, usable_device_times
from whyidle.analysis.traces.idle import charge_idle
from whyidle.analysis.traces.intervals import Intervals
from whyidle.analysis.traces.launches import Launches, find_waits
from whyidle.analysis.traces.steps import find_step_edges, host_phases
from whyidle.journal import marks
from whyidle.model.process import Process
from whyidle.model.run import Run
from whyidle.model.timeline import DeviceMarks, Timeline
from whyidle.pipeline import diagnose_run

EVENT_LATENCY_US = 5
TICK_US, MOST_TICKS = 1000, 16  # As in the probe.
CLOCK_OFFSET_US = 123_456_789  # The accounting must work it out.
MODEL = ("forward", "backward", "optimizer")


@dataclass(frozen=True)
class Shares:
    """Of the timed steps."""

    input: float
    idle_in_the_model: float
    idle: float


@dataclass(frozen=True)
class Replay:
    step_count: int
    live: Shares
    truth: Shares
    unrecorded: float
    verdict: str


def _reached_us(feed, host_us, waits_for_collectives):
    """The model's stream waits for NCCL's before it goes on to the next phase."""
    reached_us = feed.reached_us(np.asarray(host_us, float))
    launched_us, end_us = feed.launched_us[feed.communicates], feed.work.end_us[feed.communicates]
    for row in np.flatnonzero(waits_for_collectives):
        reached_us[row] = end_us[launched_us < host_us[row]].max(initial=reached_us[row])
    return np.maximum.accumulate(np.maximum(reached_us, np.add(host_us, EVENT_LATENCY_US)))


def _ticks_us(feed, start_us, end_us):
    ticks_us, latest_us = [], start_us
    for now_us in np.arange(start_us + TICK_US, end_us, TICK_US):
        if len(ticks_us) < MOST_TICKS and feed.reached_us(np.array([latest_us]))[0] <= now_us:
            ticks_us.append(latest_us := now_us)
    return ticks_us


def _marks(feed, turns, waits):
    """Rows of time, order, subject, flags and key."""
    rows = [(time_us, 1, marks.STEP, 0, 0) for time_us in turns.edges_us[:-1]]
    rows += [(time_us, 0.5, marks.STEP, marks.END, 0) for time_us in turns.edges_us[1:]]
    # A live run's last step is not timed, so an empty one follows.
    rows += [
        (turns.edges_us[-1], 4 + (flags > 0), marks.STEP, flags, 0) for flags in (0, marks.END)
    ]
    window = Intervals.between(turns.edges_us[0], turns.edges_us[-1])
    for phase, spans in host_phases(feed, turns, waits).items():
        subject, spans = marks.SPAN_ACTIVITIES[phase], spans & window
        flags = marks.WEIGHTS | marks.GRAD if phase in MODEL else 0
        for start_us, end_us in zip(spans.start_us, spans.end_us, strict=True):
            blocks = phase == "h2d" and np.any(np.abs(waits.start_us - start_us) < 1)
            key = 4 + marks.BLOCKING if blocks else 4
            rows += [
                (start_us, 2, subject, flags, key),
                (end_us, 0, subject, flags | marks.END, key),
            ]
            if phase == "forward":
                rows += [(at, 3, marks.INSTANT, 0, 0) for at in _ticks_us(feed, start_us, end_us)]
    syncs = Intervals.between(
        waits.start_us[~waits.is_an_upload], waits.end_us[~waits.is_an_upload]
    )
    rows += [(time_us, 3, marks.SYNC, 0, 2) for time_us in (syncs & window).start_us]
    return sorted(rows)


def _timeline(feed, turns, waits):
    host_us, _, subject, flags, key = np.array(_marks(feed, turns, waits)).T
    subject, flags = subject.astype(int), flags.astype(int)
    activity, codes = marks.OTHER, []
    for its_subject, its_flags in zip(subject, flags, strict=True):
        if its_subject < marks.COLLECTIVE:
            activity = marks.OTHER if its_flags & marks.END else its_subject
        codes.append(activity | its_subject << marks.SUBJECT_SHIFT | its_flags)
    ends_a_phase = (flags & marks.END > 0) & (flags & marks.WEIGHTS > 0)
    device_us = _reached_us(feed, host_us, ends_a_phase)
    pending_us = np.zeros(len(host_us))
    for now_us in host_us[ends_a_phase]:  # The probe asks, and notes the first that is not done.
        first = np.searchsorted(device_us, now_us, "right")
        if first < len(host_us) and host_us[first] <= now_us:
            pending_us[first] = now_us - host_us[first]

    # A live run's first step is warm-up, so an empty one goes in front.
    lead = [marks.STEP << marks.SUBJECT_SHIFT, marks.STEP << marks.SUBJECT_SHIFT | marks.END]

    def led(column, first):
        return np.rint(np.append([first] * 2, column)).astype(np.int64)

    stamps = DeviceMarks(
        np.arange(len(host_us) + 2),
        led(device_us, device_us[0]) + CLOCK_OFFSET_US,
        led(pending_us, 0),
    )
    code, size = np.array(lead + codes, np.uint16), led(0 * key, 0)
    timeline = Timeline(led(host_us, host_us[0]), code, led(key, 0), size, stamps)
    return timeline, np.append([device_us[0]] * 2, device_us)


def replay(trace):
    feed = Launches(trace, int(trace.work.device[0]))
    turns, waits = find_step_edges(feed), find_waits(feed)
    timeline, device_us = _timeline(feed, turns, waits)
    process = Process(
        1, "host", 0, 0, device="cuda:0", timelines=[timeline], lines={1: None, 2: None}
    )
    _, its_turns = trainer_of(process)
    never = np.zeros(len(timeline), dtype=bool)
    steps = find_steps(timeline, its_turns, never)
    device = usable_device_times(process, timeline, steps)
    table = StepTable(process, timeline, its_turns, steps, never, None, device)
    idle = DeviceIdle(table)

    def spans(segments):
        rows = np.flatnonzero((segments & table.in_steady)[:-1])
        return Intervals.between(device_us[rows], device_us[rows + 1])

    window = spans(table.in_steady)
    causes = charge_idle(feed, window, waits, repeats=True).causes
    # Neither method can tell the microseconds between queued kernels from work.
    gaps = window - feed.busy - causes["between_kernels"] - causes["unrecorded"]

    def share(time_us, segments):
        return float(time_us[segments & table.in_steady].sum() / table.steady_us)

    in_the_model = idle_between_kernels(
        *(share(idle.bound_us, at) for at in (idle.starved, idle.unclear))
    )
    live = Shares(
        share(table.duration_us, table.phase == phases.INPUT),
        in_the_model,
        in_the_model + share(idle.estimate_us, ~idle.in_model),
    )
    totals = (causes["input"], gaps & spans(idle.in_model), gaps, causes["unrecorded"])
    *truth, unrecorded = (each.total_us / window.total_us for each in totals)
    with mock.patch("whyidle.analysis.facts.MIN_TIMED_STEPS", 1):
        verdict = diagnose_run(Run(status="complete", processes=[process])).report["verdict"][
            "kind"
        ]
    return Replay(table.timed_count, live, Shares(*truth), unrecorded, verdict)
