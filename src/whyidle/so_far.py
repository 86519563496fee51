"""Reports on a whole run so far, from inside it, at a cost that goes with what is new.

A whole report is made now and then. In between, the new steps and readings are added to its
figures, and its verdict stands for as long as those stay as they were and no fault shows a sign.
"""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from whyidle import journal
from whyidle.analysis.facts import Facts
from whyidle.analysis.machine.readings_so_far import Covered, covered_by, gpu_so_far, host_so_far
from whyidle.analysis.ranks.last_position import longest_pause_s
from whyidle.analysis.steps.device_clock import device_so_far
from whyidle.analysis.steps.step_stats import StepStats, measure_steps, step_table_of, trainer_of
from whyidle.analysis.steps.step_table import StepTable
from whyidle.analysis.steps.step_totals import StepTotals
from whyidle.journal import marks
from whyidle.model.kinds import Role
from whyidle.model.process import Process
from whyidle.model.readings import Series
from whyidle.model.run import Run
from whyidle.model.summary import PHASES, Report, Steps, Times
from whyidle.model.timeline import Trimmed
from whyidle.pipeline import Diagnosis, diagnose_paths
from whyidle.readers.run.blocks import Contents
from whyidle.readers.run.exits import Exits, journals_of
from whyidle.readers.run.folder import read_run
from whyidle.readers.run.process import process_in
from whyidle.readers.run.tail import MARKS_AT_ONCE, Tail
from whyidle.rules.early_signs import host_levels, slowdown_level, usage_levels, with_newer
from whyidle.rules.stops.hang import EARLIER_PAUSE_FACTOR
from whyidle.watch.trimming import plan_trims_to_step

# All of these are policies. With fewer steps over all ranks, a whole report is cheap enough.
MIN_RANK_STEPS = 10_000
# The verdict is judged again once the timed steps' time has grown by this share,
MAX_GROWTH_SHARE = 0.1
# or the mean step or one of its phases has moved by this share of a step, or a rate by this share.
MAX_DRIFT_SHARE = 0.01
# Fewer steps may not show what is usual, so they are measured again with the next ones.
MIN_SETTLED_STEPS = 20
# To find a step's end again, the marks of this many steps before it are read.
LEAD_STEPS = 200
MAX_UNSETTLED_MARKS = 8 * MARKS_AT_ONCE


