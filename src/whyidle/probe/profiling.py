"""`whyidle run --profile`: runs torch.profiler over a few steps, unless the job has its own."""

from __future__ import annotations

import atexit
import os
import sys
from _thread import get_ident
from collections import Counter
from typing import Any

import torch

from whyidle import journal, probe
from whyidle.probe.device import captures
from whyidle.probe.guard import Guard
from whyidle.probe.recorder import recorder

# The profiler's first step pays for starting CUPTI.
SETTLING_STEPS, RECORDED_STEPS = 1, 5
# CUPTI takes one subscriber, and Nsight's tools set these.
_OTHER_PROFILERS = ("NSYS_PROFILING_SESSION_ID", "CUDA_INJECTION64_PATH", "ROCP_TOOL_LIBRARIES")

guard = Guard("the profile")


class Profiling:
    def __init__(self) -> None:
        self.after_steps = int(os.environ.get(probe.PROFILE_VARIABLE) or 0)  # 0 once it is over.
        self.reset()

    def reset(self) -> None:
        self._profiler: Any = None
        self._thread = self._deed = self._steps = self._last_step = 0
        self._turns: Counter[int] = Counter()
        self._is_ours = False

    def turn_ended(self, deed: int, key: int) -> None:
        """Of several optimizers or models, the one that is called most counts the steps."""
        if self.after_steps or self._profiler:
            guard.run(self._count, deed, key)

    def _count(self, deed: int, key: int) -> None:
        if deed > self._deed and not self._profiler:
            self._deed, self._steps, self._turns = deed, 0, Counter()
        if deed < self._deed or captures:
            return
        self._turns[key] += 1
        if self._turns[key] <= self._steps:
            return
        self._steps += 1
        if self._profiler is None:
            if self._steps == 1:
                why = f"The job ended before step {self.after_steps}. Give --profile-after less."
                recorder.note("not_profiled", why=why)
            if self._steps >= self.after_steps:
                self._start()
        elif not self.after_steps or self._steps >= self._last_step:
            self.stop()
        elif get_ident() == self._thread:
            self._as_ourselves(self._profiler.step)

    def _start(self) -> None:
        if torch._C._autograd._profiler_enabled() or any(map(os.environ.get, _OTHER_PROFILERS)):
            self.step_aside()
            return
        recorder.note("profile_began", at_us=recorder.clock_ns() // 1000)
        recorder.note("not_profiled", why="The job ended before the profile was saved.")
        self._last_step = self._steps + SETTLING_STEPS + RECORDED_STEPS
        self._thread = get_ident()
        self._as_ourselves(self._begin)
        atexit.register(guard.run, self.stop)

    def _begin(self) -> None:
        kinds = torch.profiler.ProfilerActivity
        activities = [kinds.CPU, *([kinds.CUDA] if torch.cuda.is_initialized() else [])]  # type: ignore[no-untyped-call]
        # No stacks: tracing Python slows the host several times over, and samples give the lines.
        profiler = torch.profiler.profile(
            activities=activities,
            schedule=torch.profiler.schedule(wait=0, warmup=SETTLING_STEPS, active=RECORDED_STEPS),
            on_trace_ready=_save,
        )
        profiler.start()
        self._profiler = profiler

    def stop(self) -> None:
        """torch keeps a profiler's state with the thread that started it."""
        if self._profiler is not None and get_ident() == self._thread:
            profiler, self._profiler, self.after_steps = self._profiler, None, 0
            self._as_ourselves(profiler.stop)

    def _as_ourselves(self, action: Any) -> None:
        self._is_ours = True
        try:
            action()
        finally:
            self._is_ours = False

    def step_aside(self) -> None:
        if self.after_steps and not self._is_ours:
            recorder.note("not_profiled", why="The job runs a profiler of its own.")
            self.after_steps = 0
            self.stop()


def _save(profiler: Any) -> None:
    folder = os.path.join(probe.run_folder or "", journal.TRACES)
    os.makedirs(folder, exist_ok=True)
    distributed = sys.modules.get("torch.distributed")
    is_a_rank = distributed and distributed.is_available() and distributed.is_initialized()
    name = f"rank{distributed.get_rank()}" if distributed and is_a_rank else "process"
    path = os.path.join(folder, f"{name}-{os.getpid()}.pt.trace")
    profiler.export_chrome_trace(path)
    os.replace(path, f"{path}.json")  # A report on the running job must not meet half of it.
    recorder.note("not_profiled", why=None)


profiling = Profiling()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=profiling.reset)
