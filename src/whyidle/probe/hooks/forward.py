"""Outermost module calls."""

from __future__ import annotations

import functools
import sys
from _thread import get_ident
from typing import Any

import torch

from whyidle.journal import marks
from whyidle.journal.marks import WEIGHTS
from whyidle.probe import forward_events, pickling
from whyidle.probe.device_clock import captures, device_clock
from whyidle.probe.hooks.wrap import Args, Hook, Kwargs, is_tracing, never_compile, timed
from whyidle.probe.metadata.settings import guard as settings_guard
from whyidle.probe.metadata.settings import settings
from whyidle.probe.objects import Tags, first_tensor
from whyidle.probe.recorder import Lane, recorder
from whyidle.probe.step_count import listeners
from whyidle.probe.trainer import CALLED_MODULE, RAN_MODEL, training

_CALLER_DEPTH = 3  # From describe: the timed wrapper, whyidle_call, its caller.
_LARGEST_COUNT = 2**31 - 1
_Tensor, _has_grad = torch.Tensor, torch.is_grad_enabled
graph_nodes = torch._C._autograd._get_sequence_nr
_backward_pass, _is_jit_tracing = torch._C._current_graph_task_id, torch._C._is_tracing
_modules: Tags[tuple[int, int]] = Tags()  # Key and flags.


def opening_flags(lane: Lane, deed: int, tensor: torch.Tensor | None) -> int:
    """Model calls and backward reveal the trainer and its device."""
    if deed > training.deed or lane is not device_clock.lane:
        training.saw(lane, deed)
    if device_clock.device is None and tensor is not None and not tensor.is_cpu:
        training.saw_tensor(tensor)
    return marks.GRAPH_GREW if graph_nodes() != lane.graph_nodes else 0


class ModelCall(Hook):
    def finish(self, lane: Lane, args: Args, result: Any, flags: int, key: int) -> None:
        is_on_the_host = result is None or (type(result) is _Tensor and result.is_cpu)
        if device_clock.device is None and not is_on_the_host:
            training.saw_tensor(first_tensor(result))
        lane.mark(self.activity, flags, key, lane.input_elements)
        lane.input_elements, lane.graph_nodes = 0, graph_nodes()
        if lane.now_us >= training.due_us:
            training.finished(lane, RAN_MODEL, key)

    def call(
        self, lane: Lane, flags: int, key: int, tensor: torch.Tensor | None
    ) -> tuple[int, int, int] | None:
        # Activation checkpointing calls modules again, on the autograd engine's threads.
        if captures or _backward_pass() != -1:
            return None
        flags |= opening_flags(lane, RAN_MODEL if flags & WEIGHTS else CALLED_MODULE, tensor)
        learning = _has_grad()
        if lane.events is not None and flags & WEIGHTS:
            device_clock.follow_stream()
        is_due = device_clock.device is not None or recorder.clock_ns() >= settings.due_ns[learning]
        if is_due and flags & WEIGHTS and lane is device_clock.lane:
            settings_guard.run(settings.look, tensor, learning)
            forward_events.arm(lane)
        rows = 0
        if tensor is not None:
            try:
                shape = tensor.shape
            except RuntimeError:  # It is nested.
                shape = torch.Size([tensor.size(0)])
            rows, elements = shape[0], shape.numel()
            lane.input_elements = elements if elements < _LARGEST_COUNT else _LARGEST_COUNT
        return flags | marks.GRAD if learning else flags, key, rows


class Forward(ModelCall):
    name = "forward"
    activity = marks.FORWARD
    within = frozenset({marks.OTHER, marks.OPTIMIZER, marks.COMPILED})

    def describe(self, lane: Lane, args: Args, kwargs: Kwargs) -> tuple[int, int, int] | None:
        if _is_jit_tracing():  # Even a look at the weights' sizes would enter the trace.
            return None
        module = args[0]
        if (known := _modules.get(module)) is None:
            if not isinstance(module, torch.nn.Module) or "_modules" not in vars(module):
                return None  # torch will have something to say about this call; let it.
            known = _modules.put(module, _identify(module))
        key, flags = known
        if not getattr(module, "training", False):  # A frozen ScriptModule has no mode.
            flags |= marks.EVAL_MODE
        try:
            if sys._getframe(_CALLER_DEPTH).f_code.co_name == "forward":
                flags |= marks.IN_FORWARD
        except ValueError:  # Native code called it.
            pass
        tensor = args[1] if len(args) > 1 else None
        if type(tensor) is not _Tensor or not tensor.ndim:
            tensor = first_tensor((args[1:], kwargs))
        return self.call(lane, flags, key, tensor)


def _identify(module: torch.nn.Module) -> tuple[int, int]:
    if not _has_weights(module):
        # Losses and activations are often made anew for each call.
        return recorder.key_of("module", type(module).__name__), 0
    settings_guard.run(settings.note_model, module)
    for listener in listeners:
        listener.saw_model(module)
    return recorder.new_key(), WEIGHTS


def _has_weights(module: torch.nn.Module) -> bool:
    # Frozen and quantized models keep theirs outside of any parameter.
    scripted = getattr(torch.jit, "ScriptModule", ())  # TorchScript is being taken out.
    return next(torch.nn.Module.parameters(module), None) is not None or any(
        isinstance(part, scripted) or type(part).__module__.startswith("torch.ao.")
        for part in torch.nn.Module.modules(module)
    )


def _only_passes_the_call_on(call: Any) -> bool:
    names = getattr(getattr(call, "__code__", None), "co_names", ())
    return names == ("_compiled_call_impl", "_call_impl")


def install() -> None:
    module: Any = torch.nn.Module
    original, hook, lanes = module.__call__, Forward(), recorder.lanes
    outermost, can_stand_in = timed(original, hook), _only_passes_the_call_on(original)

    @functools.wraps(original)
    def whyidle_call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return original(self, *args, **kwargs)
        lane = lanes.get(get_ident())
        if lane is None or lane.activity in hook.within:
            return outermost(self, *args, **kwargs)
        if lane.tick_due_ns and lane.tick_due_ns < recorder.clock_ns():
            hook.guard.run(forward_events.tick, lane)
        # A model may have thousands of parts. In the original's place, this adds no call to each.
        if can_stand_in and self._compiled_call_impl is None:
            return self._call_impl(*args, **kwargs)
        return original(self, *args, **kwargs)

    never_compile(whyidle_call)
    pickling.put(module, "__call__", whyidle_call)
