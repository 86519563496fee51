"""Reads from a function's bytecode what each statement uses, and where its results go.

A call into C leaves no frame, so only the names on the line say what it was.
"""

from __future__ import annotations

import dis
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from types import CodeType

_ENDINGS = ("STORE_", "POP_TOP", "POP_JUMP", "RETURN_")
_FILLING = {"append", "extend", "copy_"}
_NAMED = {*dis.hasname, *dis.haslocal, *dis.hasfree}


@dataclass
class Statement:
    offset: int
    lines: set[int] = field(default_factory=set)
    uses: list[str] = field(default_factory=list)
    sets: set[str] = field(default_factory=set)


Names = Callable[[Statement], Iterable[str]]


class Listing:
    def __init__(self, code: CodeType) -> None:
        self._statements = [Statement(0)]
        self._indexing: set[int] = set()
        ended = False
        for instruction in dis.get_instructions(code):
            operation, value = instruction.opname, instruction.argval
            if ended and not operation.startswith("STORE_"):
                self._statements.append(Statement(instruction.offset))
            statement, ended = self._statements[-1], operation.startswith(_ENDINGS)
            names = list(value) if type(value) is tuple else [value]
            if instruction.opcode not in _NAMED:
                names = []
            if operation.startswith("STORE_"):
                statement.sets.update(names[:1] if "LOAD" in operation else names)
            else:
                statement.uses += names
            if operation.endswith("_SUBSCR") or instruction.argrepr == "[]":
                self._indexing.add(instruction.offset)
            if operation == "STORE_SUBSCR":
                statement.sets.update(statement.uses[-2:-1])
        self._offsets = [statement.offset for statement in self._statements]
        for start, stop, line in code.co_lines():
            for statement in self._statements[self._index(start) : self._index(stop - 1) + 1]:
                statement.lines.update([line] if line else [])
        for statement in self._statements:
            pairs = zip(statement.uses, statement.uses[1:], strict=False)
            statement.sets.update(name for name, method in pairs if method in _FILLING)

    def _index(self, offset: int) -> int:
        return max(bisect_right(self._offsets, offset) - 1, 0)

    def uses(self, offset: int) -> list[str]:
        """The names in a statement, and "[]" if this very instruction indexes."""
        names = dict.fromkeys(self._statements[self._index(offset)].uses)
        return [*names, "[]"] if offset in self._indexing else [*names]

    def feeds(self, offset: int) -> list[int]:
        """The lines that use what a statement makes, at any remove."""
        return self._reach(offset, attrgetter("uses"), attrgetter("sets"))

    def fed_by(self, offset: int) -> list[int]:
        return self._reach(offset, attrgetter("sets"), attrgetter("uses"))

    def _reach(self, offset: int, entering: Names, leaving: Names) -> list[int]:
        names, lines = set(leaving(self._statements[self._index(offset)])), set[int]()
        for _ in range(2):  # The second time round is another turn of the loop.
            for statement in self._statements:
                if not names.isdisjoint(entering(statement)):
                    names.update(leaving(statement))
                    lines |= statement.lines
        return sorted(lines)


def line_at(code: CodeType, offset: int) -> int:
    lines = (line for start, stop, line in code.co_lines() if start <= offset < stop)
    return next(lines, None) or code.co_firstlineno
