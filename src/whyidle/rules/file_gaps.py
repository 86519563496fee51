"""What traces, logs and other files could not show, and why."""

from __future__ import annotations

from collections.abc import Iterator

from whyidle.analysis.facts import Facts
from whyidle.analysis.series import during
from whyidle.analysis.traces.ranks import MIN_COMPARED_STEPS
from whyidle.analysis.traces.stages import hand_overs_of
from whyidle.analysis.traces.totals import DeviceTotals, TraceTotals
from whyidle.analysis.traces.trace_facts import NOTABLE_SHARE
from whyidle.model.gaps import Gap, GapId
from whyidle.rules.earlier import Earlier
from whyidle.rules.wording import WHY_UNRECORDED
from whyidle.units import count, microseconds, ranks

NOTABLE_TAIL_SHARE = 0.5


def in_the_files(facts: Facts, earlier: Earlier) -> Iterator[Gap]:
    yield from facts.sources.gaps
    if facts.sources.traceml:
        why = "TraceML's step time leaves out time between steps, such as logging and checkpoints."
        yield Gap(GapId.TIME_BETWEEN_STEPS, "time between steps", why)


def in_the_traces(facts: Facts, earlier: Earlier) -> Iterator[Gap]:
    trace = facts.trace
    if trace is None:
        return
    for each in trace.traces:
        yield from each.gaps
    if trace.device:
        yield from _in_the_traced_time(trace.device)
        if not facts.run and not facts.serving:
            yield from _that_a_run_would_fill(trace.device, trace.judged)
    if trace.superseded_count:
        why = "Of several traces of one rank, the latest is judged. Name another by itself."
        yield Gap(GapId.EARLIER_TRACES, count(trace.superseded_count, "earlier trace"), why)
    if trace.missing_ranks:
        why = "No trace of them was given. A wait for one of them passes for communication."
        yield Gap(GapId.MISSING_RANKS, ranks(trace.missing_ranks), why)
    are_compared = trace.compared and trace.compared.step_count >= MIN_COMPARED_STEPS
    if trace.compared and trace.compared.stages:
        why = "A stage's transfers are timed together with its waits for other stages."
        yield Gap(GapId.RANK_WAITS, "transfers between stages on their own", why)
    elif trace.device and hand_overs_of(trace.device):
        why = "That takes every stage's trace, from a PyTorch that records the peers of sends."
        yield Gap(GapId.RANK_WAITS, "which stage is waited for, if this is a pipeline", why)
    elif len(trace.traces) > 1 and not are_compared:
        why = f"That takes traces with ranks, collectives and {MIN_COMPARED_STEPS} steps in common."
        yield Gap(GapId.RANK_WAITS, "which rank is waited for", why)


def _in_the_traced_time(device: DeviceTotals) -> Iterator[Gap]:
    unrecorded_us = device.idle_us["unrecorded"]
    if unrecorded_us >= NOTABLE_SHARE * device.window_us > 0:
        what = f"{microseconds(unrecorded_us)} that is more likely missing data than idle time"
        yield Gap(GapId.UNRECORDED_TIME, what, f"{WHY_UNRECORDED} It is left out of every share.")
    if device.tail_us >= NOTABLE_TAIL_SHARE * device.window_us > 0:
        why = "The GPU's work goes on after the last whole step. The verdict is about the steps."
        yield Gap(GapId.TIME_AFTER_STEPS, f"{microseconds(device.tail_us)} after the steps", why)


def _that_a_run_would_fill(device: DeviceTotals, trace: TraceTotals) -> Iterator[Gap]:
    if not device.steps.count:
        why = "The trace marks none. Call profiler.step() in each turn."
        yield Gap(GapId.TRACE_STEPS, "steps", why)
    if not trace.has_operators:
        why = "The trace holds no operators or NVTX ranges, so loading counts as other host work."
        yield Gap(GapId.INPUT_WAIT, "input wait", why)
    if not trace.has_stacks:
        yield Gap(GapId.LINES, "lines to blame", "The trace has no stacks. Pass with_stack=True.")


def in_the_logs(facts: Facts, earlier: Earlier) -> Iterator[Gap]:
    log = facts.log
    if log is None:
        return
    yield from log.gaps
    if log.gpus and log.lacks_utilization:
        why = "The log has none."
        if log.gpus[0].monitor == "nvidia":
            why += " Under MIG it is N/A."
        yield Gap(GapId.GPU_UTILIZATION, "GPU utilization", why)
    if log.host and log.host_is_logged_apart and log.used and during(log.host, log.window) is None:
        why = "They share no stretch of timestamps, so all of the vmstat log is taken as the job's."
        yield Gap(GapId.LOG_TIMES, "whether the logs are of the same time", why)
    if log.session_count > 1:
        what = f"the time between the log's {log.session_count:,} sessions"
        yield Gap(
            GapId.LOG_TIMES, what, "Nothing was logged in it, so it is not counted or billed."
        )
    if len(log.hosts) > 1:
        what = count(len(log.hosts) - 1, "vmstat log")
        yield Gap(GapId.MORE_HOST_LOGS, what, "Only the first is read.")
    if not (facts.run or facts.trace or facts.serving):
        why = "A log shows neither. `whyidle run` does."
        yield Gap(GapId.STEPS_AND_LINES, "steps and lines", why)
