"""A file's bytes, however it was packed and encoded. It is opened once, so a pipe will do."""

from __future__ import annotations

import codecs
import gzip
import io
import itertools
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from whyidle.errors import UnreadableError
from whyidle.model.gaps import Gap, GapId

Progress = Callable[[Path, float], None]  # Is told the share of a file that has been read.

CHUNK_BYTES = 1 << 20
LARGEST_BYTES = 64 << 30

_GZIP = b"\x1f\x8b"
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


class Source:
    def __init__(self, path: Path, file: io.BufferedReader, progress: Progress | None) -> None:
        self.path = path
        self.is_gzipped = file.peek(2).startswith(_GZIP)
        self.is_cut_short = False  # Known once all of it has been read.
        self._file, self._progress = file, progress
        self._size_bytes = os.fstat(file.fileno()).st_size
        self._rest = _as_utf_8(self._unpacked())
        self.head = next(self._rest, b"")

    def refusal(self, cause: str) -> UnreadableError:
        return UnreadableError(f"{self.path}: {cause}")

    def truncation(self) -> Gap:
        why = "The file is cut short. What it holds was read."
        return Gap(
            GapId.TRUNCATED_FILE, what=f"the rest of {self.path.name}, which is truncated", why=why
        )

    def chunks(self, what: str, largest_bytes: int = LARGEST_BYTES) -> Iterator[bytes]:
        read_bytes = 0
        for chunk in itertools.chain([self.head], self._rest):
            read_bytes += len(chunk)
            if max(read_bytes, self._size_bytes) > largest_bytes:
                raise self.refusal(f"over the limit of {largest_bytes >> 20:,} MiB for {what}")
            yield chunk

    def _unpacked(self) -> Iterator[bytes]:
        stream = gzip.GzipFile(fileobj=self._file) if self.is_gzipped else self._file
        chunk, is_first = bytearray(), True
        try:
            # Not read(), which drops what it has unpacked when the file turns out to be cut short.
            while piece := stream.read1(CHUNK_BYTES):
                chunk += piece
                if len(chunk) >= CHUNK_BYTES:
                    yield bytes(chunk)
                    chunk, is_first = bytearray(), False
                    if self._progress and self._size_bytes:
                        self._progress(self.path, self._file.tell() / self._size_bytes)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            if is_first and not (chunk and isinstance(error, EOFError)):
                raise self.refusal(f"damaged gzip data ({error})") from None
            self.is_cut_short = True
        if chunk:
            yield bytes(chunk)


def _as_utf_8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(chunks, b"")
    everything, encoding = itertools.chain([first], chunks), _encoding_of(first[:64])
    if encoding is None:
        yield from everything
    else:
        yield from (text.encode() for text in codecs.iterdecode(everything, encoding, "replace"))


def _encoding_of(start: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    if len(start) >= 8:
        for high, encoding in ((1, "utf-16-le"), (0, "utf-16-be")):
            if not any(start[high::2]) and all(start[1 - high :: 2]):
                return encoding
    return None
