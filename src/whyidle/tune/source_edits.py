"""Makes small edits to a Python file's text, and leaves all the rest of it as it is."""

from __future__ import annotations

import ast
import contextlib
import difflib
import io
import itertools
import re
import tokenize
from pathlib import Path
from typing import NamedTuple, TypeVar

Node = TypeVar("Node", bound=ast.expr | ast.stmt)
_Positioned = ast.expr | ast.stmt | ast.keyword

_IMPORTABLE = ("gc", "torch")  # The modules that an inserted statement may need.
_NO_NEWLINE = "\n\\ No newline at end of file\n"
_BYTE_ORDER_MARK = "\ufeff"


class _Edit(NamedTuple):
    """New text for the characters from `start` up to `stop`."""

    start: int
    stop: int
    text: str


class Source:
    """A parsed file, and the edits to it so far. If it cannot be read or parsed, it is empty."""

    def __init__(self, path: str) -> None:
        self._text = ""
        self._tree = ast.Module([], [])
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            self._text, self._tree = _read_and_parse(path)
        self._lines = _split_lines(self._text)
        self._line_starts = [0, *itertools.accumulate(map(len, self._lines))]
        self._newline = "\r\n" if "\r\n" in self._text else "\n"
        self._edits: set[_Edit] = set()
        self.overridden: list[ast.expr] = []  # Replaced expressions, such as args.workers.

    def nodes(self, kind: type[Node], line: int | None = None) -> list[Node]:
        """Return the nodes of this kind, outermost first: all, or those that cover the line."""
        nodes = (node for node in ast.walk(self._tree) if isinstance(node, kind))
        return [node for node in nodes if line is None or _covers(node, line)]

    def outermost(self, kinds: tuple[type[ast.stmt], ...], line: int) -> ast.stmt | None:
        """Return the outermost such statement around the line, within the line's own function."""
        enclosing = self.nodes(ast.stmt, line)
        function_depths = [
            depth for depth, node in enumerate(enclosing) if isinstance(node, ast.FunctionDef)
        ]
        for node in enclosing[max(function_depths, default=0) :]:
            if isinstance(node, kinds) and self._begins_its_line(node):
                return node
        return None

    def assigns(self, statement: ast.stmt, name: str) -> bool:
        """Return whether anything in the statement assigns to this variable or attribute."""
        return any(
            isinstance(getattr(node, "ctx", None), ast.Store) and ast.unparse(node) == name
            for node in ast.walk(statement)
        )

    def set_value(self, node: ast.expr, value: object) -> None:
        self._replace(node, repr(value))
        if not isinstance(node, ast.Constant):
            self.overridden.append(node)

    def set_keywords(self, call: ast.Call, values: dict[str, object]) -> None:
        """Change the keyword arguments that the call has, and add the others."""
        given = {keyword.arg: keyword.value for keyword in call.keywords}
        added = []
        for name, value in values.items():
            if name in given:
                self.set_value(given[name], value)
            else:
                added.append(f"{name}={value!r}")
        if not added:
            return
        if None in given:  # **options may hold the same names.
            start, stop = self._span(given[None])
            self._replace(given[None], f"dict({', '.join([self._text[start:stop], *added])})")
        else:
            self._append_arguments(call, added)

    def _append_arguments(self, call: ast.Call, added: list[str]) -> None:
        closing = self._span(call)[1] - 1
        arguments: list[_Positioned] = [*call.args, *call.keywords]
        if not arguments:
            self._insert(closing, ", ".join(added))
            return
        last = max(arguments, key=self._span)
        offset = self._span(last)[1]
        if ")" in re.sub("#.*", "", self._text[offset:closing]):  # It has brackets of its own.
            offset = self._text.rindex(")", offset, closing) + 1
        separator = ", "
        if self._begins_its_line(last) and last.lineno > call.lineno:
            separator = "," + self._newline + self._text_before(last)
        self._insert(offset, "".join(separator + argument for argument in added))

    def remove(self, statement: ast.stmt) -> None:
        """Delete the statement's lines. Leave `pass` if it shares one, or would empty its block."""
        siblings = [other for other in self._block_of(statement) if other is not statement]
        has_siblings = not all(map(self._is_removed, siblings))
        stop = self._span(statement)[1]
        line_end = self._line_starts[statement.end_lineno or 0]
        is_alone = self._begins_its_line(statement) and ";" not in self._text[stop:line_end]
        if has_siblings and is_alone:
            self._edits.add(_Edit(self._line_start(statement), line_end, ""))
        else:
            self._replace(statement, "pass")

    def _block_of(self, statement: ast.stmt) -> list[ast.stmt]:
        fields = (field for node in ast.walk(self._tree) for _, field in ast.iter_fields(node))
        return next(field for field in fields if isinstance(field, list) and statement in field)

    def _is_removed(self, statement: ast.stmt) -> bool:
        start = self._line_start(statement)
        return any(edit.start == start and not edit.text for edit in self._edits)

    def insert_before(self, statement: ast.stmt, lines: list[str]) -> None:
        """Insert the lines at the statement's indentation, and import the modules they use."""
        text = "".join(self._text_before(statement) + line + self._newline for line in lines)
        self._insert(self._line_start(statement), text)
        for module in _IMPORTABLE:
            if any(re.search(rf"\b{module}\.", line) for line in lines):
                self._ensure_import(module, statement)

    def _ensure_import(self, module: str, needed_at: ast.stmt) -> None:
        """Import the module at the top level, unless the file already does.

        An import inside a function would make the name local from the function's first line.
        """
        body = [node for node in self._tree.body if node.lineno <= needed_at.lineno]
        imports = [node for node in body if isinstance(node, ast.Import | ast.ImportFrom)]
        if any(_binds_module(node, module) for node in imports):
            return
        offset = 0
        if imports:
            offset = self._line_starts[imports[-1].end_lineno or 0]
        self._insert(offset, f"import {module}{self._newline}")

    def diff(self, name: str) -> str:
        """Return the edits as a unified diff of the file with this name."""
        text = self._text
        for edit in sorted(self._edits, key=_edit_order, reverse=True):
            text = text[: edit.start] + edit.text + text[edit.stop :]
        lines = difflib.unified_diff(self._lines, _split_lines(text), f"a/{name}", f"b/{name}", n=2)
        return "".join(line if line.endswith("\n") else line + _NO_NEWLINE for line in lines)

    def _replace(self, node: _Positioned, text: str) -> None:
        self._edits.add(_Edit(*self._span(node), text))

    def _insert(self, offset: int, text: str) -> None:
        self._edits.add(_Edit(offset, offset, text))

    def _line_start(self, node: _Positioned) -> int:
        return self._line_starts[node.lineno - 1]

    def _text_before(self, node: _Positioned) -> str:
        """Return the text between the start of the node's line and the node."""
        return self._text[self._line_start(node) : self._span(node)[0]]

    def _begins_its_line(self, node: _Positioned) -> bool:
        return not self._text_before(node).strip()

    def _span(self, node: _Positioned) -> tuple[int, int]:
        stop = self._offset(node.end_lineno or node.lineno, node.end_col_offset or 0)
        return self._offset(node.lineno, node.col_offset), stop

    def _offset(self, line: int, column_bytes: int) -> int:
        """Return the offset in characters of a position that `ast` gives in UTF-8 bytes."""
        text = self._lines[line - 1]
        if text.startswith(_BYTE_ORDER_MARK):  # `ast` does not count it.
            column_bytes += len(_BYTE_ORDER_MARK.encode())
        return self._line_starts[line - 1] + len(text.encode()[:column_bytes].decode())


def _read_and_parse(path: str) -> tuple[str, ast.Module]:
    """Return the file's text, with its byte-order mark if it has one, and its syntax tree."""
    data = Path(path).read_bytes()
    encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
    tree = ast.parse(data)
    return data.decode(encoding.removesuffix("-sig")), tree


def _edit_order(edit: _Edit) -> tuple[int, int, bool, str]:
    """Sort by position. Of two insertions at one place, an import comes first."""
    return edit.start, edit.stop, not edit.text.startswith("import"), edit.text


def _binds_module(node: ast.stmt, module: str) -> bool:
    if not isinstance(node, ast.Import):
        return False
    return any(alias.name.partition(".")[0] == module and not alias.asname for alias in node.names)


def _split_lines(text: str) -> list[str]:
    return list(io.StringIO(text, newline=""))  # Not splitlines(), which breaks at form feeds.


def _covers(node: ast.expr | ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)
