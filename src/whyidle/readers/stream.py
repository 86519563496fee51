"""Streams an input file in chunks, unpacking gzip and converting text to UTF-8."""

from __future__ import annotations

import gzip
import io
import itertools
import os
import stat
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path

from whyidle.errors import UnreadableError
from whyidle.model.gaps import Gap, GapId

Progress = Callable[[Path, float], None]  # Is called with the share of a file that has been read.

CHUNK_BYTES = 1 << 20
LARGEST_BYTES = 64 << 30
# The logs of an idle GPU pack up to about 100 to 1, and gzip can reach 1,000. Data that is packed
# tighter than this is held back from the readers, and refused once there is so much of it.
MOST_PACKING_FACTOR = 200
DENSE_BYTES = 4 << 20

STANDARD_INPUT = Path("<stdin>")

_GZIP_MAGIC = b"\x1f\x8b"


def open_input(path: Path) -> io.BufferedReader:
    if path != STANDARD_INPUT:
        return path.open("rb")
    if sys.stdin is None:
        raise UnreadableError(f"{path}: it is closed")
    return open(sys.stdin.fileno(), "rb", closefd=False)


class OverTheLimit(UnreadableError):
    """A file that no reader may go on with."""


class _Counted:
    """Hands gzip its input in small pieces, so that it is known how little a chunk came from."""

    def __init__(self, file: io.BufferedReader) -> None:
        self.read_bytes = 0
        self.seek = file.seek
        self._file = file

    def read(self, size: int) -> bytes:
        data = self._file.read(min(size, 4096))
        self.read_bytes += len(data)
        return data


