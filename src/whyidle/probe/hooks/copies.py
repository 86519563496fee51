"""Host-to-device copies. Tensor methods are touched only once the job is seen to use a device."""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch

from whyidle import marks
from whyidle.probe.device import device_clock
from whyidle.probe.hooks.timing import Args, Hook, Kwargs, never_compile, timed
from whyidle.probe.recorder import Lane

# Models copy constants all the time, and timing those would cost more than they do.
SMALLEST_INSIDE_A_CALL_KIB = 64


class Copy(Hook):
    name = "host-to-device copies"
    activity = marks.H2D
    within = frozenset({marks.OTHER, marks.FORWARD, marks.OPTIMIZER, marks.COMPILED})
    fills_its_tensor = False

    def source(self, args: Args, kwargs: Kwargs) -> torch.Tensor | None:
        """The host tensor that this call sends to a device, if it does."""
        return args[0]  # type: ignore[no-any-return]

    def describe(self, lane: Lane, args: Args, kwargs: Kwargs) -> tuple[int, int, int] | None:
        source = self.source(args, kwargs)
        if source is None or lane is not device_clock.lane:
            return None
        size_kib = source.numel() * source.element_size() >> 10
        if lane.activity == marks.FORWARD and size_kib < SMALLEST_INSIDE_A_CALL_KIB:
            return None
        return 0, 0, size_kib


class To(Copy):
    def source(self, args: Args, kwargs: Kwargs) -> torch.Tensor | None:
        target = args[1] if len(args) > 1 else kwargs.get("device")
        if type(target) is torch.Tensor:
            target = target.device
        if type(target) not in (torch.device, str, int) or str(target).startswith(("cpu", "meta")):
            return None
        return args[0]  # type: ignore[no-any-return]


class CopyInto(Copy):
    fills_its_tensor = True

    def source(self, args: Args, kwargs: Kwargs) -> torch.Tensor | None:
        source = args[1] if len(args) > 1 else None
        return source if type(source) is torch.Tensor and source.is_cpu else None


class _Method:
    """Times a method when it is looked up on a plain tensor.

    The class, and any subclass, still gets the original: lazy modules and __torch_function__
    compare methods by identity.
    """

    def __init__(self, name: str, hook: Copy) -> None:
        self.replaced = vars(torch.Tensor).get(name)
        self.original = getattr(torch.Tensor, name)
        self.timed = timed(self.original, hook)
        self.on_host = not hook.fills_its_tensor

    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        if type(tensor) is torch.Tensor and tensor.is_cpu is self.on_host:
            return MethodType(self.timed, tensor)
        return self.original.__get__(tensor, owner)


_HOOKS = {"to": To(), "cuda": Copy(), "xpu": Copy(), "copy_": CopyInto()}


def install() -> None:
    never_compile(_Method.__get__)
    for name, hook in _HOOKS.items():
        if not isinstance(vars(torch.Tensor).get(name), _Method):
            setattr(torch.Tensor, name, _Method(name, hook))


def uninstall() -> None:
    for name in _HOOKS:
        method = vars(torch.Tensor).get(name)
        if isinstance(method, _Method):
            if method.replaced is None:
                delattr(torch.Tensor, name)
            else:
                setattr(torch.Tensor, name, method.replaced)
