"""The first fix that whyidle advises for each program, as a flag or an edit of one line."""

import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Edit:
    """A substitution in one line of a file, whose number holds at the pinned commit."""

    file: str
    line: int
    pattern: str
    replacement: str


@dataclass(frozen=True)
class Fix:
    """How to follow one piece of advice. `{0}` stands for what its first group matched."""

    advice: str  # A pattern that the verdict's fix must start with.
    label: str
    arguments: str = ""
    edits: tuple[Edit, ...] = ()

    def apply(self, folder: Path, values: tuple[str, ...]) -> None:
        for edit in self.edits:
            path = folder / edit.file
            lines = path.read_text().splitlines(keepends=True)
            replacement = edit.replacement.format(*values)
            lines[edit.line - 1], count = re.subn(edit.pattern, replacement, lines[edit.line - 1])
            if count != 1:
                raise ValueError(f"{edit.file}:{edit.line} does not match {edit.pattern} once")
            path.write_text("".join(lines))


FIXES: dict[str, tuple[Fix, ...]] = {}


def find_fix(program: str, advice: str) -> tuple[Fix, tuple[str, ...]] | None:
    """Return the fix that follows this advice, and the values that the advice gives it."""
    for fix in FIXES.get(program, ()):
        match = re.match(fix.advice, advice)
        if match:
            return fix, match.groups()
    return None
