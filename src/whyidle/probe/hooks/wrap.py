"""The one wrapper that times a call as an activity, unseen by the job and by torch.compile."""

from __future__ import annotations

import functools
import os
from _thread import get_ident
from collections.abc import Callable
from typing import Any

import torch

from whyidle import probe
from whyidle.journal import marks
from whyidle.probe import guard, pickling
from whyidle.probe.recorder import Lane, recorder
from whyidle.probe.stacks import frames

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

RAISED: Any = object()  # Stands for the result of a call that raised.

# torch.compile folds this to True while it traces, and so sees only the original call.
is_tracing = torch.compiler.is_dynamo_compiling
_compiler = vars(torch.compiler)
_FAILED = marks.END | marks.RAISED


class Hook:
    """Says what to record around a call. Its methods run behind its guard."""

    name: str
    activity: int
    within: frozenset[int]  # Inside any other activity, the call is just part of that one.

    def __init__(self) -> None:
        self.guard = guard.Guard(self.name)
        self.subject = self.activity

    def describe(self, lane: Lane, args: Args, kwargs: Kwargs) -> tuple[int, int, int] | None:
        """The flags, key and size of the opening mark, or None to leave this call untimed."""
        return 0, 0, 0

    def finish(self, lane: Lane, args: Args, result: Any, flags: int, key: int) -> None:
        lane.mark(self.subject, flags, key)


def timed(original: Callable[..., Any], hook: Hook) -> Any:
    """Between a job's operators the caches are cold, and each call costs about a microsecond.

    So this does the guard's work itself, and hooks leave what is rare behind a comparison.
    """
    lanes, within, its_guard = recorder.lanes, hook.within, hook.guard

    @functools.wraps(original)
    def whyidle_timed(*args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return original(*args, **kwargs)
        lane = lanes.get(get_ident()) or its_guard.run(recorder.lane)
        if lane is None or (outer := lane.activity) not in within or its_guard.failed:
            return original(*args, **kwargs)
        opening, result = None, RAISED
        try:
            compiler = guard.set_eval_frame(None)
            try:
                if not (_compiler.get("_is_compiling_flag", True) and probe.is_compiling()):
                    opening = hook.describe(lane, args, kwargs)
                if opening is not None:
                    lane.activity = hook.activity
                    lane.mark(hook.subject, opening[0], opening[1], opening[2])
            except Exception as error:  # noqa: BLE001
                its_guard.fail(error)
            finally:
                if compiler is not None:
                    guard.set_eval_frame(compiler)
            result = original(*args, **kwargs)
            return result
        finally:
            lane.activity = outer  # First and here, so that not even Ctrl+C can skip it.
            if opening is not None and not its_guard.failed:
                compiler = guard.set_eval_frame(None)
                try:
                    ending = _FAILED if result is RAISED else marks.END
                    hook.finish(lane, args, result, opening[0] | ending, opening[1])
                except Exception as error:  # noqa: BLE001
                    its_guard.fail(error)
                finally:
                    if compiler is not None:
                        guard.set_eval_frame(compiler)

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
    pickling.put(owner, method, followed)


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
