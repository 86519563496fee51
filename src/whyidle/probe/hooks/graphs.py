"""CUDA graphs: keep out of a capture, and time a replay as the work that it holds."""

from __future__ import annotations

import functools
from typing import Any

import torch

from whyidle.journal import marks
from whyidle.probe.device_clock import captures
from whyidle.probe.hooks.forward import ModelCall
from whyidle.probe.hooks.optimizer import captured_updates
from whyidle.probe.hooks.wrap import RAISED, Args, Kwargs, never_compile, timed
from whyidle.probe.recorder import Lane, recorder


class Replay(ModelCall):
    name = "CUDA graphs"
    activity = marks.COMPILED
    within = frozenset({marks.OTHER})

    def describe(self, lane: Lane, args: Args, kwargs: Kwargs) -> tuple[int, int, int] | None:
        return self.call(lane, marks.WEIGHTS, recorder.key_of("module", "CUDAGraph"), None)

    def finish(self, lane: Lane, args: Args, result: Any, flags: int, key: int) -> None:
        super().finish(lane, args, result, flags, key)
        if result is not RAISED:
            for optimizer in captured_updates.get(args[0]) or ():
                lane.mark(marks.OPTIMIZER, marks.END, optimizer)


def watch(graph: Any) -> None:
    begin = graph.capture_begin

    @functools.wraps(begin)
    def capture_begin(self: Any, *args: Any, **kwargs: Any) -> None:
        captures.append(self)
        try:
            begin(self, *args, **kwargs)
        except BaseException:
            captures.remove(self)
            raise

    never_compile(capture_begin)
    graph.capture_begin, graph.replay = capture_begin, timed(graph.replay, Replay())
    graph.capture_end = _ending(graph.capture_end)
    if hasattr(graph, "capture_end_pre"):  # Newer releases end a failed capture with it alone.
        graph.capture_end_pre = _ending(graph.capture_end_pre)


def _ending(end: Any) -> Any:
    @functools.wraps(end)
    def capture_end(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            end(self, *args, **kwargs)
        finally:
            if self in captures:
                captures.remove(self)

    never_compile(capture_end)
    return capture_end


def install() -> None:
    watch(torch.cuda.CUDAGraph)
