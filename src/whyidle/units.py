"""Quantities as people read them."""

from __future__ import annotations

import math
import signal
from collections.abc import Iterable

MOST_STRETCHES = 4
GIB = 1 << 30


def number(value: float) -> str:
    """About three significant digits, and never an exponent."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def milliseconds(time_ms: float) -> str:
    return f"{number(time_ms)} ms"


def microseconds(time_us: float) -> str:
    return f"{number(time_us)} us" if time_us < 100 else milliseconds(time_us / 1000)


def duration(time_s: float) -> str:
    if time_s < 100:
        return f"{time_s:.1f} s"
    minutes, seconds = divmod(round(time_s), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def size(size_bytes: float) -> str:
    mib = size_bytes / (1 << 20)
    return f"{number(mib)} MiB" if mib < 1000 else f"{number(mib / 1024)} GiB"


def money(amount: float) -> str:
    """Cents, or two significant digits of less."""
    decimals = 1 - math.floor(math.log10(amount)) if 1e-9 < amount < 0.1 else 2
    return f"{amount:,.{decimals}f}"


def count(how_many: int, noun: str) -> str:
    return f"{how_many:,} {noun}{'' if how_many == 1 else 's'}"


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def ranks(numbers: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 0, 8-15 and 40 more"."""
    stretches: list[list[int]] = []
    for rank in sorted(set(numbers)):
        if not stretches or rank > stretches[-1][-1] + 1:
            stretches.append([])
        stretches[-1].append(rank)
    shown, more = stretches[:MOST_STRETCHES], sum(map(len, stretches[MOST_STRETCHES:]))
    text = ", ".join(f"{its[0]}-{its[-1]}" if len(its) > 1 else str(its[0]) for its in shown)
    noun = "rank" if sum(map(len, stretches)) == 1 else "ranks"
    return f"{noun} {text}" + (f" and {more:,} more" if more else "")
