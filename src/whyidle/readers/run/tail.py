"""A journal that is still being written. Each byte is read once, and only the latest is kept."""

from __future__ import annotations

import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from pathlib import Path

from whyidle import journal
from whyidle.model.run import Trimmed
from whyidle.readers.run.blocks import MARK_COLUMNS, Contents, check_version, decode

CHUNK_BYTES = 1 << 20
LARGEST_BLOCK_BYTES = 64 << 20
# A worker makes no marks, nor does a stuck trainer, so their rows go by age alone.
MOST_BLOCKS = 400
MOST_NOTES = 2048

_READINGS = (b"gpu", b"host", b"scrape", b"scrape_failed")
# Notes that come again and again. The others name things, and the probe limits their number.
_RECURRING = (
    *(b"vitals", b"loss", b"loader", b"workers", b"gpu_programs"),
    *(b"compile_began", b"compile_ended", b"recompile"),
)


class Tail(Contents):
    def __init__(self, span_s: float) -> None:
        self._span_s, self._offset, self._unused = span_s, 0, b""
        super().__init__()

    def catch_up(self, path: Path) -> Iterator[None]:
        """Pauses after each piece, so that the caller can forget what it does not need."""
        # Always opened, since NFS may give an old size for a minute, but checks at each opening.
        with path.open("rb", buffering=0) as file:
            file.seek(self._offset)
            while data := file.read(CHUNK_BYTES):
                self._offset += len(data)
                self._unused += data
                self._unused = self._unused[self.add(self._unused) :][-LARGEST_BLOCK_BYTES:]
                check_version(self, path)
                yield

    def add(self, data: bytes) -> int:
        used = super().add(data)
        self._forget_old_readings()
        for name in self._notes.keys() & _RECURRING:
            del self._notes[name][:-MOST_NOTES]
        for (_, kind), bodies in self._tables.items():
            if kind in (journal.SAMPLES, journal.FETCHES):
                del bodies[:-MOST_BLOCKS]
        return used

    def forget(self, lane: int, mark_count: int, trimmed: Trimmed) -> None:
        first_row = mark_count + self._starts.get(lane, (0,))[0]
        self._starts[lane] = first_row, trimmed
        bodies = self._tables[lane, journal.MARKS]
        del bodies[: max(bisect_right(bodies, first_row, key=journal.first_row_of) - 1, 0)]
        for kind in MARK_COLUMNS:
            self._forget_rows(self._tables.get((lane, kind), []), first_row)

    def _forget_rows(self, bodies: list[bytes], first_mark: int) -> None:
        def last_mark(body: bytes) -> int:
            return int(decode([body], body[0])[0][MARK_COLUMNS[body[0]], -1])

        del bodies[: bisect_left(bodies[:-1], first_mark, key=last_mark)]

    def _forget_old_readings(self) -> None:
        kept = {name: self._notes[name] for name in _READINGS if self._notes.get(name)}
        newest_unix_s = max((_unix_s(bodies[-1]) for bodies in kept.values()), default=0)
        for name, bodies in kept.items():
            old = bisect_left(bodies, newest_unix_s - self._span_s, key=_unix_s)
            if name == b"scrape" and (old := min(old, len(bodies) - 1)):
                bodies[old] = _whole_scrape(bodies[: old + 1])
            del bodies[:old]


def _unix_s(body: bytes) -> float:
    return float(json.loads(body[1:]).get("unix_s") or 0)


def _whole_scrape(bodies: list[bytes]) -> bytes:
    """Each holds only what has changed."""
    scrapes = [json.loads(body[1:]) for body in bodies]
    values = {name: value for scrape in scrapes for name, value in scrape["values"].items()}
    return bodies[-1][:1] + json.dumps({**scrapes[-1], "values": values}).encode()
