"""Calls of compiled functions, whose modules are traced away."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from whyidle.journal import marks
from whyidle.probe import pickling
from whyidle.probe.guard import Guard
from whyidle.probe.hooks import tensor_methods
from whyidle.probe.hooks.forward import ModelCall
from whyidle.probe.hooks.wrap import follow, never_compile
from whyidle.probe.import_hook import when_imported
from whyidle.probe.objects import first_tensor
from whyidle.probe.recorder import Lane, recorder


class CompiledCall(ModelCall):
    name = "compiled code"
    activity = marks.COMPILED
    within = frozenset({marks.OTHER, marks.OPTIMIZER})


_hook = CompiledCall()
_hiding = Guard("copies and syncs around compiled code")


def _on_enter(key: int) -> Callable[[], None]:
    """Dynamo calls this before a compiled callable, and calls what it returns afterwards."""
    lane = _hook.guard.run(recorder.lane)
    if lane is None or lane.activity not in _hook.within:
        return bool  # type: ignore[return-value]
    outer = lane.activity
    flags = _hook.guard.run(_begin, lane, key, sys._getframe(1))

    def leave() -> None:
        lane.activity = outer
        if flags is not None:
            _hook.guard.run(_hook.finish, lane, (), None, flags | marks.END, key)

    never_compile(leave)
    return leave


def _begin(lane: Lane, key: int, caller: Any) -> int | None:
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return None
    if caller.f_code.co_name == "<listcomp>":
        caller = caller.f_back
    # The hook is not given the call's arguments, which alone tell the batch size and device.
    names = caller.f_locals
    inputs = first_tensor((names.get("args"), names.get("kwargs")))
    if (opening := _hook.call(lane, marks.WEIGHTS, key, inputs)) is None:
        return None
    lane.activity = marks.COMPILED
    lane.mark(marks.COMPILED, *opening)
    return opening[0]


def _watch_calls(context: Any) -> None:
    context.enter_exit_hooks.append(functools.partial(_on_enter, recorder.new_key()))


def _hide_methods_from_dynamo() -> None:
    """Dynamo knows tensor methods by identity. Export traces too, but calls no callback."""
    tracer = sys.modules["torch._dynamo"].symbolic_convert.InstructionTranslator
    trace = tracer.run

    @functools.wraps(trace)
    def run(self: Any) -> Any:
        were_installed = _hiding.run(tensor_methods.uninstall)
        try:
            return trace(self)
        finally:
            if were_installed:
                _hiding.run(tensor_methods.install)

    pickling.put(tracer, "run", run)


def _install_into_dynamo() -> None:
    dynamo = sys.modules["torch._dynamo"]
    never_compile(_on_enter)
    follow(dynamo.eval_frame.OptimizeContext, "__init__", _hook.guard, _watch_calls)


def install() -> None:
    when_imported("torch._dynamo", lambda _: _hook.guard.run(_install_into_dynamo))
    when_imported("torch._dynamo", lambda _: _hiding.run(_hide_methods_from_dynamo))
