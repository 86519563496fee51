"""Records the operators of one step, with their shapes, through PyTorch's legacy profiler.

That profiler is only a list of operators. Unlike torch.profiler it has no Kineto in it, so it
cannot wake CUPTI, start a thread or print. It knows no dtypes and no arguments but tensors.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from whyidle.journal import marks
from whyidle.probe import sampled_step
from whyidle.probe.guard import Guard
from whyidle.probe.model.instrument import Instrument
from whyidle.probe.model.scopes import NO_SCOPE

# Marks a change of scope among the profiler's events.
_SCOPE_PREFIX = "whyidle scope "
# The profiler does not record these.
_CONVOLUTION_SETTINGS = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
_BACKWARD_FUNCTION = 1  # at::RecordScope
# Each thread numbers its own autograd nodes.
_NUMBERS_PER_THREAD = 2**40
# They run no kernel, and are most of a step's events.
_VIEWS = frozenset(
    f"aten::{name}"
    for name in (
        *("view", "_unsafe_view", "_reshape_alias", "as_strided", "as_strided_", "alias", "detach"),
        *("t", "transpose", "permute", "expand", "select", "slice", "narrow", "squeeze"),
        *("unsqueeze", "squeeze_", "empty", "empty_like", "empty_strided", "resize_"),
        *("resolve_conj", "resolve_neg", "result_type", "lift_fresh", "_local_scalar_dense"),
    )
) | {"detach"}

_autograd: Any = torch.autograd
_profiler: Any = torch._C._profiler
_convolutions_guard = Guard("the model's operators")


def can_open() -> bool:
    """Return whether the profiler exists, and nothing of the job's would notice it."""
    rpc = sys.modules.get("torch.distributed.rpc")
    uses_rpc = getattr(rpc, "_is_current_rpc_agent_set", bool)()  # It would profile its peers.
    exists = hasattr(_autograd, "_enable_profiler_legacy")
    return exists and not uses_rpc and not torch._C._autograd._profiler_enabled()


