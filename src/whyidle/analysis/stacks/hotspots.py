"""Finds the function and the line that take most of some sampled time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from whyidle.journal import marks
from whyidle.model.arrays import Floats, Ints
from whyidle.model.stack import Frame, Stack

Weights = list[tuple[Stack, float]]  # Stacks, each with the time that was sampled in it.
Key = TypeVar("Key", bound=Hashable)

# A framework's calls are followed for as long as this share of the time takes the same path,
DOMINANT_SHARE = 0.7
# and the function at the end is named if it lies at least this deep.
FRAMEWORK_DEPTH = 4

_CALLABLE_METHODS = (".forward", ".__call__")
_CONTAINERS = ("Compose.", "Sequential.")
_UNNAMED_MODULES = ("torch.utils.data._utils.fetch", "whyidle", marks.DEVICE_MODULE)


@dataclass(frozen=True)
class Hotspot:
    """The line and function that take most of some sampled time."""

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
    """Return the time summed by what `key` says of each stack."""
    summed: Counter[Key] = Counter()
    for stack, time_us in weights:
        summed[key(stack)] += time_us  # type: ignore[assignment]
    return summed


def hottest(weights: Weights) -> Hotspot | None:
    """Return the hottest line of the hottest function.

    The function is chosen first, so that work spread over its lines is not outvoted.
    """
    total_us = sum(time_us for _, time_us in weights)
    if total_us <= 0:
        return None
    owner, owner_us = totals(weights, owner_of).most_common(1)[0]
    weights = [pair for pair in weights if owner_of(pair[0]) == owner]
    where = totals(weights, where_of).most_common(1)[0][0]
    weights = [pair for pair in weights if where_of(pair[0]) == where]
    name = totals(weights, name_of).most_common(1)[0][0]
    caller = totals(weights, _caller_of).most_common(1)[0][0]
    inner = _framework_function(weights)
    if inner:
        name = f"{name} (in {inner})"
    line_us = sum(time_us for _, time_us in weights)
    return Hotspot(where, name, caller, owner_us / total_us, line_us / total_us)


def _framework_function(weights: Weights) -> str | None:
    """Return the deepest framework function that has most of the time.

    A line such as `trainer.train()` says little by itself.
    """
    enough_us = DOMINANT_SHARE * sum(time_us for _, time_us in weights)
    paths = totals(
        weights, lambda stack: tuple(_functions_in_the_first_package(beneath_the_user(stack)))
    )
    deepest = None
    for depth in range(FRAMEWORK_DEPTH, max(map(len, paths), default=0) + 1):
        shared: Counter[tuple[str, ...]] = Counter()
        for path, time_us in paths.items():
            shared[path[:depth]] += time_us * (len(path) >= depth)  # A shorter path counts for 0.
        path, time_us = shared.most_common(1)[0]
        if time_us < enough_us:
            break
        deepest = path[-1]
    return deepest


def _functions_in_the_first_package(frames: Stack) -> Iterator[str]:
    packages = [(frame.module or "").partition(".")[0] for frame in frames]
    for frame, package in zip(frames, packages, strict=True):
        if package == packages[0] and package not in ("torch", "whyidle"):
            yield frame.function


def users_frames(stack: Stack) -> list[Frame]:
    return [frame for frame in stack if frame.file is not None]


def beneath_the_user(stack: Stack) -> Stack:
    """Return the library frames that the user's innermost frame has called."""
    users = [i for i, frame in enumerate(stack) if frame.file is not None]
    if not users:
        return stack
    return stack[users[-1] + 1 :]


def where_of(stack: Stack) -> str | None:
    """Return the file and line of the user's innermost frame."""
    return next((frame.where for frame in reversed(stack) if frame.file is not None), None)


def owner_of(stack: Stack) -> tuple[str | None, str | None]:
    """Return the file and the function, or the transform, that the stack's time belongs to."""
    function = _transform_of(stack) or _function_of(stack)
    users = users_frames(stack)
    if not users:
        return None, function
    return users[-1].file, function


def name_of(stack: Stack) -> str | None:
    """Return the name to show: a transform, else the user's function, else what it calls."""
    transform = _transform_of(stack)
    if transform:
        return transform
    function = _function_of(stack)
    if function and function != "<module>":
        return function
    return _callee(stack)


def label_of(stack: Stack) -> str:
    return " ".join(filter(None, (where_of(stack), name_of(stack))))


def _function_of(stack: Stack) -> str | None:
    """Return the user's innermost function. A comprehension or lambda goes by its holder."""
    users = users_frames(stack)
    for frame in reversed(users):
        name = frame.function.partition(".<locals>.<")[0]
        if name == "<module>" or not name.startswith("<"):
            return name
    if users:
        return "<module>"
    return _callee(stack)


def _transform_of(stack: Stack) -> str | None:
    """Return the class of a library's callable object, such as one transform of a Compose."""
    for frame in beneath_the_user(stack):
        name = frame.function
        if name.endswith(_CALLABLE_METHODS) and not name.startswith(_CONTAINERS):
            return name.rpartition(".")[0]
    return None


def _callee(stack: Stack) -> str | None:
    """Return the library function that the user's code has called, past its decorators."""
    frames = [
        frame
        for frame in beneath_the_user(stack)
        if frame.module and not frame.module.startswith(_UNNAMED_MODULES)
    ]
    if not frames:
        return None
    frame = next((frame for frame in frames if "<locals>" not in frame.function), frames[0])
    return f"{(frame.module or '').partition('.')[0]}.{frame.function}"


def _caller_of(stack: Stack) -> str | None:
    """Return the user's line that called their innermost function."""
    users = users_frames(stack)
    outer = (f.where for f in reversed(users) if not users[-1].function.startswith(f.function))
    return next((where for where in outer if where != users[-1].where), None)


def above_the_model(stack: Stack) -> Stack:
    """Return the frames that lead to a timed call, or all of them if there is none."""
    timed = (i for i, frame in enumerate(stack) if frame.function in marks.BOUNDARIES)
    return stack[: next(timed, len(stack))]
