"""Goes once through a long timeline's marks, and notes each step's start, marks and times."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from whyidle.journal import marks
from whyidle.model.arrays import Ints, Mask

Times = NDArray[np.float32]

# Policy: with fewer steps than this among the probed marks, their pattern is not known.
MIN_PROBED_STEPS = 8

_SUBJECT = marks.ACTIVITY_MASK << marks.SUBJECT_SHIFT
_SUBJECT_AND_END = _SUBJECT | marks.END
_INSTANT = marks.INSTANT << marks.SUBJECT_SHIFT
_WORK = (marks.INPUT, marks.H2D, marks.FORWARD, marks.COMPILED, marks.BACKWARD, marks.OPTIMIZER)
# What comes once in a step, strongest evidence first: a subject, and whether it is its end.
_ANCHORS = (
    (marks.STEP, 0),
    (marks.OPTIMIZER, marks.END),
    (marks.BACKWARD, marks.END),
    (marks.INSTANT, 0),  # The end of a call of generate().
    (marks.FORWARD, marks.END),
    (marks.COMPILED, marks.END),
)
_BREAK_WEIGHT = 1 << 20  # More than a step has spans.
_LOW_HALF = (1 << 32) - 1


class Anchor(NamedTuple):
    """A mark that seems to come once in each step. The analysis checks that it does."""

    code: int
    key: int | None  # Only of a moment, or where several optimizers or models take turns.
    # How many marks of a usual step come before it. If None, each step begins at its first work.
    lead: int | None

    @property
    def ends_a_request(self) -> bool:
        return self.code == _INSTANT

    def find(self, code: Ints, key: Ints) -> Ints:
        at = np.flatnonzero(code & (_SUBJECT_AND_END | marks.RAISED) == self.code)
        if self.key is not None:
            at = at[key[at] == self.key]
        return at


@dataclass(frozen=True)
class Scan:
    """A timeline's steps. Step `i` has the marks from `edges[i]` up to `edges[i + 1]`."""

    mark_count: int
    edges: Ints
    edges_us: Ints
    anchors: Ints
    patterns: Ints  # Equal for steps that have the same marks.
    input_us: Times  # Each step's time in its loader,
    outside_us: Times  # and in no timed call.
    collectives: Counter[int]  # How many began, by key.
    requests: Ints  # The marks that ask a loader for a batch,
    request_keys: Ints  # and the pass of each.
    moments: Ints  # Those of generate(), if its calls are the steps.
    # Of the marks that were asked about.
    asked_us: Ints
    asked_codes: Ints

    @property
    def must_be_kept(self) -> Mask:
        """Return the steps that hold a break, or that open or close a span for later steps."""
        found: Mask = self.patterns & _LOW_HALF != 0
        return found


def find_anchor(probes: list[Ints]) -> Anchor | None:
    """Return the anchor that these stretches of a timeline show, if any does."""
    for subject, end in _ANCHORS:
        anchor = Anchor(subject << marks.SUBJECT_SHIFT | end, None, 0)
        if anchor.ends_a_request:
            anchor = Anchor(anchor.code, marks.GENERATED, None)
        _, code, key, _ = max(probes, key=lambda rows: len(anchor.find(rows[1], rows[2])))
        at = anchor.find(code, key)
        if not len(at):
            continue
        if subject != marks.STEP:
            keys, counts = np.unique(key[at], return_counts=True)
            if np.count_nonzero(np.diff(key[at])) >= len(keys):
                anchor = anchor._replace(key=int(keys[counts.argmax()]))
                at = anchor.find(code, key)
        if len(at) < MIN_PROBED_STEPS:
            return None
        if subject in (marks.STEP, marks.INSTANT):
            return anchor
        return anchor._replace(lead=_usual_lead(code, at))
    return None


def _usual_lead(code: Ints, anchors: Ints) -> int:
    """Return how many marks lie between a step's fetch, or else its first work, and its anchor."""
    for subjects in ((marks.INPUT,), _WORK):
        begins = np.flatnonzero(np.isin(code & _SUBJECT_AND_END, _codes_of(subjects)))
        firsts = np.append(begins, len(code))[np.searchsorted(begins, anchors[:-1])]
        lead = int(np.quantile(anchors[1:] - firsts, 0.5, method="lower"))
        if lead > 0:
            return lead
    return 0


def _work_begins(code: Ints) -> Ints:
    """Return the marks that begin a fetch, a copy, a backward, an update or a call with weights."""
    what = code & _SUBJECT_AND_END
    is_a_call = np.isin(what, _codes_of((marks.FORWARD, marks.COMPILED)))
    has_weights = code & marks.WEIGHTS != 0
    is_minor = is_a_call & ~has_weights & (is_a_call & has_weights).any()
    return np.flatnonzero(np.isin(what, _codes_of(_WORK)) & ~is_minor)


def _codes_of(subjects: tuple[int, ...]) -> list[int]:
    return [subject << marks.SUBJECT_SHIFT for subject in subjects]


