"""Seeds the random generators that a data set may draw from, for the length of one fetch."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import random
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import torch

# How far the search for a data set's own generators goes: through wrappers and transforms.
MAX_DEPTH = 6
MAX_ITEMS = 64  # Of one list or dict.
MAX_OBJECTS = 2000  # At one depth.


@dataclass(frozen=True)
class Generator:
    """One interface to the random generators of Python, NumPy and torch."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]

    def checksum(self) -> int:
        state = self.get_state()
        if isinstance(state, torch.Tensor):
            return zlib.crc32(bytes(state.tolist()))
        return zlib.crc32(pickle.dumps(state))


def global_generators() -> list[Generator]:
    """Return the generators that torch seeds anew in each worker."""
    generators = [
        Generator(random.getstate, random.setstate, random.seed),
        _from_torch(torch.default_generator),
    ]
    numpy = sys.modules.get("numpy")
    if numpy:
        generators.append(
            Generator(numpy.random.get_state, numpy.random.set_state, numpy.random.seed)
        )
    return generators


def own_generators(dataset: object) -> list[Generator]:
    """Return the generators that the data set, its parts, their classes or its module hold."""
    module_globals = getattr(sys.modules.get(type(dataset).__module__), "__dict__", {})
    reachable: dict[int, object] = {id(value): value for value in module_globals.values()}
    layer: list[Any] = [dataset]
    for _ in range(MAX_DEPTH):
        reachable.update((id(value), value) for value in layer)
        children = itertools.chain.from_iterable(map(_children, layer))
        layer = list(itertools.islice(children, MAX_OBJECTS))
    return [generator for generator in map(_as_generator, reachable.values()) if generator]


@contextlib.contextmanager
def seeded(generators: list[Generator], seed: int) -> Iterator[None]:
    """Seed the generators, and restore their states afterwards.

    They then go on as if nothing had been drawn, as the trainer's do when workers load the data.
    """
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def _children(parent: Any) -> list[Any]:
    """Return a container's items, or the attributes of an object and of its classes."""
    kind = type(parent)
    if kind in (list, tuple):
        return list(parent[:MAX_ITEMS])
    if kind is dict:
        return list(itertools.islice(parent.values(), MAX_ITEMS))
    if kind.__module__ == "builtins" or issubclass(kind, ModuleType | FunctionType | type):
        return []
    attributes = list(getattr(parent, "__dict__", {}).values())
    for base in kind.__mro__:
        if not base.__module__.startswith("torch."):
            attributes += vars(base).values()
    return [value for value in attributes if not isinstance(value, str)]


def _as_generator(value: Any) -> Generator | None:
    kind = type(value)
    numpy_random = sys.modules.get("numpy.random")
    if kind is random.Random:
        return Generator(value.getstate, value.setstate, value.seed)
    if kind is torch.Generator and value.device.type == "cpu":
        return _from_torch(value)
    if numpy_random and kind is numpy_random.RandomState:
        return _from_numpy(value._bit_generator)
    if numpy_random and kind is numpy_random.Generator:
        return _from_numpy(value.bit_generator)
    return None


def _from_torch(generator: torch.Generator) -> Generator:
    return Generator(generator.get_state, generator.set_state, generator.manual_seed)


def _from_numpy(bit_generator: Any) -> Generator:
    def set_state(state: Any) -> None:
        bit_generator.state = state

    def seed(value: int) -> None:
        bit_generator.state = type(bit_generator)(value).state

    return Generator(lambda: bit_generator.state, set_state, seed)
