"""Puts hooks on Tensor's methods. Only a job that is seen to use a device gets them."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

from whyidle.journal import marks
from whyidle.probe.hooks import copies, syncs
from whyidle.probe.hooks.wrap import never_compile, timed
from whyidle.probe.pickling import PicklesAsOriginal

_COPIES = {
    "to": copies.To(),
    "cuda": copies.Copy(),
    "xpu": copies.Copy(),
    "copy_": copies.CopyInto(),
}


def around_copies(copy: Callable[..., Any], hook: copies.Copy) -> Callable[..., Any]:
    """Return a timed copy as it is. A trial replaces this function to change the copies."""
    return copy


class _Method:
    """A descriptor that acts when a method is looked up on a plain tensor.

    The class, and any subclass, still gets the original: lazy modules and __torch_function__
    compare methods by identity.
    """

    def __init__(self, name: str) -> None:
        self.replaced = vars(torch.Tensor).get(name)
        self._original = getattr(torch.Tensor, name)


class _Copying(_Method):
    """Returns a timed method where the call could be a host-to-device copy."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        hook = _COPIES[name]
        self._timed = PicklesAsOriginal(around_copies(timed(self._original, hook), hook))
        self._on_host = name != "copy_"  # That is called on the target, not on the source.

    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        if type(tensor) is torch.Tensor and tensor.is_cpu is self._on_host:
            return MethodType(self._timed, tensor)
        if tensor is None:
            return self._original
        return self._original.__get__(tensor, owner)


class _Syncing(_Method):
    """Marks a sync when the method is looked up on a device tensor."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._number = marks.SYNC_METHODS.index(name)

    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        # No wrapper, so that torch's warnings about a sync still point at the user's line.
        if type(tensor) is torch.Tensor and not tensor.is_cpu:
            syncs.guard.run(syncs.mark, self._number)
        if tensor is None:
            return self._original
        return self._original.__get__(tensor, owner)


_DESCRIPTORS = {**dict.fromkeys(_COPIES, _Copying), **dict.fromkeys(marks.SYNC_METHODS, _Syncing)}


def install() -> None:
    never_compile(_Copying.__get__)
    never_compile(_Syncing.__get__)
    for name, descriptor in _DESCRIPTORS.items():
        if not isinstance(vars(torch.Tensor).get(name), _Method):
            setattr(torch.Tensor, name, descriptor(name))


def uninstall() -> bool:
    """Restore Tensor's methods, and return whether the hooks were installed."""
    installed = False
    for name in _DESCRIPTORS:
        method = vars(torch.Tensor).get(name)
        if isinstance(method, _Method):
            installed = True
            if method.replaced is None:
                delattr(torch.Tensor, name)
            else:
                setattr(torch.Tensor, name, method.replaced)
    return installed
