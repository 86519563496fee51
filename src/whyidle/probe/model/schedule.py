"""Decides which steps are sampled, and with what.

It counts each model's calls and not time, so that all ranks sample the same step. The first sample
times the modules, and shows whether the profiler may record the next. Later ones only time them.
"""

from __future__ import annotations

import ctypes
import sys
import time
from dataclasses import dataclass
from threading import current_thread, main_thread

import torch

from whyidle.journal import marks
from whyidle.probe import sampled_step
from whyidle.probe.device_clock import device_clock
from whyidle.probe.model import operator_window, scope_clock
from whyidle.probe.model.memory import MemoryParts
from whyidle.probe.model.module_shapes import ModuleShapes
from whyidle.probe.model.operator_window import OperatorWindow
from whyidle.probe.model.sample import Sample, guard
from whyidle.probe.model.turn import (
    AFTER_BACKWARD,
    IN_A_PASS,
    MAX_WAITED_UPDATES,
    NO_MODEL,
    Signature,
    Turn,
)
from whyidle.probe.recorder import ThreadRecord
from whyidle.probe.training_thread import RAN_BACKWARD, training

# Warm-up is over by then, and even a run of a few steps has three others to be timed by.
FIRST_TURN = 4
# The turns between the samples that follow start at this, and grow by that factor.
FIRST_GAP = 8
GAP_GROWTH = 6
# The profiler's events that a job pays for. One costs about 10 microseconds in all.
MAX_EVENTS = 40_000
# A longer run can afford more: this many each second are a twentieth of a percent.
MORE_EVENTS_PER_S = 50
# Measured: Adam's events for each tensor of weights. A device's is done with a few large kernels.
EVENTS_PER_TENSOR_ON_THE_HOST = 35
EVENTS_PER_TENSOR_ON_A_DEVICE = 8
# A policy: all samples together may cost this, and that share of the run. Any beyond are skipped,
ALLOWANCE_S = 0.4
SHARE_OF_THE_RUN = 0.0005
# but for a model's first among this many samples, and for a window, which has its own limit.
FREE_SAMPLES = 8
MAX_MODELS = 256
MAX_SAMPLES = 64
MAX_RETRIES = 2

_NEVER = sys.maxsize


@dataclass
class _Model:
    """What has been sampled of one model's calls."""

    gap: int = FIRST_GAP
    calls_per_turn: int = 1
    cost_s: float = 0  # Of its latest timed sample.
    counted_after: int | None = None  # The `closing_pass` of the sample that had its operators.
    is_counted: bool = False
    retries: int = 0
    wants_a_window: bool = False  # In its next sample.
    skips_updates: bool = False  # That window cannot afford the optimizer.


