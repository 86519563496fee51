"""Decodes a Chrome trace a chunk at a time, and gets past what is damaged or cut off."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from whyidle.readers.stream import InputFile

LARGEST_EVENT_BYTES = 32 << 20  # And as much before the events, and after them.
DEEPEST = 200
NESTED_LENGTH = 1 << 16  # An event that holds a list of objects ends within this.

_EVENTS_BEGIN = re.compile(rb'\A\s*\[|"traceEvents"\s*:\s*\[')
# No string holds a bare quote, so this is between two objects. They may yet be nested ones.
_BETWEEN_OBJECTS = re.compile(rb'\}\s*,\s*\{\s*"')
_NEXT_OBJECT = re.compile(r'\}\s*,\s*(\{)\s*"')
_FILLER = re.compile(r"[\s,]*")
_TOO_DEEP = re.compile(rb'(?:(?:\[|\{\s*"[^"]{0,80}"\s*:)\s*){%d}' % DEEPEST)
# Kineto prints what C++ does for a rate over no time.
_NOT_A_NUMBER = re.compile(r'(?<=":)\s*-?(?:inf|nan)\b')
_LENIENT = json.JSONDecoder(strict=False)


class Arguments(msgspec.Struct, gc=False, frozen=True):
    correlation: int = 0
    device: int | str | None = None
    size_bytes: float | None = msgspec.field(default=None, name="bytes")
    stack: str = msgspec.field(default="", name="Call stack")


class Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str | None = None
    name: str | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float = float("nan")
    dur: float = 0.0
    args: Arguments = Arguments()


_FAST = msgspec.json.Decoder(list[Event], strict=False)


class EventStream:
    """Once it has been iterated, it also has what surrounds the events, and what went wrong."""

    def __init__(self, file: InputFile) -> None:
        self._file = file
        self._before = self._after = b""
        self.damaged_count = 0
        self.is_closed = False

    def __iter__(self) -> Iterator[list[Event]]:
        chunks = self._file.chunks("a trace")
        pending = self._up_to_the_events(chunks)
        for chunk in chunks:
            what = "what follows a trace's events" if self.is_closed else "one event"
            pending = self._within_limits(pending + chunk, what)
            if not self.is_closed and (cut := _last_between(pending)):
                events, pending = self._decode(pending, cut)
                yield events
        if not self.is_closed and (cut := _last_between(pending)):
            events, pending = self._decode(pending, cut)
            yield events
        if not self.is_closed:
            events, pending = self._one_by_one(pending, is_all=True)
            yield events
        self._after = pending
        if b'"traceEvents"' in pending:
            raise self._file.error("several traces in one file; give each a file of its own")

    def header(self, key: str) -> Any:
        for part in (self._before, self._after):
            text = part.decode(errors="replace")
            if found := re.search(rf'"{key}"\s*:\s*', text):
                try:
                    return _LENIENT.raw_decode(text, found.end())[0]
                except (ValueError, RecursionError):
                    return None
        return None

    def _up_to_the_events(self, chunks: Iterator[bytes]) -> bytes:
        read = b""
        for chunk in chunks:
            read += chunk
            if len(read) > LARGEST_EVENT_BYTES:
                raise self._file.error(
                    f"JSON with no traceEvents in its first {LARGEST_EVENT_BYTES >> 20} MiB"
                )
            if found := _EVENTS_BEGIN.search(read):
                self._before = read[: found.start()]
                return read[found.end() :]
        raise self._file.error("JSON, but neither a profiler trace nor a whyidle summary")

    def _within_limits(self, data: bytes, what: str) -> bytes:
        if len(data) > LARGEST_EVENT_BYTES:
            raise self._file.error(f"over the limit of {LARGEST_EVENT_BYTES >> 20} MiB for {what}")
        return data

    def _decode(self, data: bytes, cut: re.Match[bytes]) -> tuple[list[Event], bytes]:
        try:
            whole = b"".join((b"[", memoryview(data)[: cut.start() + 1], b"]"))
            return _FAST.decode(whole), data[data.index(b"{", cut.start()) :]
        except (ValueError, msgspec.MsgspecError, RecursionError):
            return self._one_by_one(data, is_all=False)

    def _one_by_one(self, data: bytes, is_all: bool) -> tuple[list[Event], bytes]:
        if _TOO_DEEP.search(data):
            raise self._file.error(f"JSON nested over the limit of {DEEPEST} levels")
        text = _NOT_A_NUMBER.sub("null", data.decode(errors="surrogateescape"))
        events, at, following = [], 0, _NEXT_OBJECT.search(text)
        while (at := _FILLER.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            if text[at] == "]":
                self.is_closed = True
                break
            if following and following.start() < at:
                following = _NEXT_OBJECT.search(text, at)
            if not following and not is_all:
                break
            try:
                fields, length = _first_value(text, at, following)
            except (ValueError, RecursionError):
                if not following or (not is_all and len(text) - at < NESTED_LENGTH):
                    break
                self.damaged_count += 1
                at = following.start(1)
                continue
            at += length
            try:
                events.append(msgspec.convert(fields, Event, strict=False))
            except (msgspec.ValidationError, UnicodeError):
                self.damaged_count += 1
        return events, text[at:].encode(errors="surrogateescape")


def _first_value(text: str, at: int, following: re.Match[str] | None) -> tuple[Any, int]:
    """An event ends where the next object begins, unless its arguments hold a list of them."""
    # Slices, since an error counts the lines of all the text that it is given.
    for end in (at + 4096, at + NESTED_LENGTH):
        with contextlib.suppress(ValueError):
            return _LENIENT.raw_decode(text[at:end])
    return _LENIENT.raw_decode(text[at : following.end() if following else None])


def _last_between(data: bytes) -> re.Match[bytes] | None:
    for reach in (1 << 12, len(data)):
        if found := list(_BETWEEN_OBJECTS.finditer(data, max(len(data) - reach, 0))):
            return found[-1]
    return None
