"""The account of one process: its steps, and where their time went."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from whyidle import marks
from whyidle.analysis import phases, throughput
from whyidle.analysis.device_clock import Supply, device_times_us, kernel_supply_us
from whyidle.analysis.scan import any_between
from whyidle.analysis.steps import BY_HAND, Steps, find_steps
from whyidle.analysis.turns import MODEL, Turns, find_turns
from whyidle.analysis.validation import find_validation
from whyidle.analysis.warmup import count_warmup
from whyidle.model.report import PHASES
from whyidle.model.run import Floats, Ints, Loader, Mask, Process, Timeline

DEVICE_CLOCK_HOOK = "the device clock"


@dataclass(frozen=True)
class Steady:
    """The steps after warm-up. Every `_ms` but `step_ms` is a mean per step."""

    step_ms: Floats
    phases_ms: dict[str, float]  # Only the phases that were seen.
    host_input_ms: float  # Before overlap with the device's work is taken off.
    opening_ms: float  # The part of input that is spent starting a pass over the loader.
    copied_mib: float
    validation_ms: float
    compile_ms: float
    spans_ms: dict[str, float]
    supply_ms: Supply | None
    loader: Loader | None
    samples_per_s: float | None
    tokens_per_s: float | None

    @property
    def mean_ms(self) -> float:
        return float(self.step_ms.mean())

    @property
    def model_ms(self) -> float:
        return sum(self.phases_ms.get(name, 0.0) for name in ("forward", "backward", "optimizer"))


@dataclass(frozen=True)
class Account:
    process: Process
    count: int
    warmup_count: int
    found_by: str
    trains: bool
    on_device_clock: bool
    edges_unix_s: tuple[float, float, float]  # First step, end of warm-up, end of the last step.
    saw_modules: bool
    uncounted_threads: int
    steady: Steady | None = field(repr=False)


def account_for(process: Process) -> Account | None:
    """None if the process took no step."""
    found = [(timeline, find_turns(timeline)) for timeline in process.timelines]
    if not found:
        return None
    timeline, turns = max(found, key=lambda pair: _claim_to_be_the_trainer(*pair))
    others = [other for other in process.timelines if other is not timeline]
    validation = find_validation(timeline, turns, process.span_names)
    steps = find_steps(timeline, turns, validation)
    if not len(steps):
        return None

    ledger = _Ledger(process, timeline, steps, validation, others)
    edges = steps.edges[[0, ledger.warmup_count, -1]]
    first, warm, last = (process.unix_s(float(us)) for us in ledger.clock_us[edges])
    return Account(
        process=process,
        count=len(steps),
        warmup_count=ledger.warmup_count,
        found_by=steps.found_by,
        trains=turns.train or steps.found_by == BY_HAND,
        on_device_clock=ledger.on_device,
        edges_unix_s=(first, warm, last),
        saw_modules=bool(timeline.about(*MODEL).any()),
        uncounted_threads=sum(
            other is not timeline and len(its.done) > 0 and its.found_by == turns.found_by
            for other, its in found
        ),
        steady=ledger.steady() if ledger.timed.any() else None,
    )


def _claim_to_be_the_trainer(timeline: Timeline, turns: Turns) -> tuple[int, ...]:
    return (
        bool(timeline.about(marks.STEP).any()),
        turns.train,
        bool((timeline.about(*MODEL) & timeline.has(marks.WEIGHTS)).any()),
        turns.found_by != "fetches",
        len(turns.done),
    )


class _Ledger:
    def __init__(
        self,
        process: Process,
        timeline: Timeline,
        steps: Steps,
        validation: Mask,
        others: list[Timeline],
    ) -> None:
        self.process, self.timeline, self.steps = process, timeline, steps
        self.validation = validation
        self.phase = phases.assign_phases(timeline, validation, others)
        self.input_is_seen = any(t.about(marks.INPUT).any() for t in others)

        edges = steps.edges
        self.timed = ~any_between(timeline.about(marks.BREAK), edges[:-1], edges[1:])
        self.timed[-1] &= steps.last_is_whole
        stamps = None if DEVICE_CLOCK_HOOK in process.failed_hooks else timeline.stamps
        self.on_device = stamps is not None
        if stamps is None:
            self.clock_us = timeline.host_us.astype(float)
        else:
            self.clock_us = device_times_us(timeline, stamps)
            self.timed &= edges[1:] <= stamps.mark[-1]
        self.duration_us = np.diff(self.clock_us, append=self.clock_us[-1])

        self.phases_us = np.stack(
            [self._per_step(self.duration_us * (self.phase == i)) for i in range(len(PHASES))], 1
        )
        self.compile_us = self._compile_us_per_step()
        timed_at = np.flatnonzero(self.timed)
        leading = count_warmup(self.phases_us[timed_at], self.compile_us[timed_at] > 0)
        self.warmup_count = int(timed_at[leading - 1]) + 1 if leading else 1
        self.timed[: self.warmup_count] = False

        self.in_steady = np.zeros(len(timeline), dtype=bool)
        self.in_steady[edges[0] : edges[-1]] = np.repeat(self.timed, np.diff(edges))

    def _per_step(self, values: Floats | Ints) -> Floats:
        totals = np.concatenate(([0], np.cumsum(values)))
        return np.diff(totals[self.steps.edges]).astype(float)

    def _compile_us_per_step(self) -> Floats:
        began_us, ended_us = np.array(self.process.compiles_us).reshape(-1, 2).T
        step = np.searchsorted(self.timeline.host_us[self.steps.edges], began_us, "right")
        return np.bincount(step, ended_us - began_us, len(self.steps) + 2)[1:-1].astype(float)

    def _mean(self, values: Floats | Ints, where: Mask) -> float:
        return float(values[where & self.in_steady].sum() / np.count_nonzero(self.timed))

    def _mean_ms(self, where: Mask) -> float:
        return self._mean(self.duration_us, where) / 1000

    def _per_s(self, counts: Floats) -> float | None:
        total, seconds = counts[self.timed].sum(), self.phases_us[self.timed].sum() / 1e6
        return float(total / seconds) if total and seconds else None

    def steady(self) -> Steady:
        timeline, steps = self.timeline, self.steps
        is_input = self.phase == phases.INPUT
        seen = np.bincount(self.phase[self.in_steady], minlength=len(PHASES)) > 0
        seen[phases.RESIDUAL] = True
        seen[phases.INPUT] |= self.input_is_seen
        seen[phases.H2D] |= self.on_device
        means_ms = self.phases_us[self.timed].mean(axis=0) / 1000
        return Steady(
            step_ms=self.phases_us[self.timed].sum(axis=1) / 1000,
            phases_ms={PHASES[i]: float(means_ms[i]) for i in np.flatnonzero(seen)},
            host_input_ms=self._mean(np.diff(timeline.host_us, append=0), is_input) / 1000,
            opening_ms=self._mean_ms(is_input & self._starts_a_pass()),
            copied_mib=self._mean(timeline.size, timeline.begins(marks.H2D) & ~self.validation)
            / 1024,
            validation_ms=self._mean_ms(self.validation),
            compile_ms=float(self.compile_us[self.timed].mean() / 1000),
            spans_ms=self._spans_ms(),
            supply_ms=self._supply_ms() if self.on_device else None,
            loader=self._slowest_loader(is_input),
            samples_per_s=self._per_s(
                throughput.samples_per_step(timeline, steps, self.validation)
            ),
            tokens_per_s=self._per_s(throughput.declared(timeline, steps, timeline.key)),
        )

    def _starts_a_pass(self) -> Mask:
        """iter(loader) and its first fetch, which waits for the workers to start."""
        at = np.flatnonzero(self.timeline.begins(marks.INPUT))
        opening = self.timeline.has(marks.OPENING)[at]
        starts = np.zeros(len(self.timeline), dtype=bool)
        starts[at] = opening | np.roll(opening, 1)
        return starts

    def _spans_ms(self) -> dict[str, float]:
        timeline, spans_ms = self.timeline, {}
        for key in np.unique(timeline.key[timeline.about(marks.SPAN)]):
            own = timeline.key == key
            opens, closes = own & timeline.begins(marks.SPAN), own & timeline.ends(marks.SPAN)
            inside = np.cumsum(opens) > np.cumsum(closes)
            if (inside & self.in_steady).any():
                spans_ms[self.process.span_names.get(key, "unnamed")] = self._mean_ms(inside)
        return spans_ms

    def _supply_ms(self) -> Supply:
        in_model = np.isin(self.phase, (phases.FORWARD, phases.BACKWARD, phases.OPTIMIZER))
        host_us = self.timeline.host_us.astype(float)
        supply_us = kernel_supply_us(host_us, self.clock_us, in_model & self.in_steady)
        return Supply(*(us / 1000 / np.count_nonzero(self.timed) for us in supply_us))

    def _slowest_loader(self, is_input: Mask) -> Loader | None:
        fetches = is_input & self.in_steady & self.timeline.begins(marks.INPUT)
        by_pass_us = np.bincount(self.timeline.key[fetches], self.duration_us[fetches])
        waits_us: dict[Loader | None, float] = {}
        for key in np.flatnonzero(by_pass_us):
            loader = self.process.loaders.get(int(key))
            waits_us[loader] = waits_us.get(loader, 0.0) + by_pass_us[key]
        if not waits_us and self.input_is_seen:
            return next(iter(self.process.loaders.values()), None)
        return max(waits_us, key=waits_us.__getitem__, default=None)
