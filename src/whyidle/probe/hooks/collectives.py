"""Times the calls in which a rank can wait for others: collectives, and DDP's and FSDP2's waits."""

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
from whyidle.probe.recorder import ThreadRecord, recorder
from whyidle.probe.stacks import frames

# Methods of ProcessGroup, each with the name of the function that calls it. Versions differ.
_METHODS = {
    "barrier": "barrier",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
    "allreduce": "all_reduce",
    "allreduce_coalesced": "all_reduce",
    "allgather": "all_gather",
    "_allgather_base": "all_gather",
    "all_gather_single": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "_reduce_scatter_base": "reduce_scatter",
    "reduce_scatter_single": "reduce_scatter",
    "alltoall": "all_to_all",
    "alltoall_base": "all_to_all",
    "all_to_all_single": "all_to_all",
    "send": "send",
    "recv": "recv",
    "recv_anysource": "recv",
}
# FSDP2 communicates on side streams. These are where the model's stream waits for them.
_FSDP_METHODS = {
    "unshard": marks.FSDP_GATHER,
    "wait_for_unshard": marks.FSDP_GATHER,
    "post_backward": marks.FSDP_REDUCE,
    "finalize_backward": marks.FSDP_REDUCE,
}
_FSDP_MODULES = (
    "torch.distributed.fsdp._fully_shard._fsdp_param_group",
    "torch.distributed._composable.fsdp._fsdp_param_group",
)
_MAX_KIB = 2**31 - 1

guard = Guard("waits between ranks")
# By thread number: the bytes of the call under way, and of the calls nested in it.
_open_bytes: dict[int, int] = {}


def key_of(operation: str) -> int:
    """Return the key of this operation at the user's current line."""
    return recorder.key_of("collective", f"{operation} {frames.user_line(frames.callers()) or ''}")


def kib(size_bytes: int) -> int:
    return min(size_bytes >> 10, _MAX_KIB)


def _waiting_thread() -> ThreadRecord | None:
    """Return the thread on whose timeline a collective belongs, if any."""
    if torch._C._current_graph_task_id() == -1:
        return recorder.current_thread()
    # The autograd engine's threads work for the training thread, which is blocked meanwhile.
    trainer = device_clock.trainer
    if trainer is not None and trainer.activity == marks.BACKWARD:
        return trainer
    return None


def _bytes_in(value: Any) -> int:
    if type(value) is list:
        return sum(map(_bytes_in, value))
    if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided:
        return value.nbytes  # type: ignore[no-any-return]
    return 0


def _begin(operation: str, args: Args) -> tuple[ThreadRecord, int] | None:
    thread = _waiting_thread()
    if thread is None or thread.activity in (marks.INPUT, marks.H2D) or captures:
        return None
    if torch.compiler.is_compiling():
        return None
    size_bytes = max(map(_bytes_in, args), default=0)
    if thread.number in _open_bytes:
        _open_bytes[thread.number] += size_bytes
        return None
    key = key_of(operation)
    thread.mark(marks.COLLECTIVE, 0, key)
    _open_bytes[thread.number] = size_bytes
    return thread, key


def _end(thread: ThreadRecord, key: int, flags: int) -> None:
    thread.mark(marks.COLLECTIVE, flags, key, kib(_open_bytes.pop(thread.number, 0)))


class _NativeMethod:
    """A descriptor that times a pybind method on instances of exactly its class.

    A subclass keeps the original: pybind would take a wrapper for an override, and recurse.
    """

    def __init__(self, owner: type, method: str, wrapper: Callable[..., Any]) -> None:
        self._owner = owner
        self._wrapper = PicklesAsOriginal(wrapper)
        self._original = inspect.getattr_static(owner, method)

    def __get__(self, instance: Any, kind: type | None = None) -> Any:
        if type(instance) is self._owner and not is_tracing():
            return MethodType(self._wrapper, instance)
        return self._original.__get__(instance, kind)


def timed(original: Callable[..., Any], operation: str) -> Callable[..., Any]:
    """Return a wrapper that marks the start and the end of a collective."""

    @functools.wraps(original)
    def whyidle_collective(*args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return original(*args, **kwargs)
        flags = marks.END | marks.RAISED
        begun = guard.run(_begin, operation, args)
        try:
            result = original(*args, **kwargs)
            flags = marks.END
            return result
        finally:
            if begun is not None:
                guard.run(_end, *begun, flags)

    never_compile(whyidle_collective)
    return whyidle_collective


def _time_method(owner: Any, method: str, operation: str) -> None:
    original = getattr(owner, method, None)
    if original is None:
        return
    wrapper = timed(original, operation)
    if isinstance(owner, type) and not isinstance(original, FunctionType):
        setattr(owner, method, _NativeMethod(owner, method, wrapper))
    else:
        setattr(owner, method, wrapper)


def _time_fsdp(module: str) -> None:
    for method, operation in _FSDP_METHODS.items():
        _time_method(sys.modules[module].FSDPParamGroup, method, operation)


@functools.cache  # Once, when the process first joins a group.
def install() -> None:
    # Not torch.distributed's functions: jobs import them by name, and Dynamo knows each one.
    never_compile(_NativeMethod.__get__)
    c10d: Any = torch._C._distributed_c10d
    for method, operation in _METHODS.items():
        _time_method(c10d.ProcessGroup, method, operation)
    _time_method(c10d.Work, "wait", marks.WAIT_FOR_WORK)
    ddp = torch.nn.parallel.DistributedDataParallel
    _time_method(ddp, "_distributed_broadcast_coalesced", marks.DDP_BUFFERS)
    _time_method(torch.distributed, "_verify_params_across_processes", marks.DDP_SET_UP)
    for module in _FSDP_MODULES:
        when_imported(module, lambda _, name=module: guard.run(_time_fsdp, name))  # type: ignore[misc]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open_bytes.clear)
