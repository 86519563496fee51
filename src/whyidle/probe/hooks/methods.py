"""Puts hooks on Tensor's methods. Only a job that is seen to use a device gets them."""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch

from whyidle.probe.hooks import copies, syncs
from whyidle.probe.hooks.timing import Hook, never_compile, timed

_OF_HOST_TENSORS = {"to": copies.To(), "cuda": copies.Copy(), "xpu": copies.Copy()}
_OF_DEVICE_TENSORS = {"copy_": copies.CopyInto(), **dict.fromkeys(syncs.METHODS, syncs.Sync())}
_HOOKS: dict[str, Hook] = {**_OF_HOST_TENSORS, **_OF_DEVICE_TENSORS}


class _Method:
    """Hooks a method when it is looked up on a plain tensor.

    The class, and any subclass, still gets the original: lazy modules and __torch_function__
    compare methods by identity.
    """

    def __init__(self, name: str) -> None:
        self.replaced = vars(torch.Tensor).get(name)
        self._original = getattr(torch.Tensor, name)
        self._timed = timed(self._original, _HOOKS[name])
        self._on_host = name in _OF_HOST_TENSORS

    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        if type(tensor) is torch.Tensor and tensor.is_cpu is self._on_host:
            return MethodType(self._timed, tensor)
        return self._original if tensor is None else self._original.__get__(tensor, owner)


def install() -> None:
    never_compile(_Method.__get__)
    for name in _HOOKS:
        if not isinstance(vars(torch.Tensor).get(name), _Method):
            setattr(torch.Tensor, name, _Method(name))


def uninstall() -> None:
    for name in _HOOKS:
        method = vars(torch.Tensor).get(name)
        if isinstance(method, _Method):
            if method.replaced is None:
                delattr(torch.Tensor, name)
            else:
                setattr(torch.Tensor, name, method.replaced)
