"""The copies to the device, by the line that takes longest over them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle import marks
from whyidle.analysis.ledger import Ledger
from whyidle.model.run import Process


@dataclass(frozen=True)
class Copies:
    where: str | None
    pinned: bool
    blocking: bool
    count: float  # These three are per step.
    size_kib: float
    time_ms: float


def slowest_copies(ledger: Ledger, process: Process) -> Copies | None:
    timeline = ledger.timeline
    begins = timeline.begins(marks.H2D) & ledger.in_steady & ~ledger.validation
    # Those that a span marks have no line, and older runs have none at all.
    begins &= ~timeline.has(marks.WEIGHTS) & (timeline.key > 0)
    if not begins.any():
        return None
    key = int(np.bincount(timeline.key[begins], ledger.duration_us[begins] + 1).argmax())
    own = begins & (timeline.key == key)
    return Copies(
        where=process.lines.get(key // 4),
        pinned=bool(key & marks.PINNED),
        blocking=bool(key & marks.BLOCKING),
        count=np.count_nonzero(own) / ledger.timed_count,
        size_kib=ledger.mean(timeline.size, own),
        time_ms=ledger.mean_ms(own),
    )