class InputFile:
    """A file that is read once, from start to end, so that it may be a pipe.

    Read it either as text, with `head` and `chunks`, or as binary, with `raw_chunks`.
    """

    def __init__(self, path: Path, file: io.BufferedReader, progress: Progress | None) -> None:
        self.path = path
        self.is_gzipped = file.peek(2).startswith(_GZIP_MAGIC)
        self.is_cut_short = False  # Known once all of it has been read.
        self._file = file
        self._progress = progress
        status = os.fstat(file.fileno())
        self._size_bytes = 0
        if stat.S_ISREG(status.st_mode):  # On macOS, a pipe's size is what waits in it.
            self._size_bytes = status.st_size
        self._read_bytes = 0
        self._packed = _Counted(file)
        unpacked = self._unpack()
        if self.is_gzipped:
            unpacked = self._unless_a_bomb(unpacked)
        self.raw_head = next(unpacked, b"")  # The first chunk, not decoded.
        self._raw = itertools.chain([self.raw_head], unpacked)
        self._text = _to_utf_8(self._raw)

    @cached_property
    def head(self) -> bytes:
        """The first chunk of the text, in UTF-8."""
        return next(self._text, b"")

    @property
    def read_share(self) -> float:
        """How much of the file has been read. Of a pipe, that is all that is known of it."""
        if not self._size_bytes:
            return 1.0
        return self._file.tell() / self._size_bytes

    def chunks(self, what: str, largest_bytes: int = LARGEST_BYTES) -> Iterator[bytes]:
        """Yield the whole text in UTF-8. `what` names the format, should the file be too large."""
        return self._limit_size(itertools.chain([self.head], self._text), what, largest_bytes)

    def raw_chunks(self, what: str, largest_bytes: int = LARGEST_BYTES) -> Iterator[bytes]:
        """Yield all of the bytes, unpacked but not decoded."""
        return self._limit_size(self._raw, what, largest_bytes)

    def limit_lines(self, longest_bytes: int) -> None:
        """Refuse the text once one line has gone on for longer than this."""

        def limited(chunks: Iterable[bytes]) -> Iterator[bytes]:
            line_bytes = 0
            for chunk in chunks:
                line_bytes += len(chunk)
                if b"\n" in chunk or b"\r" in chunk or chunk.endswith(b"\0"):  # Or a file's hole.
                    line_bytes = 0
                if line_bytes > longest_bytes:
                    limit = f"{longest_bytes >> 20} MiB"
                    raise OverTheLimit(f"{self.path}: a line is over the limit of {limit}")
                yield chunk

        self._text = limited(self._text)

    def go_on_with(self, text: Iterable[bytes]) -> None:
        """Replace the text by one that is made from its chunks."""
        self._text = _in_full_chunks(text)
        del self.head

    def check_size(self, what: str, largest_bytes: int) -> None:
        """Raise an error if the file, or what has been read of it, is larger."""
        if max(self._read_bytes, self._size_bytes) > largest_bytes:
            raise self.error(f"over the limit of {largest_bytes >> 20:,} MiB for {what}")

    def error(self, cause: str) -> UnreadableError:
        """Return the error to raise, with this file's path in its message."""
        return UnreadableError(f"{self.path}: {cause}")

    def truncation_gap(self) -> Gap:
        """Return the note for the report that the end of this file is missing."""
        return Gap(
            GapId.TRUNCATED_FILE,
            what=f"the rest of {self.path.name}, which is truncated",
            why="The file is cut short. What it holds was read.",
        )

    def _limit_size(
        self, chunks: Iterable[bytes], what: str, largest_bytes: int
    ) -> Iterator[bytes]:
        read_bytes = 0
        for chunk in chunks:
            read_bytes += len(chunk)
            self._read_bytes = read_bytes
            self.check_size(what, largest_bytes)
            yield chunk

    def _unless_a_bomb(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        held: list[bytes] = []
        start = 0
        for chunk in chunks:
            held.append(chunk)
            held_bytes = sum(map(len, held))
            if held_bytes <= MOST_PACKING_FACTOR * (self._packed.read_bytes - start):
                yield from held
                held = []
                start = self._packed.read_bytes
            elif held_bytes > DENSE_BYTES:
                raise OverTheLimit(
                    f"{self.path}: over the limit of {MOST_PACKING_FACTOR} times its size once "
                    "unpacked; if it is a real trace or log, unpack it first"
                )
        yield from held

    def _unpack(self) -> Iterator[bytes]:
        stream: io.BufferedIOBase = self._file
        if self.is_gzipped:
            stream = gzip.GzipFile(fileobj=self._packed)
        pieces: list[bytes] = []
        held_bytes = 0
        is_first = True
        try:
            # Not read(), which drops what it has unpacked when the file turns out to be cut short.
            for piece in iter(lambda: stream.read1(CHUNK_BYTES), b""):
                pieces.append(piece)
                held_bytes += len(piece)
                if held_bytes >= CHUNK_BYTES:
                    yield b"".join(pieces)  # One piece alone is not copied.
                    pieces = []
                    held_bytes = 0
                    is_first = False
                    if self._progress and self._size_bytes:
                        self._progress(self.path, self.read_share)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            if is_first and not (pieces and isinstance(error, EOFError)):
                raise self.error(f"damaged gzip data ({error})") from None
            self.is_cut_short = True
        if pieces:
            yield b"".join(pieces)


def _in_full_chunks(pieces: Iterable[bytes]) -> Iterator[bytes]:
    chunk = bytearray()
    for piece in pieces:
        chunk += piece
        if len(chunk) >= CHUNK_BYTES:
            yield bytes(chunk)
            chunk = bytearray()
    yield bytes(chunk)


def _to_utf_8(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield text as UTF-8. It is read as UTF-8, unless its byte-order mark says UTF-16."""
    import webencodings  # Here, so that running a job does not pay for the import.

    decoder = webencodings.IncrementalDecoder("utf-8", errors="replace")
    follows_ascii = False  # So the text is UTF-8, and no character is half read.
    for chunk in chunks:
        text = chunk
        is_ascii = chunk.isascii()
        if not (follows_ascii and is_ascii):
            text = decoder.decode(chunk).encode()
            follows_ascii = is_ascii and text == chunk != b""
        if text:
            yield text
    if rest := decoder.decode(b"", final=True):
        yield rest.encode()