class SoFar:
    """Keeps what the next report on a running job can start from."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._since: _SinceWholeReport | None = None

    def report(self) -> Report:
        """Only `steps`, `gpus` and `host` are newer than the last whole report."""
        report = self._since and self._since.report()
        if report:
            return report
        self._since = None
        diagnosis = diagnose_paths(self._folder)
        if _can_be_added_to(diagnosis):
            self._since = _SinceWholeReport(self._folder, diagnosis)
        if diagnosis.facts.run:
            diagnosis.facts.run.release()
        return diagnosis.report


def _can_be_added_to(diagnosis: Diagnosis) -> bool:
    facts = diagnosis.facts
    if facts.rank is None or facts.serving or diagnosis.findings[0].role is Role.STOP:
        return False
    if facts.rank.process.profiled_from_us:  # No later step is timed.
        return False
    return facts.rank.stats.count * len(facts.selection.rank_stats) >= MIN_RANK_STEPS


class _SinceWholeReport:
    """A whole report, and what has been recorded since."""

    def __init__(self, folder: Path, diagnosis: Diagnosis) -> None:
        facts = diagnosis.facts
        assert facts.rank and facts.run
        process = facts.rank.process
        self._report = diagnosis.report
        self._judged = StepTotals.of(facts.rank.steady)
        self._steps = _NewSteps(folder, facts.rank.stats, self._judged)
        self._readings = _NewReadings(folder, facts)
        self._exits = Exits(folder, [stats.process for stats in facts.selection.everyone])
        self._window_unix_s = facts.rank.stats.edges_unix_s[1:]
        self._device_total_bytes = process.device_total_bytes
        self._usage = process.usage
        self._levels = self._early_signs()
        timeline, step_ends = trainer_of(process)
        usual_s = longest_pause_s(timeline, step_ends, len(timeline) - 1)
        # Half of the shortest pause that can be a hang.
        self._most_pause_s = max(facts.run.hang_after_s, EARLIER_PAUSE_FACTOR * usual_s) / 2

    def report(self) -> Report | None:
        """Return None if it is time for a whole report."""
        totals = self._steps.totals(most_ms=self._judged.total_ms * (1 + MAX_GROWTH_SHARE))
        if totals is None or _has_drifted(self._judged, totals):
            return None
        steps: Steps = {**self._report["steps"], "count": self._steps.count}
        if totals.count > self._judged.count:
            steps = _with_totals(steps, totals)
        report = self._readings.added_to({**self._report, "steps": steps}, self._steps.steady_for_s)
        self._usage = with_newer(self._usage, self._steps.usage)
        if self._may_have_stopped() or self._early_signs() != self._levels:
            return None
        return report

    def _may_have_stopped(self) -> bool:
        now_unix_s = self._steps.last_seen_unix_s
        if self._readings.host:
            now_unix_s = max(now_unix_s, self._readings.host.unix_s[-1])
        pause_s = now_unix_s - self._steps.last_mark_unix_s
        return pause_s > self._most_pause_s or self._exits.has_any()

    def _early_signs(self) -> tuple[object, ...]:
        start_unix_s, stop_unix_s = self._window_unix_s
        window = start_unix_s, stop_unix_s + self._steps.steady_for_s
        return (
            slowdown_level(self._steps.step_ms),
            usage_levels(self._usage, window, self._device_total_bytes),
            host_levels(self._readings.host),
        )


def _has_drifted(judged: StepTotals, now: StepTotals) -> bool:
    before_ms, now_ms = (
        each.per_step({**each.phases_ms, "step": each.total_ms}) for each in (judged, now)
    )
    most_ms = MAX_DRIFT_SHARE * before_ms["step"]
    if any(abs(time_ms - before_ms.get(name, 0)) > most_ms for name, time_ms in now_ms.items()):
        return True
    before = judged.rates()  # The model's FLOPs go by these.
    return not all(
        math.isclose(rate, before.get(name, 0), rel_tol=MAX_DRIFT_SHARE)
        for name, rate in now.rates().items()
    )


def _with_totals(steps: Steps, totals: StepTotals) -> Steps:
    median, p95, p99 = map(totals.percentile_ms, (50, 95, 99))
    phases_ms = totals.per_step(totals.phases_ms)
    if steps["phases_ms"]["collective"] is None:  # The waits may be ones that no hook sees.
        phases_ms.pop("collective", None)
    rates = totals.rates()
    return {
        **steps,
        "timed_count": totals.count,
        "time_ms": Times(mean=totals.total_ms / totals.count, median=median, p95=p95, p99=p99),
        "phases_ms": {**steps["phases_ms"], **phases_ms},
        "validation_ms": totals.validation_ms / totals.count or None,
        "spans_ms": totals.per_step(totals.spans_ms),
        "samples_per_s": rates.get("samples_per_s"),
        "tokens_per_s": rates.get("tokens_per_s", steps["tokens_per_s"]),
    }


class _NewSteps:
    """Follows the judged rank. Its tail begins with the last step that is in the totals."""

    def __init__(self, folder: Path, stats: StepStats, totals: StepTotals) -> None:
        assert stats.sampled and stats.steady
        table = stats.sampled.table
        last_settled = int(np.flatnonzero(table.timed)[-1])
        self._settled = totals
        self.step_ms = stats.steady.step_ms.astype(float)  # Of all the timed steps.
        self.usage: Series | None = None  # Only the newest readings.
        self.last_mark_unix_s = 0.0
        self.last_seen_unix_s = 0.0
        self._from_us = table.window_us[1]
        if _last_step_may_grow(table):
            last_settled -= 1
            phases_ms = dict(zip(PHASES, (table.phases_us[-1] / 1000).tolist(), strict=True))
            self._settled = totals.without(stats.steady.step_ms[-1:], phases_ms)
            self._from_us = int(table.timeline.host_us[table.steps.edges[-2]])
        self.count = stats.count
        self.steady_for_s = 0.0
        self._folder = folder
        self._host_and_pid = stats.process.host, stats.process.pid
        self._found_by = stats.found_by
        self._passes_per_step = stats.passes_per_step
        self._judged_until_unix_s = stats.edges_unix_s[2]
        self._lead_us = int(stats.steady.step_ms[-LEAD_STEPS:].sum() * 1000)
        earlier_count = stats.count - len(table.timed) + last_settled
        self._earlier = Trimmed(
            earlier_count, stats.trains, warmup_steps=1, device=device_so_far(table.timeline)
        )
        self._path: Path | None = None
        self._tail = Tail(math.inf)

    def totals(self, most_ms: float) -> StepTotals | None:
        """Return those of all timed steps. None if they pass `most_ms`, or cannot be added up."""
        if self._path is None and not self._find_the_last_judged_step():
            return None
        assert self._path
        self._tail.read_all(self._path)
        mark_count = MARKS_AT_ONCE
        while mark_count <= MAX_UNSETTLED_MARKS:
            contents = self._tail.oldest(mark_count)
            process = process_in(contents, with_causes=True)
            stats = measure_steps(process, True, self._passes_per_step)
            # Whether steps that compile are timed depends on how many in the whole run do.
            compiles = any(end_us > self._from_us for _, end_us in process.compiles_us)
            if stats is None or stats.found_by != self._found_by or compiles:
                return None
            totals = self._settled
            self.step_ms = self.step_ms[: totals.count]
            if stats.steady:
                totals += StepTotals.of(stats.steady)
                self.step_ms = np.append(self.step_ms, stats.steady.step_ms)
            if totals.total_ms > most_ms:
                return None
            if contents is self._tail:
                self.count = stats.count
                self.usage = process.usage
                self.last_mark_unix_s = process.unix_s(int(trainer_of(process)[0].host_us[-1]))
                self.last_seen_unix_s = process.last_seen_unix_s or 0
                self.steady_for_s = stats.edges_unix_s[2] - self._judged_until_unix_s
                return totals
            mark_count *= 2
            if stats.sampled and totals.count - self._settled.count >= MIN_SETTLED_STEPS:
                table = stats.sampled.table
                if not _last_step_may_grow(table):
                    self._forget_before(table, process, int(np.flatnonzero(table.timed)[-1]))
                    self._settled = totals
                    mark_count = MARKS_AT_ONCE
        return None

    def _find_the_last_judged_step(self) -> bool:
        self._path = next(iter(journals_of(self._folder, {self._host_and_pid})), None)
        if self._path is None:
            return False
        self._tail.read_all(self._path)
        self._tail.forget_blocks_before(self._from_us - self._lead_us, self._earlier)
        process = process_in(self._tail.up_to(self._from_us + self._lead_us))
        table = step_table_of(process)
        if table is None:
            return False
        ends_us = table.timeline.host_us[table.steps.edges[1:]]
        last_judged = np.flatnonzero(ends_us == self._from_us)
        if len(last_judged) != 1 or not last_judged[0]:
            return False
        self._forget_before(table, process, int(last_judged[0]), self._earlier.steps)
        return True

    def _forget_before(
        self, table: StepTable, process: Process, step: int, earlier_count: int | None = None
    ) -> None:
        for timeline, mark_count, trimmed in plan_trims_to_step(table, process, step):
            if earlier_count and timeline is table.timeline:
                trimmed = replace(trimmed, steps=earlier_count)
            self._tail.forget(timeline.thread, mark_count, trimmed)


def _last_step_may_grow(table: StepTable) -> bool:
    """Return whether it is timed up to its loader's end. A next epoch adds what comes between."""
    return bool(table.timed[-1] and table.timeline.ends(marks.INPUT)[table.steps.edges[-1]])


