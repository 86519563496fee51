"""Runs the same work on several ranks a part at a time, so that its code stays in the CPU's caches.

A short rank takes a thousand small calls, and its arrays push their code out before the next rank.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable
from typing import TypeVar

T = TypeVar("T")

InParts = Generator[None, None, T]  # Work that yields between its parts, and returns its result.


def interleave(works: Iterable[InParts[T]]) -> list[T]:
    """Run each one's first part, then each one's second, and so on. Return their results."""
    unfinished = dict(enumerate(works))
    results = {}
    while unfinished:
        for at, work in list(unfinished.items()):
            try:
                next(work)
            except StopIteration as end:
                results[at] = end.value
                del unfinished[at]
    return [results[at] for at in sorted(results)]


def finish(work: InParts[T]) -> T:
    return interleave([work])[0]