@functools.cache
def _pattern_terms() -> Ints:
    """Return a number for each code. A step's pattern is the sum of those of its marks.

    The high half is a hash. The low half counts breaks, and spans that are opened less closed.
    """
    code = np.arange(1 << 16)
    terms: Ints = (code + 1) * (code + 40503) * 2654435761 % 1000003 << 32
    what = code & _SUBJECT_AND_END
    terms += what == marks.SPAN << marks.SUBJECT_SHIFT
    terms -= what == marks.SPAN << marks.SUBJECT_SHIFT | marks.END
    terms += _BREAK_WEIGHT * (code & _SUBJECT == marks.BREAK << marks.SUBJECT_SHIFT)
    return terms


class _Scanner:
    """Takes a timeline piece by piece, and holds only the marks of the step under way."""

    def __init__(self, anchor: Anchor, asked: Ints) -> None:
        self.mark_count = 0
        self.collectives: Counter[int] = Counter()
        self.columns: dict[str, list[NDArray[Any]]] = {}
        self._anchor = anchor
        self._asked = asked
        self._held: list[tuple[Ints, Ints]] = []  # Times and codes, from the last edge on.
        self._held_from = 0
        self._last_anchor = -1

    def add(self, rows: Ints) -> None:
        host_us, wide_code, key = rows[:3]
        code = wide_code.astype(np.uint16)
        first = self.mark_count
        self.mark_count += len(code)
        start, stop = np.searchsorted(self._asked, [first, self.mark_count])
        asked = self._asked[start:stop] - first
        self._note(asked_us=host_us[asked], asked_codes=code[asked])
        self._count_calls(first, code, key)
        self._held.append((host_us, code))
        anchors = first + self._anchor.find(code, key)
        if len(anchors):
            self._cut(anchors)

    def _count_calls(self, first: int, code: Ints, key: Ints) -> None:
        collective, request = _codes_of((marks.COLLECTIVE, marks.INPUT))
        at = np.flatnonzero(code & _SUBJECT_AND_END == collective)
        keys, counts = np.unique(key[at], return_counts=True)
        self.collectives.update(dict(zip(keys.tolist(), counts.tolist(), strict=True)))
        at = np.flatnonzero(code & (_SUBJECT_AND_END | marks.OPENING) == request)
        self._note(requests=first + at, request_keys=key[at].astype(np.int32))
        at = at[:0]
        if self._anchor.ends_a_request:
            at = np.flatnonzero((code & _SUBJECT == _INSTANT) & (key > 0))
        self._note(moments=first + at)

    def _cut(self, anchors: Ints) -> None:
        host_us, code = map(np.concatenate, zip(*self._held, strict=True))
        earliest = np.append(self._last_anchor, anchors[:-1]) + 1 - self._held_from
        if self._anchor.lead is None:
            work = np.append(_work_begins(code), len(code))
            edges = np.minimum(work[np.searchsorted(work, earliest)], anchors - self._held_from)
        else:
            edges = np.maximum(anchors - self._held_from - self._anchor.lead, earliest)
        if self._anchor.lead:  # Opening a loader is part of the step that it serves.
            opens = code[np.maximum(edges - 1, 0)] & marks.OPENING != 0
            edges = np.maximum(edges - 2 * opens, earliest)
        # Each edge ends the step before it. The first of all ends the start-up.
        starts = np.append(0, edges)
        code_so_far = code[: edges[-1] + 1]
        patterns = np.add.reduceat(_pattern_terms().take(code_so_far), starts)[:-1]
        activity = code_so_far.astype(np.uint8) & marks.ACTIVITY_MASK
        segment_us = np.zeros(len(activity), np.float32)
        np.subtract(host_us[1 : len(activity)], host_us[: edges[-1]], out=segment_us[:-1])
        self._note(
            edges=self._held_from + edges,
            edges_us=host_us[edges],
            anchors=anchors,
            patterns=patterns,
            input_us=np.add.reduceat(segment_us * (activity == marks.INPUT), starts)[:-1],
            outside_us=np.add.reduceat(segment_us * (activity == marks.OTHER), starts)[:-1],
        )
        self._held = [(host_us[edges[-1] :], code[edges[-1] :])]
        self._held_from += int(edges[-1])
        self._last_anchor = int(anchors[-1])

    def _note(self, **columns: NDArray[Any]) -> None:
        for name, values in columns.items():
            self.columns.setdefault(name, []).append(values)


def scan_steps(pieces: Iterable[Ints], anchor: Anchor, asked: Ints) -> Scan:
    """Return the steps of a timeline that holds the anchor. `asked` are some marks, in order."""
    scanner = _Scanner(anchor, asked)
    for rows in pieces:
        scanner.add(rows)
    columns = {name: np.concatenate(scanner.columns.pop(name)) for name in list(scanner.columns)}
    for name in ("patterns", "input_us", "outside_us"):
        columns[name] = columns[name][1:]
    columns["anchors"] = columns["anchors"][:-1]
    return Scan(scanner.mark_count, collectives=scanner.collectives, **columns)
