"""Times torch's own collectives: the methods of ProcessGroup, Work, DDP and FSDP2 that wait."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from whyidle.journal import marks
from whyidle.probe import process_groups
from whyidle.probe.hooks.collectives import (
    Call,
    NativeMethod,
    batched,
    guard,
    started_by,
    time_method,
    wrap_method,
)
from whyidle.probe.hooks.wrap import Args, never_compile
from whyidle.probe.import_hook import when_imported

# Methods of ProcessGroup, each with the name of the function that calls it. Versions differ.
_METHODS = {
    "barrier": "barrier",
    "monitored_barrier": "barrier",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "gather": "gather",
    "gather_single": "gather",
    "scatter": "scatter",
    "allreduce": "all_reduce",
    "allreduce_coalesced": "all_reduce",
    "allgather": "all_gather",
    "allgather_coalesced": "all_gather",
    "_allgather_base": "all_gather",
    "all_gather_single": "all_gather",
    "allgather_into_tensor_coalesced": "all_gather",
    "all_gather_single_coalesced": "all_gather",
    "reduce_scatter_tensor_coalesced": "reduce_scatter",
    "reduce_scatter_single_coalesced": "reduce_scatter",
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


def _ending_a_batch(original: Callable[..., Any]) -> Callable[..., Any]:
    """Return a wrapper that passes a batch's last call on to the one Work of that batch."""

    def pass_on(process_group: Any, work: Any) -> None:
        call = batched.get(process_group)
        if call and work is not None:
            started_by.put(work, call)

    @functools.wraps(original)
    def end_coalescing(process_group: Any, *args: Any, **kwargs: Any) -> Any:
        work = original(process_group, *args, **kwargs)
        guard.run(pass_on, process_group, work)
        return work

    never_compile(end_coalescing)
    return end_coalescing


def _describe_method(operation: str, args: Args) -> Call:
    """Describe a call whose first argument is its process group."""
    group = process_groups.describe(next(iter(args), None))
    # send(tensors, rank, tag) and recv have a peer. recv_anysource(tensors, tag) has none.
    has_a_peer = operation in marks.POINT_TO_POINT and len(args) == 4 and type(args[2]) is int
    if group and has_a_peer and 0 <= args[2] < len(group.ranks):
        return Call(operation, group, group.ranks[args[2]])
    return Call(operation, group)


def describe_wait(args: Args) -> Call:
    started = started_by.get(args[0])
    if started is None:
        return Call(marks.WAIT_FOR_WORK)
    return Call(marks.WAIT_FOR_WORK, started.group, started.peer, started.operation)


def _describe_buffers(args: Args) -> Call:
    return Call(marks.DDP_BUFFERS, process_groups.describe(vars(args[0]).get("process_group")))


def _describe_fsdp(operation: str, args: Args) -> Call:
    mesh_info = getattr(args[0], "mesh_info", None)
    return Call(operation, process_groups.of_fsdp(mesh_info, operation == marks.FSDP_REDUCE))


def _time_fsdp(module: str) -> None:
    for method, operation in _FSDP_METHODS.items():
        describe = functools.partial(_describe_fsdp, operation)
        time_method(sys.modules[module].FSDPParamGroup, method, describe)


@functools.cache  # Once, when the process first joins a group.
def install() -> None:
    # Not torch.distributed's functions: jobs import them by name, and Dynamo knows each one.
    never_compile(NativeMethod.__get__)
    c10d: Any = torch._C._distributed_c10d
    for method, operation in _METHODS.items():
        time_method(c10d.ProcessGroup, method, functools.partial(_describe_method, operation))
    wrap_method(c10d.ProcessGroup, "_end_coalescing", _ending_a_batch)
    time_method(c10d.Work, "wait", describe_wait)
    ddp = torch.nn.parallel.DistributedDataParallel
    time_method(ddp, "_distributed_broadcast_coalesced", _describe_buffers)
    describe_set_up = functools.partial(_describe_method, marks.DDP_SET_UP)
    time_method(torch.distributed, "_verify_params_across_processes", describe_set_up)
    for module in _FSDP_MODULES:
        when_imported(module, lambda _, name=module: guard.run(_time_fsdp, name))  # type: ignore[misc]
