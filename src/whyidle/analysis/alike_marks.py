"""Saves repeating, for each rank, the work that depends only on which marks it made.

Ranks run the same code, so most make the same marks in the same order. Only their times differ.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable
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

    It may read only the timeline's codes and keys. The result is shared, and read-only.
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
                return known
        result = function(timeline, *others)
        _make_read_only(result)
        remembered.appendleft((key, result))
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


def _make_read_only(value: Any) -> None:
    if isinstance(value, np.ndarray):
        value.flags.writeable = False
    elif isinstance(value, tuple):
        for field in value:
            _make_read_only(field)
    elif is_dataclass(value):
        _make_read_only(tuple(vars(value).values()))