class OperatorWindow(Instrument):
    """Runs the profiler while the sample has a scope.

    The profiler's state belongs to the training thread, and may be swapped while native code is
    on its stack. So it starts and stops only at marks, and elsewhere it is only muted.
    """

    name = "the model's operators"

    def __init__(self, max_events: int) -> None:
        self.max_events = max_events
        self.event_count = 0
        self._events: list[Any] = []
        self._is_muted = False
        self._has_left_a_node = False
        self._gradient_masks: dict[int, list[Any]] = {}  # Of convolutions, by sequence number.
        self._unwatch: Callable[[], None] = lambda: None

    def start(self) -> None:
        if not sampled_step.has_a_profiler:
            flags = (True, False, False, False, False)  # Only shapes.
            state = _profiler.ProfilerState.CPU
            config = _profiler.ProfilerConfig(state, *flags, _profiler._ExperimentalConfig())
            sampled_step.has_a_profiler = True  # First, so that Ctrl+C cannot leave it on unknown.
            _autograd._enable_profiler_legacy(config)
            self._unwatch = _watch_compiled_convolutions()

    def stop(self) -> None:
        if self._is_muted:
            _autograd._enable_record_function(True)
        self._unwatch()
        if sampled_step.has_a_profiler and torch._C._autograd._profiler_enabled():
            for of_a_thread in _autograd._disable_profiler_legacy():
                self._events += of_a_thread
            if self._has_left_a_node:
                torch._C._autograd._clear_callbacks()  # type: ignore[attr-defined]
        sampled_step.has_a_profiler = False

    def mute(self) -> None:
        if not self._has_left_a_node:  # Else it might mute the job's profiler.
            self._is_muted = True
            _autograd._enable_record_function(False)

    def leave_this_node(self) -> None:
        """Make room for another profiler, for the rest of the autograd node that is running.

        The engine gives each node a copy of the thread's state, and then restores that. So the
        profiler is on again in the next node and after the pass, but knows its callback no more.
        That callback would take the next profiler's state for its own, and crash.
        """
        is_ours = torch._C._autograd._profiler_type() == _profiler.ActiveProfilerType.LEGACY
        if not sampled_step.has_a_profiler or not is_ours:
            return
        self._has_left_a_node = True
        _autograd._disable_profiler_legacy()
        torch._C._autograd._clear_callbacks()  # type: ignore[attr-defined]
        if self._is_muted:
            _autograd._enable_record_function(True)

    def enter(self, scope: int, activity: int) -> None:
        if not self._has_left_a_node:
            _add_event(f"{_SCOPE_PREFIX}{scope}")

    def module_begins(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if not issubclass(type(module), torch.nn.modules.conv._ConvNd):
            return
        settings = vars(module)
        if settings["padding"] == "valid" or settings["padding_mode"] != "zeros":
            _add_convolution(settings | {"padding": [0]})
        elif settings["padding"] != "same":
            _add_convolution(settings)

    def backward_begins(self, nodes: list[Any]) -> None:
        for node in nodes:
            if type(node).__name__ == "ConvolutionBackward0":
                mask = [each is not None for each, _ in node.next_functions]
                self._gradient_masks[node._sequence_nr()] = [node._saved_transposed, mask]

    def finish(self, is_whole: bool) -> dict[str, Any]:
        self.stop()
        events = self._events
        self._events = []
        self.event_count = len(events) // 2  # Each has a start and an end.
        if not is_whole or self.event_count > self.max_events:
            return {}
        kinds: dict[tuple[str, str], int] = {}
        rows = _rows_of(events, kinds)
        return {
            "operator_kinds": list(kinds),
            "operators": rows,
            "gradient_masks": list(self._gradient_masks.items()),
        }


def _add_event(name: str) -> None:
    with _profiler._RecordFunctionFast(name):
        pass


def _add_convolution(settings: dict[str, Any]) -> None:
    values = [settings.get(name) for name in _CONVOLUTION_SETTINGS]
    _add_event(marks.CONVOLUTION_PREFIX + json.dumps(values, default=int))


def _watch_compiled_convolutions() -> Callable[[], None]:
    """Add the settings that Inductor's code passes, until the returned function is called."""
    algorithms = sys.modules.get("torch._inductor.select_algorithm")
    kernels: Any = getattr(algorithms, "extern_kernels", None)
    original = getattr(kernels, "convolution", None)
    if original is None:
        return lambda: None

    def convolution(*args: Any, **settings: Any) -> Any:
        _convolutions_guard.run(_add_convolution, settings)
        return original(*args, **settings)

    kernels.convolution = convolution
    return partial(setattr, kernels, "convolution", original)


def _rows_of(events: list[Any], kinds: dict[tuple[str, str], int]) -> list[int]:
    """Return rows of kind, depth, scope, microseconds and sequence number, end to end.

    A kind is a name with its shapes. A node's number is stored as -2 less it.
    """
    cells: list[int] = []
    scope = NO_SCOPE
    running: list[tuple[int, Any, int]] = []  # The handle, the starting event and the row.
    for event in events:
        name = event.name()
        if not name:  # An end.
            if running and running[-1][0] == event.handle():
                _, start, row = running.pop()
                cells[row + 3] = round(start.cpu_elapsed_us(event))
        elif name in _VIEWS:
            pass
        elif name.startswith(_SCOPE_PREFIX):
            scope = int(name[len(_SCOPE_PREFIX) :])
        elif name.startswith("__"):  # The profiler has started or stopped.
            running.clear()
        elif not name.startswith("Optimizer.") and not event.is_async():
            # Shapes as text, since lists are no keys and would keep the collector busy.
            kind = kinds.setdefault((name, str(event.shapes())), len(kinds))
            running.append((event.handle(), event, len(cells)))
            cells += (kind, len(running) - 1, scope, 0, _sequence_number(event))
    return cells


def _sequence_number(event: Any) -> int:
    number: int = event.sequence_nr()
    if number < 0:
        return -1
    if event.scope() == _BACKWARD_FUNCTION:
        return -2 - number - int(event.fwd_thread_id() - 1) * _NUMBERS_PER_THREAD
    return number + int(event.thread_id() - 1) * _NUMBERS_PER_THREAD
