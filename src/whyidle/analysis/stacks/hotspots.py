"""Finds the function and the line that take most of some sampled time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from whyidle.journal import marks
from whyidle.model.run import Floats, Ints
from whyidle.model.stack import Frame, Stack

Weights = list[tuple[Stack, float]]
Key = TypeVar("Key", bound=Hashable)

DOMINANT_SHARE = 0.7
FRAMEWORK_DEPTH = 4

_CALLABLE_METHODS = (".forward", ".__call__")
_CONTAINERS = ("Compose.", "Sequential.")
_NAMELESS = ("torch.utils.data._utils.fetch", "whyidle", marks.DEVICE_MODULE)


@dataclass(frozen=True)
class Hotspot:
    where: str | None
    name: str | None  # The user's function, or what it calls in a library.
    called_from: str | None
    share: float  # The function's, of the time that was looked at.
    line_share: float


def weights_by_stack(stacks: dict[int, Stack], keys: Ints, time_us: Floats | Ints) -> Weights:
    distinct, which = np.unique(keys, return_inverse=True)
    totals_us = np.bincount(which, time_us, len(distinct))
    return [(stacks.get(key, ()), us) for key, us in zip(distinct, totals_us, strict=True) if us]


def totals(weights: Iterable[tuple[Stack, float]], key: Callable[[Stack], Key]) -> Counter[Key]:
    summed: Counter[Key] = Counter()
    for stack, time_us in weights:
        summed[key(stack)] += time_us  # type: ignore[assignment]
    return summed


def hottest(weights: Weights) -> Hotspot | None:
    """Chooses a function first, so that work spread over its lines is not outvoted."""
    total_us = sum(time_us for _, time_us in weights)
    if total_us <= 0:
        return None
    owner, owner_us = totals(weights, owner_of).most_common(1)[0]
    weights = [pair for pair in weights if owner_of(pair[0]) == owner]
    where = totals(weights, where_of).most_common(1)[0][0]
    weights = [pair for pair in weights if where_of(pair[0]) == where]
    name = totals(weights, name_of).most_common(1)[0][0]
    caller = totals(weights, _caller_of).most_common(1)[0][0]
    if inner := _deep_in_a_framework(weights):
        name = f"{name} (in {inner})"
    line_us = sum(time_us for _, time_us in weights)
    return Hotspot(where, name, caller, owner_us / total_us, line_us / total_us)


def _deep_in_a_framework(weights: Weights) -> str | None:
    """`trainer.train()` says little, so follow its calls for as long as most of the time does."""
    enough_us = DOMINANT_SHARE * sum(time_us for _, time_us in weights)
    paths = totals(weights, lambda stack: tuple(_in_the_first_package(beneath_the_user(stack))))
    deepest = None
    for depth in range(FRAMEWORK_DEPTH, max(map(len, paths), default=0) + 1):
        shared: Counter[tuple[str, ...]] = Counter()
        for path, time_us in paths.items():
            shared[path[:depth]] += time_us * (len(path) >= depth)
        path, time_us = shared.most_common(1)[0]
        if time_us < enough_us:
            break
        deepest = path[-1]
    return deepest


def _in_the_first_package(frames: Stack) -> Iterator[str]:
    packages = [(frame.module or "").partition(".")[0] for frame in frames]
    for frame, package in zip(frames, packages, strict=True):
        if package == packages[0] and package not in ("torch", "whyidle"):
            yield frame.function


def users_frames(stack: Stack) -> list[Frame]:
    return [frame for frame in stack if frame.file is not None]


def beneath_the_user(stack: Stack) -> Stack:
    """The library frames that the user's innermost one has called."""
    users = [i for i, frame in enumerate(stack) if frame.file is not None]
    return stack[users[-1] + 1 :] if users else stack


def where_of(stack: Stack) -> str | None:
    return next((frame.where for frame in reversed(stack) if frame.file is not None), None)


def owner_of(stack: Stack) -> tuple[str | None, str | None]:
    users = users_frames(stack)
    return users[-1].file if users else None, _transform_of(stack) or _function_of(stack)


def name_of(stack: Stack) -> str | None:
    function = _function_of(stack)
    return _transform_of(stack) or (function if function != "<module>" else None) or _callee(stack)


def label_of(stack: Stack) -> str:
    return " ".join(filter(None, (where_of(stack), name_of(stack))))


def _function_of(stack: Stack) -> str | None:
    """Comprehensions and lambdas go by the function that holds them."""
    users = users_frames(stack)
    for frame in reversed(users):
        name = frame.function.partition(".<locals>.<")[0]
        if name == "<module>" or not name.startswith("<"):
            return name
    return "<module>" if users else _callee(stack)


def _transform_of(stack: Stack) -> str | None:
    """A library's callable object, such as one transform of a composition."""
    for frame in beneath_the_user(stack):
        name = frame.function
        if name.endswith(_CALLABLE_METHODS) and not name.startswith(_CONTAINERS):
            return name.rpartition(".")[0]
    return None


def _callee(stack: Stack) -> str | None:
    for frame in beneath_the_user(stack):
        if frame.module and not frame.module.startswith(_NAMELESS):
            return f"{frame.module.partition('.')[0]}.{frame.function}"
    return None


def _caller_of(stack: Stack) -> str | None:
    users = users_frames(stack)
    outer = (f.where for f in reversed(users) if not users[-1].function.startswith(f.function))
    return next((where for where in outer if where != users[-1].where), None)
