"""Marks the point at the end of a backward pass where DDP waits for the other ranks' gradients.

DDP's all-reduces never pass through Python, and a comm hook would change the weights' bits. But
the engine runs its final callbacks in order: one that is queued before DDP's marks where this
rank's own work ended.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from whyidle.journal import marks
from whyidle.probe import pickling
from whyidle.probe.hooks import collectives
from whyidle.probe.hooks.collectives import guard
from whyidle.probe.hooks.wrap import never_compile, run_after
from whyidle.probe.recorder import ThreadRecord
from whyidle.probe.safe_inspect import Tags

_reducers: Tags[tuple[int, list[Any]]] = Tags()  # The gradients' bytes, and the comm hooks.
expected_bytes: dict[
    int, int
] = {}  # The bytes of each reducer that the next backward pass will run.
hooks: list[Any] = []  # The handles of the autograd hooks on the pass under way.


def watch(thread: ThreadRecord, root: Any) -> None:
    """Have the backward pass that starts from `root` mark the end of this rank's own work."""
    tracer = sys.modules.get("torch._dynamo.compiled_autograd")
    if not isinstance(root, torch.Tensor) or getattr(tracer, "compiled_autograd_enabled", False):
        return
    with torch._C.DisableTorchFunctionSubclass():
        node = root.grad_fn
    key = collectives.key_of(marks.DDP_GRADIENTS)
    size_kib = collectives.kib(sum(expected_bytes.values()))
    expected_bytes.clear()

    def mark() -> None:
        guard.run(thread.mark, marks.COLLECTIVE, 0, key, size_kib)

    def queue(_gradients: Any) -> None:
        guard.run(torch.autograd.Variable._execution_engine.queue_callback, mark)

    never_compile(mark)
    never_compile(queue)
    if node is not None:
        hooks.append(node.register_prehook(queue))


def unwatch() -> None:
    while hooks:
        hooks.pop().remove()


def _remember_gradient_bytes(ddp: Any) -> None:
    if hasattr(ddp, "reducer"):
        with torch._C.DisableTorchFunctionSubclass():
            weights = [p for p in torch.nn.Module.parameters(ddp) if p.requires_grad]
            size_bytes = sum(p.numel() * p.element_size() for p in weights)
        _reducers.put(ddp.reducer, (size_bytes, getattr(ddp, "_comm_hooks", [])))


def _expect_reducer(reducer: Any) -> None:
    size_bytes, comm_hooks = _reducers.get(reducer) or (0, [])
    if comm_hooks:
        size_bytes = 0  # The hook's own collectives are counted instead.
    expected_bytes[id(reducer)] = size_bytes


def _time_the_jobs_comm_hooks() -> None:
    dist: Any = torch.distributed
    register = dist._register_comm_hook

    @functools.wraps(register)
    def register_comm_hook(reducer: Any, state: Any, hook: Callable[..., Any]) -> None:
        register(reducer, state, collectives.timed(hook, marks.DDP_HOOK))

    pickling.patch(dist, "_register_comm_hook", register_comm_hook)


@functools.cache
def install() -> None:
    _time_the_jobs_comm_hooks()
    run_after(
        torch.nn.parallel.DistributedDataParallel, "__init__", guard, _remember_gradient_bytes
    )
    run_after(torch._C._distributed_c10d.Reducer, "prepare_for_backward", guard, _expect_reducer)
