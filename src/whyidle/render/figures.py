"""The forms in which a figure reaches both the terminal and the page, so that the two agree."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple


class Figure(NamedTuple):
    """A value in words. A page shows it under its label, and a terminal within its phrase."""

    label: str
    value: str
    phrase: str = "{}"


class Share(NamedTuple):
    """A part of a whole, drawn as a bar. Its colour is named after a phase."""

    label: str
    amount: str
    share: float
    colour: str


def phrases(figures: Iterable[Figure], separator: str = ", ") -> str:
    return separator.join(figure.phrase.format(figure.value) for figure in figures)


def known(values: Iterable[float | None]) -> list[float]:
    """Return the values that were measured."""
    return [value for value in values if value is not None]
