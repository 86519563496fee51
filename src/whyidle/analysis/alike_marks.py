"""Saves repeating, for each rank, the work that depends only on which marks it made.

Ranks run the same code, so most make the same marks in the same order. Only their times differ.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable
from copy import copy
from dataclasses import is_dataclass
from typing import Any, TypeVar, cast

import numpy as np

from whyidle.model.timeline import Timeline

F = TypeVar("F", bound=Callable[..., Any])

# Policies, which bound the memory that is held: about 1 MB for each result.
MAX_MARKS = 100_000
MAX_RESULTS = 2


def same_for_alike_marks(function: F) -> F:
    """Remember the last results of a function whose first argument is a timeline.

    It may read only the timeline's codes and keys. Each caller gets a copy of the result.
    """
    remembered: deque[tuple[Any, Any]] = deque(maxlen=MAX_RESULTS)

    @functools.wraps(function)
    def remembering(timeline: Timeline, *others: Any) -> Any:
        key = None
        if len(timeline) <= MAX_MARKS:
            key = _key_of((timeline.code, timeline.key, *others))
        if key is None:
            return function(timeline, *others)
        for known_key, known in list(remembered):
            if key == known_key:
                return _copy_of(known)
        result = function(timeline, *others)
        remembered.appendleft((key, _copy_of(result)))
        return result

    return cast(F, remembering)


def _key_of(values: tuple[Any, ...]) -> list[Any] | None:
    """Return what compares equal for equal values, or None if one is of another type."""
    key: list[Any] = []
    for value in values:
        if isinstance(value, np.ndarray):
            key += value.dtype, value.tobytes()
        elif isinstance(value, tuple):
            key += [_key_of(value) or object()]
        elif isinstance(value, dict):
            key += [dict(value)]
        elif value is None or isinstance(value, str | int):
            key += [value]
        else:
            return None
    return key


def _copy_of(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, tuple):  # A named one.
        return type(value)(*map(_copy_of, value))
    if is_dataclass(value):
        copied = copy(value)
        vars(copied).update({name: _copy_of(field) for name, field in vars(value).items()})
        return copied
    return copy(value)
