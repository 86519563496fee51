"""Remembers something about the job's objects without touching them or keeping them alive."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any, Generic, TypeVar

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
