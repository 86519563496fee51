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
DEPTH, MOST_ITEMS, MOST_OBJECTS = 6, 64, 2000


@dataclass(frozen=True)
class Generator:
    """A generator of any library."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]

    def checksum(self) -> int:
        state = self.get_state()
        is_a_tensor = isinstance(state, torch.Tensor)
        return zlib.crc32(bytes(state.tolist()) if is_a_tensor else pickle.dumps(state))


def global_generators() -> list[Generator]:
    """Return those that torch seeds anew in each worker."""
    found = [Generator(random.getstate, random.setstate, random.seed)]
    found.append(_of_torch(torch.default_generator))
    if numpy := sys.modules.get("numpy"):
        found.append(Generator(numpy.random.get_state, numpy.random.set_state, numpy.random.seed))
    return found


def own_generators(dataset: object) -> list[Generator]:
    """Return those that the data set, its parts, their classes or its module hold."""
    module = getattr(sys.modules.get(type(dataset).__module__), "__dict__", {})
    seen: dict[int, object] = {id(value): value for value in module.values()}
    layer: list[Any] = [dataset]
    for _ in range(DEPTH):
        seen.update((id(thing), thing) for thing in layer)
        parts = itertools.chain.from_iterable(map(_parts_of, layer))
        layer = list(itertools.islice(parts, MOST_OBJECTS))
    return [generator for generator in map(_as_a_generator, seen.values()) if generator]


@contextlib.contextmanager
def seeded(generators: list[Generator], seed: int) -> Iterator[None]:
    """Afterwards they go on as if nothing had been drawn, as the trainer's do beside workers."""
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def _parts_of(thing: Any) -> list[Any]:
    kind = type(thing)
    if kind in (list, tuple):
        return list(thing[:MOST_ITEMS])
    if kind is dict:
        return list(itertools.islice(thing.values(), MOST_ITEMS))
    if kind.__module__ == "builtins" or issubclass(kind, ModuleType | FunctionType | type):
        return []
    classes = (vars(base) for base in kind.__mro__ if not base.__module__.startswith("torch."))
    holders = [getattr(thing, "__dict__", {}), *classes]
    return [value for its in holders for value in its.values() if not isinstance(value, str)]


def _as_a_generator(thing: Any) -> Generator | None:
    kind, numpy = type(thing), sys.modules.get("numpy.random")
    if kind is random.Random:
        return Generator(thing.getstate, thing.setstate, thing.seed)
    if kind is torch.Generator and thing.device.type == "cpu":
        return _of_torch(thing)
    if numpy and kind is numpy.RandomState:
        return _of_numpy(thing._bit_generator)
    if numpy and kind is numpy.Generator:
        return _of_numpy(thing.bit_generator)
    return None


def _of_torch(generator: torch.Generator) -> Generator:
    return Generator(generator.get_state, generator.set_state, generator.manual_seed)


def _of_numpy(bits: Any) -> Generator:
    def set_state(state: Any) -> None:
        bits.state = state

    return Generator(lambda: bits.state, set_state, lambda seed: set_state(type(bits)(seed).state))
