"""Times host-to-device copies."""

from __future__ import annotations

import torch

from whyidle.journal import marks
from whyidle.probe.device_clock import device_clock
from whyidle.probe.hooks import syncs
from whyidle.probe.hooks.wrap import Args, Hook, Kwargs
from whyidle.probe.recorder import ThreadRecord

# Models copy constants all the time, and timing those would cost more than they do.
MIN_KIB_INSIDE_FORWARD = 64


class Copy(Hook):
    """Times Tensor.cuda and Tensor.xpu, and is the base of the other copies' hooks."""

    name = "host-to-device copies"
    activity = marks.H2D
    within = frozenset({marks.OTHER, marks.FORWARD, marks.OPTIMIZER, marks.COMPILED})

    def source(self, args: Args, kwargs: Kwargs) -> torch.Tensor | None:
        """Return the host tensor that this call sends to a device, or None if it sends none."""
        return args[0]  # type: ignore[no-any-return]

    def describe(
        self, thread: ThreadRecord, args: Args, kwargs: Kwargs
    ) -> tuple[int, int, int] | None:
        source = self.source(args, kwargs)
        if source is None or thread is not device_clock.trainer:
            return None
        size_kib = source.numel() * source.element_size() >> 10
        if thread.activity == marks.FORWARD and size_kib < MIN_KIB_INSIDE_FORWARD:
            return None
        key = syncs.line_key() * 4  # The two low bits are for PINNED and BLOCKING.
        if _is_pinned(source):
            key += marks.PINNED
        # Of these methods' arguments, only non_blocking and the rare `copy` can be True.
        if not (kwargs.get("non_blocking") or any(value is True for value in args)):
            key += marks.BLOCKING
        return 0, key, size_kib


def _is_pinned(tensor: torch.Tensor) -> bool:
    # It is an operator, so a mode or a tracer of the job's would see it.
    if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return False
    try:
        with torch._C.DisableTorchFunction():
            return tensor.is_pinned()
    except RuntimeError:  # A backend with no pinned memory, or a tensor with no storage.
        return False


class To(Copy):
    """Times Tensor.to, if its target is a device."""

    def source(self, args: Args, kwargs: Kwargs) -> torch.Tensor | None:
        if len(args) > 1:
            target = args[1]
        else:
            target = kwargs.get("device")
        if type(target) is torch.Tensor:
            target = target.device
        if type(target) not in (torch.device, str, int) or str(target).startswith(("cpu", "meta")):
            return None
        return args[0]  # type: ignore[no-any-return]


class CopyInto(Copy):
    """Times Tensor.copy_, if its source is on the host."""

    def source(self, args: Args, kwargs: Kwargs) -> torch.Tensor | None:
        if len(args) < 2:
            return None
        source = args[1]
        if type(source) is torch.Tensor and source.is_cpu:
            return source
        return None
