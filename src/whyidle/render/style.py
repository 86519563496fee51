"""What a terminal can show, and how text is made safe for it."""

from __future__ import annotations

import os
import re
import textwrap
from dataclasses import dataclass
from typing import TextIO

from whyidle.escaping import printable
from whyidle.model.kinds import kind_named

WIDTH, BAR_WIDTH = 80, 44

_BEFORE_A_UNIT = re.compile(r"(?<=\d) (?=(us|ms|s|min|h|MiB|GiB|GB/s)\b)")
_GLUE = "\0"  # A space that lines do not break at. Printable text holds none.
# Those of phases are the nearest to the page's.
_PHASES = {"input": 214, "h2d": 175, "forward": 74, "backward": 31, "optimizer": 36}
_PHASES |= {"collective": 184, "residual": 166}
_COLOURS = {"critical": "1;31", "warning": "1;33", "info": "1;32", "name": "1", "quiet": "2"}
_COLOURS |= {phase: f"38;5;{number}" for phase, number in _PHASES.items()}


@dataclass(frozen=True)
class Style:
    colour: bool = False
    block: str = "█"

    @classmethod
    def of(cls, stream: TextIO) -> Style:
        colour = stream.isatty() and not os.environ.get("NO_COLOR")
        unicode = "utf" in (stream.encoding or "").lower()
        return cls(colour and os.environ.get("TERM") != "dumb", "█" if unicode else "#")

    def paint(self, text: str, role: str) -> str:
        return f"\x1b[{_COLOURS[role]}m{text}\x1b[0m" if self.colour else text

    def bar(self, share: float, width: int) -> str:
        return (self.block * round(min(max(share, 0), 1) * width)).ljust(width)

    def phase_row(self, name: str, time: str, share: float) -> str:
        return f"  {name:<11}{time:>11} {share:>4.0%}  {self.bar(share, BAR_WIDTH)}".rstrip()


def title(kind: str) -> str:
    return printable(kind_named(kind).title)


def paragraph(label: str, text: str, width: int = WIDTH) -> list[str]:
    lines = textwrap.wrap(
        _BEFORE_A_UNIT.sub(_GLUE, printable(text)),
        max(width, len(label) + 1),
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_on_hyphens=False,
    )
    return [line.replace(_GLUE, " ") for line in lines]
