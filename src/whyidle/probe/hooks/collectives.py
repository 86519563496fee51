"""The calls in which a rank can wait for others: collectives, and DDP's and FSDP2's own waits."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch

from whyidle.journal import marks
from whyidle.probe.device_clock import captures, device_clock
from whyidle.probe.guard import Guard
from whyidle.probe.hooks.wrap import Args, is_tracing, never_compile
from whyidle.probe.import_hook import when_imported
from whyidle.probe.pickling import PicklesAsOriginal
from whyidle.probe.recorder import Lane, recorder
from whyidle.probe.stacks import frames

# Methods of ProcessGroup, each with the name of the function that calls it. Versions differ.
_METHODS = {
    **{name: name for name in ("barrier", "broadcast", "reduce", "gather", "scatter")},
    **dict.fromkeys(("allreduce", "allreduce_coalesced"), "all_reduce"),
    **dict.fromkeys(("allgather", "_allgather_base", "all_gather_single"), "all_gather"),
    **dict.fromkeys(
        ("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"), "reduce_scatter"
    ),
    **dict.fromkeys(("alltoall", "alltoall_base", "all_to_all_single"), "all_to_all"),
    "send": "send",
    **dict.fromkeys(("recv", "recv_anysource"), "recv"),
}
# FSDP2 communicates on side streams. These are where the model's stream waits for them.
_FSDP_METHODS = {
    **dict.fromkeys(("unshard", "wait_for_unshard"), marks.FSDP_GATHER),
    **dict.fromkeys(("post_backward", "finalize_backward"), marks.FSDP_REDUCE),
}
_FSDP_MODULES = (
    "torch.distributed.fsdp._fully_shard._fsdp_param_group",
    "torch.distributed._composable.fsdp._fsdp_param_group",
)
_LARGEST_KIB = 2**31 - 1

guard = Guard("waits between ranks")
_open: dict[int, int] = {}  # By lane: the bytes that the call under way has been given so far.


def key_of(operation: str) -> int:
    return recorder.key_of("collective", f"{operation} {frames.user_line(frames.callers()) or ''}")


def kib(size_bytes: int) -> int:
    return min(size_bytes >> 10, _LARGEST_KIB)


def _lane() -> Lane | None:
    if torch._C._current_graph_task_id() == -1:
        return recorder.lane()
    # The autograd engine's threads work for the trainer, which is blocked meanwhile.
    trainer = device_clock.lane
    return trainer if trainer is not None and trainer.activity == marks.BACKWARD else None


def _bytes_in(value: Any) -> int:
    if type(value) is list:
        return sum(map(_bytes_in, value))
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided
    return value.nbytes if is_plain else 0


def _begin(operation: str, args: Args) -> tuple[Lane, int] | None:
    lane = _lane()
    if lane is None or lane.activity in (marks.INPUT, marks.H2D) or captures:
        return None
    if torch.compiler.is_compiling():
        return None
    size_bytes = max(map(_bytes_in, args), default=0)
    if lane.number in _open:
        _open[lane.number] += size_bytes
        return None
    key = key_of(operation)
    lane.mark(marks.COLLECTIVE, 0, key)
    _open[lane.number] = size_bytes
    return lane, key


def _end(lane: Lane, key: int, flags: int) -> None:
    lane.mark(marks.COLLECTIVE, flags, key, kib(_open.pop(lane.number, 0)))


class _Native:
    """A subclass keeps the original: pybind would take a wrapper for its override, and recurse."""

    def __init__(self, owner: type, method: str, wrapper: Callable[..., Any]) -> None:
        self._owner, self._wrapper = owner, PicklesAsOriginal(wrapper)
        self._original = inspect.getattr_static(owner, method)

    def __get__(self, instance: Any, kind: type | None = None) -> Any:
        if type(instance) is self._owner and not is_tracing():
            return MethodType(self._wrapper, instance)
        return self._original.__get__(instance, kind)


def timed(original: Callable[..., Any], operation: str) -> Callable[..., Any]:
    @functools.wraps(original)
    def whyidle_collective(*args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return original(*args, **kwargs)
        begun, flags = guard.run(_begin, operation, args), marks.END | marks.RAISED
        try:
            result = original(*args, **kwargs)
            flags = marks.END
            return result
        finally:
            if begun is not None:
                guard.run(_end, *begun, flags)

    never_compile(whyidle_collective)
    return whyidle_collective


def _time(owner: Any, method: str, operation: str) -> None:
    if (original := getattr(owner, method, None)) is not None:
        wrapper = timed(original, operation)
        is_native = isinstance(owner, type) and not isinstance(original, FunctionType)
        setattr(owner, method, _Native(owner, method, wrapper) if is_native else wrapper)


def _time_fsdp(module: str) -> None:
    for method, operation in _FSDP_METHODS.items():
        _time(sys.modules[module].FSDPParamGroup, method, operation)


@functools.cache  # Once, when the process first joins a group.
def install() -> None:
    # Not torch.distributed's functions: jobs import them by name, and Dynamo knows each one.
    never_compile(_Native.__get__)
    c10d: Any = torch._C._distributed_c10d
    for method, operation in _METHODS.items():
        _time(c10d.ProcessGroup, method, operation)
    _time(c10d.Work, "wait", marks.WAIT_FOR_WORK)
    ddp = torch.nn.parallel.DistributedDataParallel
    _time(ddp, "_distributed_broadcast_coalesced", marks.DDP_BUFFERS)
    _time(torch.distributed, "_verify_params_across_processes", marks.DDP_SET_UP)
    for module in _FSDP_MODULES:
        when_imported(module, lambda _, name=module: guard.run(_time_fsdp, name))  # type: ignore[misc]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open.clear)
