"""Quantities as people read them."""

from __future__ import annotations

import math
import signal
from collections.abc import Iterable, Sequence

MAX_RANK_RANGES = 4
GIB = 1 << 30
_SI_PREFIXES = ("", "k", "M", "G", "T", "P", "E")


def number(value: float) -> str:
    """Return about three significant digits, and never an exponent."""
    if value >= 99.95:
        return f"{value:,.0f}"
    if value >= 1:
        return f"{value:.1f}"
    return f"{value:.2f}"


def milliseconds(time_ms: float) -> str:
    return f"{number(time_ms)} ms"


def microseconds(time_us: float) -> str:
    if time_us < 100:
        return f"{number(time_us)} us"
    return milliseconds(time_us / 1000)


def duration(time_s: float) -> str:
    if time_s < 100:
        return f"{time_s:.1f} s"
    minutes, seconds = divmod(round(time_s), 60)
    if minutes < 60:
        return f"{minutes} min {seconds} s"
    return f"{minutes // 60} h {minutes % 60} min"


def elapsed(time_us: float) -> str:
    """Return a time of any length, from microseconds to hours."""
    if time_us >= 1e7:
        return duration(time_us / 1e6)
    return microseconds(time_us)


def size(size_bytes: float) -> str:
    mib = size_bytes / (1 << 20)
    if mib < 1000:
        return f"{number(mib)} MiB"
    return f"{number(mib / 1024)} GiB"


def money(amount: float) -> str:
    """Return the amount to the cent, or a small one to two significant digits."""
    decimals = 2
    if 1e-9 < amount < 0.1:
        decimals = 1 - math.floor(math.log10(amount))
    return f"{amount:,.{decimals}f}"


def count(how_many: int, noun: str) -> str:
    if how_many == 1:
        return f"1 {noun}"
    return f"{how_many:,} {noun}s"


def cores_text(cores: float) -> str:
    """Return a phrase such as "1 core" or "2.5 cores". A quota need not be a whole number."""
    if cores == 1:
        return "1 core"
    return f"{round(cores, 2):g} cores"


def phase_label(phase: str, is_short: bool = False) -> str:
    """Return a phase's name as people read it. JSON and metrics keep the name itself."""
    if phase != "residual":
        return phase
    if is_short:
        return "other"
    return "other host work"


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def ranks(numbers: Iterable[int]) -> str:
    """Return a phrase such as "rank 3" or "ranks 0, 8-15 and 40 more"."""
    distinct = sorted(set(numbers))
    if len(distinct) == 1:
        return f"rank {distinct[0]}"
    ranges: list[list[int]] = []
    for rank in distinct:
        if not ranges or rank > ranges[-1][-1] + 1:
            ranges.append([])
        ranges[-1].append(rank)
    text = "ranks " + ", ".join(map(_rank_range, ranges[:MAX_RANK_RANGES]))
    unlisted = sum(map(len, ranges[MAX_RANK_RANGES:]))
    if unlisted:
        text += f" and {unlisted:,} more"
    return text


def _rank_range(consecutive: list[int]) -> str:
    if len(consecutive) == 1:
        return str(consecutive[0])
    return f"{consecutive[0]}-{consecutive[-1]}"


def flops_text(flops: float) -> str:
    """Return a count such as "8.98 TFLOP", to three digits."""
    for prefix in _SI_PREFIXES:
        if flops < 999.5 or prefix == _SI_PREFIXES[-1]:
            break
        flops /= 1000
    return f"{flops:.3g} {prefix}FLOP"


def rate_text(tflops_per_s: float) -> str:
    if 1 <= tflops_per_s < 1e4:  # Cards' peaks are known in this unit.
        return f"{number(tflops_per_s)} TFLOP/s"
    return f"{flops_text(tflops_per_s * 1e12)}/s"


def percent_text(pct: float) -> str:
    if pct >= 9.95:
        return f"{pct:.0f}%"
    return f"{number(pct)}%"


def first_few(names: Sequence[str], most: int) -> str:
    """Return a phrase such as "a, b and 3 more"."""
    text = ", ".join(names[:most])
    if len(names) > most:
        text += f" and {len(names) - most:,} more"
    return text


def memory_text(used_bytes: float, total_bytes: float) -> str:
    return f"{used_bytes / GIB:.1f}/{total_bytes / GIB:.0f} GiB"
