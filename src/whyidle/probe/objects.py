"""Looks at the job's values without running any of their code."""

from __future__ import annotations

import weakref
from collections import UserDict
from functools import partial
from itertools import islice
from typing import Any, Generic, TypeVar

import torch

T = TypeVar("T")


class Tags(Generic[T]):
    """Not a WeakKeyDictionary: the job's objects need not hash, and that cleans up in Python
    code, which torch.compile would try to compile when an object dies on its watch."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[T, weakref.ref[Any]]] = {}

    def get(self, thing: object) -> T | None:
        entry = self._by_id.get(id(thing))
        return None if entry is None else entry[0]

    def put(self, thing: object, tag: T) -> T:
        self._by_id[id(thing)] = tag, weakref.ref(thing, partial(self._by_id.pop, id(thing)))
        return tag


_MOST_ITEMS = 8


def are_operators_watched() -> bool:
    """A mode, tracer or profiler of the job's would see ours, and may count or refuse them."""
    function_modes = torch._C._len_torch_function_stack()
    if function_modes and type(torch._C._get_function_stack_at(0)).__name__ == "DeviceContext":
        function_modes -= 1  # It only sets the default device.
    has_a_mode = function_modes or torch._C._len_torch_dispatch_stack()
    return bool(has_a_mode or torch._C._is_tracing() or torch._C._autograd._profiler_enabled())


def first_tensor(value: Any, depth: int = 4) -> torch.Tensor | None:
    """The first plain tensor with a dimension. A subclass would see us in __torch_function__."""
    kind = type(value)
    if kind is torch.Tensor:
        return value if value.ndim else None
    for item in islice(_items(value, kind), _MOST_ITEMS) if depth else ():
        found = first_tensor(item, depth - 1)
        if found is not None:
            return found
    return None


def _items(value: Any, kind: type) -> Any:
    if kind is tuple or kind is list:
        return value
    if issubclass(kind, tuple):
        return tuple.__iter__(value)
    if issubclass(kind, dict):
        return dict.values(value)
    if UserDict in kind.__mro__:  # Hugging Face's batches
        return dict.values(value.data)
    return ()
