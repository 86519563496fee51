"""A sampled call stack."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Frame:
    """A library's frame has a module, and the user's has a file and a line."""

    function: str
    module: str | None = None
    file: str | None = None
    line: int = 0
    offset: int = 0  # Into the function's bytecode.
    uses: frozenset[str] = frozenset()  # The names in this statement.
    function_uses: frozenset[str] = frozenset()  # Those in its whole function, if that is short.
    feeds: frozenset[int] = frozenset()  # The lines of the function that use its result,
    fed_by: frozenset[int] = frozenset()  # and those whose results it uses.

    @property
    def where(self) -> str | None:
        if self.file is None:
            return None
        return f"{self.file}:{self.line}"


Stack = tuple[Frame, ...]  # Outermost first.
