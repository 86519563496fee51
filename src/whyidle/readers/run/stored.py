"""Reads a journal and its recent file, and sorts their blocks without decoding them."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from whyidle import journal
from whyidle.errors import UnreadableError
from whyidle.journal import framing
from whyidle.readers.run import notes, tables

CHUNK_BYTES = 1 << 20
LARGEST_BLOCK_BYTES = 64 << 20
# Beyond this offset, merged blocks are left on the disk, but for their first bytes.
IN_MEMORY_BYTES = 1 << 18
HEAD_BYTES = 64
EXIT_WITHIN_BYTES = 1 << 18  # Of a journal's end. Exit handlers may record a little after it.
# Marks that a full disk lost are filled in. A file may claim this many more than it could hold.
MAX_LOST_MARKS = 1 << 22

_MARKS_A_BYTE = framing.MAX_TABLE_RATIO // (8 * framing.COLUMNS[framing.MARKS])
_START_BYTES = framing.FRAME.size + framing.OFFSET.size
_SMALL_TABLES = {kind | encoding for kind in framing.COLUMNS for encoding in (0, framing.RAW)}
_MERGED_TABLES = {kind | framing.MERGED for kind in framing.COLUMNS}


class _Recent(NamedTuple):
    """What a recent file holds from `offset` on."""

    continued_size: int
    offset: int
    data: bytes


class Blocks:
    """A journal's blocks. They are decoded on each request, as in a large run most never are."""

    def __init__(self, data: bytes = b"") -> None:
        self.damaged = False
        self._notes: defaultdict[bytes, list[bytes]] = defaultdict(list)
        # By thread and kind of table.
        self._tables: defaultdict[tuple[int, int], list[bytes]] = defaultdict(list)
        self._reset_position()
        if data:
            self.add(data)

    def _reset_position(self) -> None:
        self._added_bytes = 0
        self._mark_counts: dict[int, int] = {}  # By thread, before its last block.
        self._offset = 0  # In the journal.
        self._partial_block = b""
        self._recent_offset = _START_BYTES
        self._continued_size: int | None = None
        # How many blocks at the end of each list came from the recent file.
        self._recent_counts: defaultdict[Any, int] = defaultdict(int)

    def __bool__(self) -> bool:
        return bool(self._notes or self._tables)

    def mark_count(self) -> int:
        """Return about how many marks all threads made."""
        last = [bodies[-1] for (_, kind), bodies in self._tables.items() if kind == framing.MARKS]
        return sum(tables.first_row_of(body) + tables.row_count(body) for body in last)

    def all(self, name: str) -> list[dict[str, Any]]:
        """Return every note with this name, oldest first."""
        bodies = self._notes.get(name.encode())
        if not bodies:
            return []
        return notes.notes_in(bodies)

    def last(self, name: str) -> dict[str, Any]:
        """Return the newest note with this name, or an empty dict."""
        bodies = self._notes.get(name.encode())
        if not bodies:
            return {}
        return next(reversed(notes.notes_in(bodies[-1:])), {})

    def columns(self, name: str) -> notes.Columns:
        """Return the notes with this name as a column for each of their numbers."""
        return notes.join_columns(list(self.pieces_of_columns(name)))

    def pieces_of_columns(self, name: str) -> Iterator[notes.Columns]:
        return notes.pieces_of_columns(self._notes.get(name.encode(), []))

    def forget_notes(self, name: str) -> None:
        """Drop the notes with this name so far. A reader that goes on following may not."""
        self._notes.pop(name.encode(), None)

    def read(self, path: Path) -> None:
        """Read a journal once, and keep only its whole blocks."""
        for _ in self.catch_up(path):
            pass
        self._reset_position()

    def catch_up(self, path: Path, chunk_bytes: int = CHUNK_BYTES) -> Iterator[None]:
        """Read what is new, yielding after each chunk so that the caller can trim old marks."""
        # The recent file comes first: the journal then has all that it continues.
        recent = self._read_recent(path)
        # Always opened, since NFS may give an old size for a minute, but checks at each opening.
        with open(path, "rb", buffering=0) as file:
            if recent and has_ended_since(file, recent.continued_size):
                recent = None  # A copy that was synced while the job ran keeps an old one.
            file.seek(self._offset)
            while True:
                # Growing, so that a long stretch of damage is not searched again and again.
                count = max(chunk_bytes, len(self._partial_block))
                if recent:
                    count = max(min(count, recent.continued_size - self._offset), 0)
                data = file.read(count)
                if not data:
                    break
                self._drop_recent()
                self._add_chunk(data, path)
                yield
        if not recent or not recent.data or recent.continued_size < self._offset:
            return
        self.damaged |= recent.continued_size > self._offset
        if recent.continued_size != self._continued_size:
            self._drop_recent()
            self._continued_size = recent.continued_size
        if recent.offset == self._recent_offset:
            self._recent_offset += self._add(recent.data, is_recent=True)
            self._after_adding()
            yield

    def _read_recent(self, path: Path) -> _Recent | None:
        try:
            with open(journal.recent_path(path), "rb", buffering=0) as file:
                start = file.read(_START_BYTES)
                bodies = framing.blocks(start).bodies
                if not bodies or len(bodies[0]) != framing.OFFSET.size:
                    self.damaged |= len(start) == _START_BYTES and any(start)
                    return None
                continued_size = framing.OFFSET.unpack(bodies[0])[1]
                offset = _START_BYTES
                if continued_size == self._continued_size:
                    offset = self._recent_offset
                file.seek(offset)
                data = file.read()
                file.seek(0)
                if file.read(_START_BYTES) != start:  # It was merged meanwhile.
                    return None
        except OSError:  # On NFS, one that has just been removed is "stale".
            return None
        return _Recent(continued_size, offset, data)

    def _add_chunk(self, data: bytes, path: Path) -> None:
        self._offset += len(data)
        data = self._partial_block + data
        used_bytes = self._add(data, on_disk=(path, self._offset - len(data)))
        self._partial_block = data[used_bytes:][-LARGEST_BLOCK_BYTES:]
        self.check_version(path)
        self._after_adding()

    def check_version(self, path: Path) -> None:
        version = self.last("header").get("version", journal.VERSION)
        if not isinstance(version, int) or version > journal.VERSION:
            raise UnreadableError(
                f"{path}: recorded by a newer whyidle (format {version}); upgrade"
            )

    def _drop_recent(self) -> None:
        """Forget the recent file's blocks, which the journal now has."""
        for key, count in self._recent_counts.items():
            lists: dict[Any, list[bytes]] = self._notes if isinstance(key, bytes) else self._tables
            del lists[key][-count:]
            if not lists[key]:
                del lists[key]
        self._recent_counts.clear()
        self._recent_offset = _START_BYTES

    def add(self, data: bytes) -> int:
        """Add the whole blocks in `data`, and return their size. The rest is an unfinished one."""
        used_bytes = self._add(data)
        self._after_adding()
        return used_bytes

    def _after_adding(self) -> None:
        """A subclass may drop old blocks here."""

    def _add(
        self, data: bytes, on_disk: tuple[Path, int] | None = None, is_recent: bool = False
    ) -> int:
        bodies, ends, is_damaged = framing.blocks(data)
        self.damaged |= is_damaged
        self._added_bytes += len(data)
        named = defaultdict(list)
        by_prefix = defaultdict(list)
        for body, end in zip(bodies, ends, strict=True):
            kind = body[0]
            if kind == framing.NOTE:
                named[framing.name_of(body)].append(body)
                continue
            if kind not in _SMALL_TABLES or len(body) <= framing.TABLE.size:
                if not _is_a_merged_block(body):
                    self.damaged = True
                    continue
                if on_disk and on_disk[1] + end > IN_MEMORY_BYTES:
                    body = _left_on_disk(body, on_disk[0], on_disk[1] + end)
                if kind not in _MERGED_TABLES:
                    named[notes.merged_name(body)].append(body)
                    continue
            by_prefix[body[1 : framing.KIND_AND_THREAD_BYTES], kind & framing.KIND_MASK].append(
                body
            )
        for (thread, kind), its_bodies in by_prefix.items():
            key = int.from_bytes(thread, "little"), kind
            if kind == framing.MARKS:
                self._check_mark_count(key[0], its_bodies)
            self._tables[key] += its_bodies
            if is_recent:
                self._recent_counts[key] += len(its_bodies)
        for name, its_bodies in named.items():
            self._notes[name] += its_bodies
            if is_recent:
                self._recent_counts[name] += len(its_bodies)
        return max(ends[-1:], default=0)

    def _check_mark_count(self, thread: int, bodies: list[bytes]) -> None:
        count = max(self._mark_counts.get(thread, 0), *map(tables.first_row_of, bodies))
        self._mark_counts[thread] = count
        if sum(self._mark_counts.values()) > MAX_LOST_MARKS + _MARKS_A_BYTE * self._added_bytes:
            raise tables.malformed()


