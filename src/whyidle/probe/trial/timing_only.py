"""Strips the probe down for the trials whose times `tune` claims: they time whole steps only.

A wrapper around forward is a frame more for anomaly detection to record, and the stack sampler
takes the GIL and a core. Both make a fault look dearer, or a fix weaker, than it is.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch

from whyidle.changes import LIFETIME_HOOK
from whyidle.journal import marks
from whyidle.probe import pickling
from whyidle.probe.device_clock import device_clock
from whyidle.probe.guard import Guard
from whyidle.probe.hooks.wrap import is_tracing, never_compile, run_after
from whyidle.probe.recorder import recorder
from whyidle.probe.stacks.sampler import sampler
from whyidle.probe.step_count import listeners
from whyidle.probe.training_thread import RAN_MODEL, training
from whyidle.probe.trial.plan import plan
from whyidle.probe.trial.start_and_stop import training_loop

_guard = Guard(LIFETIME_HOOK)


class _FirstStep:
    """Does, in the first step alone, what a trial needs of the hook on forward.

    That is to make the changes, and to find the device whose clock times the steps.
    """

    def __init__(self) -> None:
        self._module_class: Any = torch.nn.Module
        self._original = self._module_class.__call__
        self._wrapper: object = None
        self._weights: list[weakref.ref[torch.Tensor]] = []  # One of each optimizer's.

    def watch(self) -> None:
        original = self._original

        @functools.wraps(original)
        def whyidle_call(module: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_tracing() and self._wrapper is not None:
                _guard.run(self._see_call, module)
            return original(module, *args, **kwargs)

        never_compile(whyidle_call)
        pickling.patch(self._module_class, "__call__", whyidle_call)
        self._wrapper = whyidle_call
        run_after(torch.optim.Optimizer, "__init__", _guard, self._see_optimizer)
        listeners.append(self)

    def _see_call(self, module: torch.nn.Module) -> None:
        thread = recorder.current_thread()
        weights = next(module.parameters(), None)
        if thread is None or thread.activity == marks.INPUT or weights is None:
            return
        self._stop_watching()
        training.observe_role(thread, RAN_MODEL)
        training.observe_tensor(weights)
        training_loop.saw_model(module)
        training_loop.begin()

    def _see_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            self._weights += map(weakref.ref, group["params"][:1])

    def _stop_watching(self) -> None:
        if self._module_class.__call__ is self._wrapper:
            self._module_class.__call__ = self._original
        self._wrapper = None

    def saw_model(self, module: Any) -> None:
        pass

    def call_ended(self, role: int, key: int, trains: bool) -> None:
        """Find the device by the optimizers' weights, if the model was compiled or on the host."""
        while self._weights and device_clock.device is None:
            training.observe_tensor(self._weights.pop()())


def install() -> None:
    vars(sampler)["start"] = lambda: None
    if "forward" not in plan["only_hooks"]:
        _FirstStep().watch()
