"""How long a log may be, and the reading of one within that."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from whyidle.readers.logs.lines import WholeLines
from whyidle.readers.stream import STANDARD_INPUT, InputFile, OverTheLimit, open_input


class Limits(NamedTuple):
    """The most that is read of one kind of text."""

    what: str
    size_bytes: int
    line_count: int


# At one poll a second on 8 GPUs, a month of nvidia-smi's CSV is about 2.4 GiB in 21 million lines.
# A week of its table is as large, in about 35 million.
LOG = Limits("a log", 4 << 30, 40_000_000)
# Every 15 s on 8 GPUs, W&B writes about 1.2 GiB in a month. MLflow has a line for each value.
EXPORT = Limits("a tracker's export", 2 << 30, 10_000_000)
# A day of vLLM's pages, every five seconds, is about 1 GiB in 10 million lines.
METRICS = Limits("a server's metrics", 1 << 30, 20_000_000)


def whole_lines_of(file: InputFile, limits: Limits) -> Iterator[tuple[bytes, bool]]:
    """Yield the text in pieces, each with whether it is what follows the last newline.

    A file that seems to be over a limit is first counted through, which is far faster than reading.
    """
    whole_lines = WholeLines()
    can_count = file.path != STANDARD_INPUT and file.path.is_file()
    for chunk, used_share in _within(file, limits):
        if can_count and used_share > file.read_share:
            can_count = False
            with open_input(file.path) as opened:
                for _ in _within(InputFile(file.path, opened, None), limits):
                    pass
        yield whole_lines.ended_by(chunk), False
    yield whole_lines.rest, True


def _count(chunk: bytes, byte: bytes) -> int:
    if byte not in chunk:
        return 0
    return int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord(byte)))


def _within(file: InputFile, limits: Limits) -> Iterator[tuple[bytes, float]]:
    """Yield each chunk, with the share of the nearer limit that has been used."""
    line_count = 0
    size_bytes = 0
    for chunk in file.chunks(limits.what, limits.size_bytes):
        line_count += max(_count(chunk, b"\n"), _count(chunk, b"\r"))
        size_bytes += len(chunk)
        if line_count > limits.line_count:
            limit = f"{limits.line_count:,} lines for {limits.what}"
            raise OverTheLimit(f"{file.path}: over the limit of {limit}")
        yield chunk, max(line_count / limits.line_count, size_bytes / limits.size_bytes)