def has_ended_since(file: BinaryIO, offset: int) -> bool:
    """Return whether a journal has its exit note past that offset. That ends the last merge."""
    size = os.fstat(file.fileno()).st_size
    if size <= offset:
        return False
    file.seek(max(offset, size - EXIT_WITHIN_BYTES))
    bodies = framing.blocks(file.read(EXIT_WITHIN_BYTES)).bodies
    return any(body[0] == framing.NOTE and framing.name_of(body) == b"exit" for body in bodies)


def _is_a_merged_block(body: bytes) -> bool:
    """Return whether a body has the head of one, and claims no more rows than it can hold."""
    if body[0] in (framing.MERGED_NOTES, framing.READINGS):
        return len(body) > framing.NOTES.size
    if body[0] not in _MERGED_TABLES or len(body) <= framing.MERGED_TABLE.size:
        return False
    row_bytes = 8 * framing.COLUMNS[body[0] & framing.KIND_MASK]
    most_bytes = min(framing.MAX_TABLE_RATIO * len(body), tables.MAX_INFLATED_BYTES)
    return 0 < tables.row_count(body) * row_bytes <= most_bytes


def _left_on_disk(body: bytes, path: Path, end: int) -> bytes:
    head = tables.OnDisk(body[:HEAD_BYTES])
    head.path = os.path.abspath(path)
    head.offset = end - len(body)
    head.length = len(body)
    return head
