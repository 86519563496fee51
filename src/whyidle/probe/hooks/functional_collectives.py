"""Times functional collectives: DTensor's, as in tensor parallelism, and those in compiled code.

Both eager code and Inductor's call an operator's `_op`, which no graph or cache key holds. A
collective only starts there, so it is marked once, where `wait_tensor` waits for it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from whyidle.journal import marks
from whyidle.probe import process_groups
from whyidle.probe.guard import Guard
from whyidle.probe.hooks import collectives
from whyidle.probe.hooks.collectives import Call
from whyidle.probe.hooks.wrap import Args, Kwargs, never_compile
from whyidle.probe.pickling import PicklesAsOriginal

# The operators that start a collective, each with the function of torch.distributed that it is.
_OPERATORS = {
    "all_reduce": "all_reduce",
    "all_reduce_": "all_reduce",
    "all_reduce_coalesced": "all_reduce",
    "all_reduce_coalesced_": "all_reduce",
    "all_gather_into_tensor": "all_gather",
    "all_gather_into_tensor_out": "all_gather",
    "all_gather_into_tensor_coalesced": "all_gather",
    "reduce_scatter_tensor": "reduce_scatter",
    "reduce_scatter_tensor_out": "reduce_scatter",
    "reduce_scatter_tensor_coalesced": "reduce_scatter",
    "all_to_all_single": "all_to_all",
    "broadcast": "broadcast",
    "broadcast_": "broadcast",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
}
# A policy: more than this many are results that the job dropped without waiting for them.
MAX_PENDING = 4096

guard = Guard("functional collectives")


class _Started(NamedTuple):
    """A collective that has not been waited for."""

    call: Call
    size_bytes: int
    splits: Args
    key: int
    storages: list[int]  # Of its results. Waiting for any one is waiting for all.


_pending: dict[int, _Started] = {}  # By each of those, as torch keeps them.


class _Operator(PicklesAsOriginal):
    """Stands for an operator's `_op`, whose hash is the operator's own in torch's tables."""

    def __hash__(self) -> int:
        return hash(vars(self)["__wrapped__"])


def _is_plain(value: Any) -> bool:
    """Return whether this is a real tensor. A subclass calls the operator again with its own."""
    return type(value) is torch.Tensor or type(value) is torch.nn.Parameter


def _storages_in(value: Any) -> list[int]:
    """Return those of a real tensor, or of the real tensors in a list."""
    if type(value) not in (list, tuple):
        value = [value]
    return [torch._C._storage_id(each) for each in value if _is_plain(each)]  # type: ignore[attr-defined]


def _note_start(operation: str, group_at: int, args: Args, kwargs: Kwargs, result: Any) -> None:
    storages = _storages_in(result)
    if not storages or not args or torch.compiler.is_compiling():
        return
    group_name = kwargs.get("group_name")
    if group_at < len(args):
        group_name = args[group_at]
    if len(_pending) > MAX_PENDING:
        _pending.clear()
    call = Call(operation, process_groups.describe(group_name))
    splits: Args = ()
    if operation == "all_to_all":
        splits = args[1:3]
    size_bytes = max(collectives.bytes_in(args[0]), collectives.bytes_in(result))
    started = _Started(call, size_bytes, splits, collectives.key_of(call), storages)
    _pending.update(dict.fromkeys(storages, started))


def _starting(original: Callable[..., Any], operation: str, group_at: int) -> Callable[..., Any]:
    @functools.wraps(original)
    def whyidle_collective(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        guard.run(_note_start, operation, group_at, args, kwargs, result)
        return result

    return whyidle_collective


def _begin_wait(args: Args) -> collectives.Begun | None:
    awaited = map(_pending.get, _storages_in(next(iter(args), None)))
    started = next(filter(None, awaited), None)
    if started is None:  # It has been waited for already.
        return None
    for storage in started.storages:
        _pending.pop(storage, None)
    return collectives.begin(started.call, started.size_bytes, started.splits, started.key)


def _waiting(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def whyidle_collective(*args: Any, **kwargs: Any) -> Any:
        flags = marks.END | marks.RAISED
        begun = guard.run(_begin_wait, args)
        try:
            result = original(*args, **kwargs)
            flags = marks.END
            return result
        finally:
            if begun is not None:
                guard.run(collectives.end, *begun, flags)

    return whyidle_collective


def _wrap(packet: Any, wrapper_of: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Wrap an operator as eager code calls it, and its overload, which compiled code calls."""
    for operator in (packet, packet.default):
        wrapper = wrapper_of(operator._op)
        never_compile(wrapper)
        stand_in = _Operator(wrapper)
        vars(stand_in)["__wrapped__"] = operator._op
        operator._op = stand_in
    # TorchScript knows an operator by the identity of that function.
    torch.jit._builtins._register_builtin(packet._op, packet._qualified_op_name)


def _describe_all_to_all(args: Args) -> Call | None:
    if not args or not _is_plain(args[0]):
        return None
    return Call("all_to_all", process_groups.describe(args[-1]))


@functools.cache  # Once, when the process first joins a group.
def install() -> None:
    never_compile(_Operator.__hash__)
    for namespace in (torch.ops._c10d_functional, torch.ops._c10d_functional_autograd):
        for name, operation in _OPERATORS.items():
            packet = getattr(namespace, name, None)
            if packet is None:
                continue
            group_at = [arg.name for arg in packet.default._schema.arguments].index("group_name")
            _wrap(packet, functools.partial(_starting, operation=operation, group_at=group_at))
    for name in ("wait_tensor", "wait_tensors"):
        if hasattr(torch.ops._c10d_functional, name):
            _wrap(getattr(torch.ops._c10d_functional, name), _waiting)
    # DTensor moves a shard to another dimension with this one, which does its own waiting.
    packet = getattr(torch.ops._dtensor, "shard_dim_alltoall", None)
    if packet is not None:
        _wrap(packet, functools.partial(collectives.timed, describe=_describe_all_to_all))
