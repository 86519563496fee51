"""Small edits to a Python file's text, which leave all the rest of it as it is."""

from __future__ import annotations

import ast
import contextlib
import difflib
import io
import itertools
import re
import tokenize
from pathlib import Path
from typing import TypeVar

Node = TypeVar("Node", bound=ast.expr | ast.stmt)
_Placed = ast.expr | ast.stmt | ast.keyword

_MODULES = ("gc", "torch")  # That an inserted statement may need.
_NO_NEWLINE = "\n\\ No newline at end of file\n"


class Source:
    """A file that cannot be read or parsed has no nodes."""

    def __init__(self, path: str) -> None:
        self._text, self._tree = "", ast.Module([], [])
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            data = Path(path).read_bytes()
            encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
            self._tree, self._text = ast.parse(data), data.decode(encoding.removesuffix("-sig"))
        self._lines = _lines_of(self._text)
        self._starts = [0, *itertools.accumulate(map(len, self._lines))]
        self._newline = "\r\n" if "\r\n" in self._text else "\n"
        self._edits: set[tuple[int, int, str]] = set()
        self.overridden: list[ast.expr] = []  # Values that were worked out, such as args.workers.

    def nodes(self, kind: type[Node], line: int | None = None) -> list[Node]:
        found = (node for node in ast.walk(self._tree) if isinstance(node, kind))
        return [node for node in found if line is None or _holds(node, line)]

    def outermost(self, kinds: tuple[type[ast.stmt], ...], line: int) -> ast.stmt | None:
        """Within the line's own function."""
        around = self.nodes(ast.stmt, line)  # Outermost first.
        scopes = [at for at, node in enumerate(around) if isinstance(node, ast.FunctionDef)]
        found = (node for node in around[max(scopes, default=0) :] if isinstance(node, kinds))
        return next((node for node in found if self._indent(node).strip() == ""), None)

    def assigns(self, statement: ast.stmt, name: str) -> bool:
        stored = (n for n in ast.walk(statement) if isinstance(getattr(n, "ctx", 0), ast.Store))
        return any(ast.unparse(node) == name for node in stored)

    def replace(self, node: _Placed, text: str) -> None:
        self._edits.add((*self._span(node), text))

    def set_value(self, node: ast.expr, value: object) -> None:
        self.replace(node, repr(value))
        self.overridden += [] if isinstance(node, ast.Constant) else [node]

    def set_keywords(self, call: ast.Call, values: dict[str, object]) -> None:
        given = {keyword.arg: keyword.value for keyword in call.keywords}
        for name in given.keys() & values.keys():
            self.set_value(given[name], values[str(name)])
        added = [f"{name}={value!r}" for name, value in values.items() if name not in given]
        if not added:
            return
        if None in given:  # **options may hold the same names.
            start, stop = self._span(given[None])
            self.replace(given[None], f"dict({', '.join([self._text[start:stop], *added])})")
            return
        arguments: list[_Placed] = [*call.args, *call.keywords]
        last = max(arguments, key=self._span, default=None)
        closing = self._span(call)[1] - 1
        after = self._span(last)[1] if last else closing
        if ")" in re.sub("#.*", "", self._text[after:closing]):  # It is in brackets of its own.
            after = self._text.rindex(")", after, closing) + 1
        is_on_its_own_line = last and not self._indent(last).strip() and last.lineno > call.lineno
        gap = self._newline + self._indent(last) if last and is_on_its_own_line else " "
        text = "".join(f",{gap}{keyword}" for keyword in added)
        self._edits.add((after, after, text if last else text.lstrip(", ")))

    def remove(self, statement: ast.stmt) -> None:
        blocks = (field for n in ast.walk(self._tree) for _, field in ast.iter_fields(n))
        block = next(its for its in blocks if isinstance(its, list) and statement in its)
        has_siblings = any(its is not statement and not self._is_removed(its) for its in block)
        stop, end = self._span(statement)[1], self._starts[statement.end_lineno or 0]
        is_alone = not self._indent(statement).strip() and ";" not in self._text[stop:end]
        if has_siblings and is_alone:
            self._edits.add((self._starts[statement.lineno - 1], end, ""))
        else:
            self.replace(statement, "pass")

    def _is_removed(self, statement: ast.stmt) -> bool:
        return any(e[0] == self._starts[statement.lineno - 1] and not e[2] for e in self._edits)

    def insert_before(self, statement: ast.stmt, lines: list[str]) -> None:
        at = self._starts[statement.lineno - 1]
        text = "".join(self._indent(statement) + line + self._newline for line in lines)
        self._edits.add((at, at, text))
        for module in _MODULES:
            if any(re.search(rf"\b{module}\.", line) for line in lines):
                self._import(module, statement)

    def _import(self, module: str, user: ast.stmt) -> None:
        """Among the file's imports: one inside a function would hide the name from its start."""
        body = [node for node in self._tree.body if node.lineno <= user.lineno]
        imports = [node for node in body if isinstance(node, ast.Import | ast.ImportFrom)]
        names = (alias for node in imports if isinstance(node, ast.Import) for alias in node.names)
        if not any(its.name.partition(".")[0] == module and not its.asname for its in names):
            at = self._starts[imports[-1].end_lineno or 0] if imports else 0
            self._edits.add((at, at, f"import {module}{self._newline}"))

    def diff(self, name: str) -> str:
        text = self._text
        # Of two insertions at one place, an import ends up first.
        order = sorted(self._edits, key=lambda e: (*e[:2], not e[2].startswith("import"), e[2]))
        for start, stop, new in reversed(order):
            text = text[:start] + new + text[stop:]
        lines = difflib.unified_diff(self._lines, _lines_of(text), f"a/{name}", f"b/{name}", n=2)
        return "".join(line if line.endswith("\n") else line + _NO_NEWLINE for line in lines)

    def _indent(self, node: _Placed) -> str:
        return self._text[self._starts[node.lineno - 1] : self._span(node)[0]]

    def _span(self, node: _Placed) -> tuple[int, int]:
        end = self._offset(node.end_lineno or node.lineno, node.end_col_offset or 0)
        return self._offset(node.lineno, node.col_offset), end

    def _offset(self, line: int, column_bytes: int) -> int:
        text = self._lines[line - 1]
        column_bytes += 3 * text.startswith("\ufeff")
        return self._starts[line - 1] + len(text.encode()[:column_bytes].decode())


def _lines_of(text: str) -> list[str]:
    return list(io.StringIO(text, newline=""))  # Not splitlines(), which breaks at form feeds.


def _holds(node: ast.expr | ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)