class _NewReadings:
    """Follows the launchers."""

    def __init__(self, folder: Path, facts: Facts) -> None:
        run = facts.run
        assert run and facts.rank
        self._folder = folder
        self._host = facts.rank.process.host
        self.host = run.on(self._host).host  # All of the judged rank's host's readings.
        self._tails: dict[Path, Tail] = {}
        self._covered: dict[tuple[str, int | None], Covered] = {}  # By host, and GPU if of one.
        for host in run.nodes or [self._host]:
            node = run.on(host)
            window = facts.steady_windows.get(host)
            for gpu in node.gpus:
                self._covered[host, gpu.index] = covered_by(gpu.series, window)
            if node.host:
                self._covered[host, None] = covered_by(node.host, window)

    def added_to(self, report: Report, steady_for_s: float) -> Report:
        run = self._read()
        if run is None:
            return report
        gpus = []
        for readings in report["gpus"]:
            host = readings["host"] or self._host
            before = self._covered[host, readings["index"]]
            for gpu in run.nodes.get(host, run).gpus:
                if gpu.index == readings["index"]:
                    readings = gpu_so_far(readings, before, gpu, steady_for_s)
            gpus.append(readings)
        host_readings = report["host"]
        series = run.nodes.get(self._host, run).host
        self.host = with_newer(self.host, series)
        if host_readings and series:
            before = self._covered[self._host, None]
            host_readings = host_so_far(host_readings, before, series, steady_for_s)
        return {**report, "gpus": gpus, "host": host_readings}

    def _read(self) -> Run | None:
        held: dict[Path, Contents] = {}
        for path in (self._folder / journal.FOLDER).glob(journal.LAUNCHERS + journal.SUFFIX):
            tail = held[path] = self._tails.setdefault(path, Tail(math.inf))
            tail.read_all(path)
            covered = self._covered.get((tail.last("header").get("host", ""), None))
            if covered:
                tail.forget_blocks_of_readings(covered.until_unix_s)
        if not held:
            return None
        return read_run(self._folder, held=held)
