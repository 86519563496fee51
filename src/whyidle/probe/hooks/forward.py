"""Outermost module calls."""

from __future__ import annotations

import sys
from typing import Any

import torch

from whyidle import marks
from whyidle.probe import ticks
from whyidle.probe.device import captures, device_clock
from whyidle.probe.hooks.timing import Args, Hook, Kwargs, timed
from whyidle.probe.recorder import Lane, recorder
from whyidle.probe.settings import guard as settings_guard
from whyidle.probe.settings import settings
from whyidle.probe.step_count import listeners
from whyidle.probe.tags import Tags
from whyidle.probe.tensors import element_count, first_tensor, leading_size
from whyidle.probe.training import CALLED_MODULE, RAN_MODEL, training

_WRAPPER_DEPTH = 4  # From _caller_name: describe, begin, the guard, the wrapper.
_graph_nodes = torch._C._autograd._get_sequence_nr
_modules: Tags[tuple[int, int]] = Tags()  # Key and flags.


class ModelWork(Hook):
    """What model calls and backward share: they reveal the trainer, its device and its stream."""

    deed: int

    def opening_flags(self, lane: Lane, deed: int, tensor: torch.Tensor | None) -> int:
        training.saw(lane, deed)
        if device_clock.device is None:
            training.saw_tensor(tensor)
        return marks.GRAPH_GREW if _graph_nodes() != lane.graph_nodes else 0

    def finish(self, lane: Lane, args: Args, result: Any, flags: int, key: int) -> None:
        training.look_for_device(result)
        lane.mark(self.activity, flags, key, lane.input_elements)
        lane.input_elements = 0
        lane.graph_nodes = _graph_nodes()
        training.finished(lane, self.deed, key)


class ModelCall(ModelWork):
    deed = RAN_MODEL

    def call(self, lane: Lane, flags: int, key: int, inputs: Any) -> tuple[int, int, int] | None:
        # Activation checkpointing calls modules again, on the autograd engine's threads.
        if captures or torch._C._current_graph_task_id() != -1 or torch._C._is_tracing():
            return None
        tensor = first_tensor(inputs)
        deed = RAN_MODEL if flags & marks.WEIGHTS else CALLED_MODULE
        flags |= self.opening_flags(lane, deed, tensor)
        if torch.is_grad_enabled():
            flags |= marks.GRAD
        if lane is device_clock.lane:
            device_clock.follow_stream()
            if flags & marks.WEIGHTS:
                settings_guard.run(settings.look, tensor, bool(flags & marks.GRAD))
                ticks.arm(lane)
        lane.input_elements = element_count(tensor)
        return flags, key, leading_size(tensor)


class Forward(ModelCall):
    name = "forward"
    activity = marks.FORWARD
    within = frozenset({marks.OTHER, marks.OPTIMIZER, marks.COMPILED})

    def tick(self, lane: Lane) -> None:
        ticks.tick(lane)

    def describe(self, lane: Lane, args: Args, kwargs: Kwargs) -> tuple[int, int, int] | None:
        module = args[0]
        if not isinstance(module, torch.nn.Module) or "_modules" not in vars(module):
            return None  # torch will have something to say about this call; let it.
        if torch._C._is_tracing():  # Even a look at the weights' sizes would enter the trace.
            return None
        key, flags = _modules.get(module) or _modules.put(module, _identify(module))
        if not getattr(module, "training", False):  # A frozen ScriptModule has no mode.
            flags |= marks.EVAL_MODE
        if _caller_name() == "forward":
            flags |= marks.IN_FORWARD
        return self.call(lane, flags, key, (args[1:], kwargs))


def _caller_name() -> str | None:
    frame = sys._getframe(_WRAPPER_DEPTH).f_back
    return frame.f_code.co_name if frame else None


def _identify(module: torch.nn.Module) -> tuple[int, int]:
    if not _has_weights(module):
        # Losses and activations are often made anew for each call.
        return recorder.key_of("module", type(module).__name__), 0
    settings_guard.run(settings.note_model, module)
    for listener in listeners:
        listener.saw_model(module)
    return recorder.new_key(), marks.WEIGHTS


def _has_weights(module: torch.nn.Module) -> bool:
    # Frozen and quantized models keep theirs outside of any parameter.
    return next(torch.nn.Module.parameters(module), None) is not None or any(
        isinstance(part, torch.jit.ScriptModule) or type(part).__module__.startswith("torch.ao.")
        for part in torch.nn.Module.modules(module)
    )


def install() -> None:
    module: Any = torch.nn.Module
    module.__call__ = timed(module.__call__, Forward())
