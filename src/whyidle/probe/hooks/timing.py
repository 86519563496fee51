"""The one wrapper that times a call as an activity, unseen by the job and by torch.compile."""

from __future__ import annotations

import functools
import os
from _thread import get_ident
from collections.abc import Callable
from typing import Any

import torch

from whyidle import marks, probe
from whyidle.probe import frames, guard
from whyidle.probe.recorder import Lane, recorder

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

RAISED: Any = object()  # Stands for the result of a call that raised.

# torch.compile folds this to True while it traces, and so sees only the original call.
is_tracing = torch.compiler.is_dynamo_compiling


class Hook:
    """Says what to record around a call. Its methods run behind the guard."""

    name: str
    activity: int
    within: frozenset[int]  # Inside any other activity, the call is just part of that one.

    def __init__(self) -> None:
        self.guard = guard.Guard(self.name)

    @property
    def subject(self) -> int:
        return self.activity

    def describe(self, lane: Lane, args: Args, kwargs: Kwargs) -> tuple[int, int, int] | None:
        """The flags, key and size of the opening mark, or None to leave this call untimed."""
        return 0, 0, 0

    def finish(self, lane: Lane, args: Args, result: Any, flags: int, key: int) -> None:
        lane.mark(self.activity, flags, key)

    def tick(self, lane: Lane) -> None:
        """Called in place of the rest for a nested call, when a tick is due."""

    def begin(self, args: Args, kwargs: Kwargs) -> tuple[Lane, int, int] | None:
        lane = recorder.lane()
        if lane is None or torch.compiler.is_compiling():
            return None
        described = self.describe(lane, args, kwargs)
        if described is None:
            return None
        flags, key, size = described
        lane.activity = self.activity
        lane.mark(self.subject, flags, key, size)
        return lane, flags, key

    def end(self, begun: tuple[Lane, int, int], args: Args, result: Any) -> None:
        lane, flags, key = begun
        flags |= marks.END | marks.RAISED if result is RAISED else marks.END
        self.finish(lane, args, result, flags, key)


def timed(original: Callable[..., Any], hook: Hook) -> Any:
    lanes, within, run = recorder.lanes, hook.within, hook.guard.run

    @functools.wraps(original)
    def whyidle_timed(*args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return original(*args, **kwargs)
        lane = lanes.get(get_ident())
        outer = marks.OTHER if lane is None else lane.activity
        if outer not in within:
            if lane is not None and lane.tick_due_ns and lane.tick_due_ns < recorder.clock_ns():
                run(hook.tick, lane)
            return original(*args, **kwargs)
        begun, result = None, RAISED
        try:
            begun = run(hook.begin, args, kwargs)
            result = original(*args, **kwargs)
            return result
        finally:
            # Restored first and here, so that neither Ctrl+C nor a failed hook can skip it.
            lane = lane or lanes.get(get_ident())
            if lane is not None:
                lane.activity = outer
            if begun is not None:
                run(hook.end, begun, args, result)

    never_compile(whyidle_timed)
    return whyidle_timed


def follow(owner: type, method: str, by: guard.Guard, action: Callable[[Any], None]) -> None:
    """Pass an object to `action` after each call of one of its methods that returns nothing."""
    original = getattr(owner, method)

    @functools.wraps(original)
    def followed(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if not is_tracing():
            by.run(action, self)

    never_compile(followed)
    setattr(owner, method, followed)


def never_compile(function: Callable[..., Any]) -> None:
    """Have torch.compile run this function's frame as it is, and still compile its callees."""
    dynamo: Any = torch._C._dynamo.eval_frame
    if hasattr(dynamo, "set_code_exec_strategy"):
        strategy = dynamo._FrameExecStrategy(dynamo._FrameAction.SKIP, dynamo._FrameAction.DEFAULT)
        dynamo.set_code_exec_strategy(function.__code__, strategy)
    else:
        dynamo.skip_code(function.__code__)


def install() -> None:
    frames.declare_library(os.path.dirname(torch.__file__) + os.sep, "torch/")  # If built in place.
    probe.is_compiling = torch.compiler.is_compiling
    never_compile(guard.Guard.run)
    guard.set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