class Schedule:
    """Starts each sample, and passes the training thread's marks on to it."""

    def __init__(self) -> None:
        # Calls until each model's next sample: by whether gradients are on, and by key.
        self.countdowns: tuple[dict[int, int], dict[int, int]] = ({}, {})
        self.is_on = False
        self._has_met_a_profiler = False
        self.reset()

    def reset(self) -> None:
        for countdowns in self.countdowns:
            countdowns.clear()
        self.running: Sample | None = None
        sampled_step.is_running = False
        self._models: dict[Signature, _Model] = {}
        self.has_a_model = False
        self._sample_count = 0
        self._began_s = time.monotonic()
        self._spent_events = 0
        self._spent_s = 0.0
        self._last_optimizer = AFTER_BACKWARD
        self._waited_updates = 0

    def saw_an_optimizer(self, key: int) -> None:
        self._last_optimizer = key
        if self.running:
            self.running.turn.close_after(key)

    def saw_a_backward_pass(self) -> None:
        """Forget the calls with gradients that were taken for inference."""
        for signature in [signature for signature in self._models if signature[1]]:
            if self._models[signature].gap > FIRST_GAP:
                del self._models[signature], self.countdowns[True][signature[0]]

    def call_is_due(self, thread: ThreadRecord, key: int, has_grad: bool) -> None:
        """Start a sample at this model call, if it is the first of a turn."""
        countdowns = self.countdowns[has_grad]
        signature = (key, has_grad)
        if signature not in self._models:
            self.has_a_model |= key != NO_MODEL
            if len(self._models) < MAX_MODELS:
                self._models[signature] = _Model()
                countdowns[key] = FIRST_TURN - 1
            return
        if not self.is_on or self._sample_count >= MAX_SAMPLES:
            countdowns[key] = _NEVER
            return
        countdowns[key] = 0
        if self.running and self.running.turn.ends_at_a_call(signature):
            self.stop()
        if self.running or countdowns[key]:
            return
        if thread is not device_clock.trainer or thread.activity == marks.COMPILED:
            return
        if not self._can_afford(self._models[signature]):
            self._wait_a_gap(signature)
            self._models[signature].gap *= GAP_GROWTH
        elif not has_grad or training.role < RAN_BACKWARD:
            self._start(thread, signature, None)
        elif self._begins_a_turn(thread.last_pass):
            self._start(thread, signature, thread.last_pass)
        elif thread.last_pass == IN_A_PASS:
            self._ask_for_a_sample(signature)

    def end_of_a_pass(self, thread: ThreadRecord) -> None:
        """In a job that calls no module, take the end of a turn for a model's call."""
        if thread.last_pass != self._last_optimizer:
            return
        self.stop()
        left = self.countdowns[True].get(NO_MODEL, 0)
        self.countdowns[True][NO_MODEL] = left - 1
        if left <= 1:
            self.call_is_due(thread, NO_MODEL, True)
            self._on_mark(thread, marks.INSTANT, 0, 0, 0)

    def _can_afford(self, model: _Model) -> bool:
        if model.wants_a_window or (not model.cost_s and self._sample_count < FREE_SAMPLES):
            return True
        run_s = time.monotonic() - self._began_s
        return self._spent_s + model.cost_s <= ALLOWANCE_S + SHARE_OF_THE_RUN * run_s

    def _wait_a_gap(self, signature: Signature) -> None:
        key, has_grad = signature
        model = self._models[signature]
        self.countdowns[has_grad][key] = model.gap * model.calls_per_turn

    def _begins_a_turn(self, last_pass: int) -> bool:
        if last_pass > AFTER_BACKWARD:
            self._waited_updates += 1
        if last_pass == self._last_optimizer:
            return True
        return last_pass > AFTER_BACKWARD and self._waited_updates > MAX_WAITED_UPDATES

    def _ask_for_a_sample(self, signature: Signature) -> None:
        """Have the next turn sampled for a model that has joined the loop since the first was."""
        model = self._models[signature]
        has_joined = model.gap == FIRST_GAP and model.retries < MAX_RETRIES
        others = (each for (_, has_grad), each in self._models.items() if has_grad)
        if has_joined and any(other.gap > FIRST_GAP for other in others):
            model.retries += 1
            self.countdowns[True].update(dict.fromkeys(self.countdowns[True], 0))

    def _start(self, thread: ThreadRecord, signature: Signature, closing_pass: int | None) -> None:
        if current_thread() is not main_thread() and sys.gettrace():
            return  # Only the tracer can tell that such a thread is about to end.
        if torch._C._autograd._profiler_enabled():
            return  # The sample would slow a step of the job's own trace.
        model = self._models[signature]
        has_a_window = model.wants_a_window and self._may_profile() and self._spare_events() > 0
        model.wants_a_window = False
        turn = Turn(signature, closing_pass, has_a_window and model.skips_updates)
        sample = Sample(self._sample_count, thread, turn)
        sample.instruments.append(scope_clock.HostClock(sample.tracer))
        if has_a_window:
            sample.window = OperatorWindow(2 * self._spare_events())
            sample.instruments.append(sample.window)
        else:
            self._add_clocks(sample)
        sample.on_finish = self._plan_after
        self._sample_count += 1
        self._waited_updates = 0
        self.running = sample
        thread.observer = self._on_mark
        thread.due_ns = 0

    def _add_clocks(self, sample: Sample) -> None:
        if sample.thread.device_clock and device_clock.device:
            sample.instruments.append(scope_clock.DeviceClock(device_clock.device, sample.number))
        sample.instruments.append(MemoryParts())
        if not self._models[sample.turn.signature].is_counted:
            sample.instruments.append(ModuleShapes())  # In case no window can follow.

    def _spare_events(self) -> int:
        run_s = time.monotonic() - self._began_s
        return round(MAX_EVENTS + MORE_EVENTS_PER_S * run_s) - self._spent_events

    def _on_mark(self, thread: ThreadRecord, *mark: int) -> None:
        sample = self.running
        if sample and (guard.failed or sample.is_finished):  # Ctrl+C may have cut its end short.
            self.running = None
            sampled_step.is_running = False
            sample.tracer.detach()
            if sample.window:
                sample.window.stop()
        elif sample:
            was_tracing = sample.tracer.suspend()
            sample.tracer.timed(sample.on_mark, *mark)
            if was_tracing:
                sample.tracer.resume()
        guard.run(read_device_times)
        if not self.running and (guard.failed or not scope_clock.unread):
            thread.observer = None

    def _plan_after(self, sample: Sample) -> None:
        """Set when each model that a finished sample saw is sampled again."""
        self.running = None
        turn = sample.turn
        first = self._models[turn.signature]
        calls = {signature: each.count for signature, each in turn.calls.items()}
        calls.setdefault(turn.signature, 1)
        models = {each: self._models[each] for each in calls if each in self._models}
        self._spent_s += sample.cost_s
        if sample.window:
            self._spent_events += sample.expected_events
        is_soon = False
        if not sample.is_whole:
            first.retries += 1
            is_soon = first.retries <= MAX_RETRIES
        elif sample.window:
            for model in models.values():
                model.is_counted = True
                model.counted_after = turn.closing_pass
        elif not all(_is_counted(model, turn) for model in models.values()):
            is_soon = self._plan_a_window(sample)
        for (key, has_grad), model in models.items():
            model.calls_per_turn = max(calls[key, has_grad], 1)
            if not sample.window:
                model.cost_s = sample.cost_s
            if is_soon and (key, has_grad) == turn.signature:
                self.countdowns[has_grad][key] = 0
                continue
            self._wait_a_gap((key, has_grad))
            if not is_soon:
                model.gap *= GAP_GROWTH

    def _plan_a_window(self, sample: Sample) -> bool:
        """Have the next turn's operators recorded, if that is safe and the job can afford it."""
        spare_events = self._spare_events() - sample.expected_events
        if spare_events < 0 or not sample.suits_a_window or not self._may_profile():
            return False
        per_tensor = EVENTS_PER_TENSOR_ON_THE_HOST
        if device_clock.device:
            per_tensor = EVENTS_PER_TENSOR_ON_A_DEVICE
        model = self._models[sample.turn.signature]
        model.wants_a_window = True
        model.skips_updates = per_tensor * sample.tracer.names.parameter_count > spare_events
        return True

    def _may_profile(self) -> bool:
        return not self._has_met_a_profiler and operator_window.can_open()

    def give_way_to_a_profiler(self) -> None:
        """Open no more windows. A profiler that has been built may start at any moment."""
        self._has_met_a_profiler = True
        self.stop()
        sample = self.running
        if sample and sample.window and torch._C._current_graph_task_id() != -1:
            sample.met_another_tracer()
            sample.window.leave_this_node()

    def stop(self) -> None:
        """End the running sample now, if this thread can."""
        sample = self.running
        if sample and sample.can_finish_here:
            sample.tracer.suspend()
            sample.tracer.timed(sample.finish)

    def after_fork(self) -> None:
        # A forked child may not touch the device, and freeing an event would.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([self.running, *scope_clock.unread]))
        scope_clock.unread.clear()
        self.reset()


def _is_counted(model: _Model, turn: Turn) -> bool:
    """A window before the first update lacked the optimizer."""
    lacks_the_update = model.counted_after == AFTER_BACKWARD != turn.closing_pass
    return model.is_counted and not lacks_the_update


def read_device_times() -> None:
    for clock in list(scope_clock.unread):
        clock.read_if_done()


schedule = Schedule()
