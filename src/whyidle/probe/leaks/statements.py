"""Lists the statements in one of the user's files that store, add to or index an object."""

from __future__ import annotations

import ast
import linecache
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

MAX_SOURCE_BYTES = 300_000  # A policy: parsing this much takes a tenth of a second.
_ADDING_METHODS = {
    *("append", "appendleft", "extend", "insert", "add", "update", "setdefault"),
    *("put", "put_nowait", "push"),
}
_LOOPS = (ast.For, ast.While, ast.ListComp)
Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Action(Enum):
    """What a statement does with an object."""

    ADDS = auto()  # x.append(y), x[key] = y
    ACCUMULATES = auto()  # x += y, x = f(x)
    ASSIGNS = auto()  # x = y
    INDEXES = auto()  # x[key]
    CALLS = auto()  # x(y)


@dataclass(frozen=True)
class Context:
    """The definitions and loops around a statement, outermost first."""

    functions: tuple[Function, ...] = ()
    class_name: str | None = None  # Of the outermost method among those functions.
    self_name: str | None = None
    loops: tuple[range, ...] = ()  # Their lines, within the innermost function.


@dataclass(frozen=True)
class Statement:
    """One thing that a line does with the object that `target` stands for."""

    path: str
    line: int
    action: Action
    target: ast.expr
    context: Context


def read_source(path: str, started_unix_s: float) -> str:
    """Return a file's text, or nothing if it may have changed since the job loaded it."""
    try:
        status = os.stat(path)
        if status.st_mtime > started_unix_s or status.st_size > MAX_SOURCE_BYTES:
            return ""
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read()
    except OSError:
        cell = linecache.cache.get(path, ())  # A notebook keeps its cells there.
        if len(cell) < 3:
            return ""
        return "".join(cell[2])


def statements_in(path: str, source: str) -> list[Statement]:
    try:
        # Without its escapes, since the parser would warn of a bad one for a second time.
        tree = ast.parse(re.sub(r"\\.", "__", source))
        return list(_statements_under(tree, path, Context()))
    except (SyntaxError, ValueError, RecursionError):
        return []


def _statements_under(parent: ast.AST, path: str, context: Context) -> Iterator[Statement]:
    for node in ast.iter_child_nodes(parent):
        for action, target in _actions_of(node):
            yield Statement(path, target.lineno, action, target, context)
        yield from _statements_under(node, path, _context_inside(node, parent, context))


def _context_inside(node: ast.AST, parent: ast.AST, outer: Context) -> Context:
    if isinstance(node, _LOOPS):
        lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
        return Context(outer.functions, outer.class_name, outer.self_name, (*outer.loops, lines))
    if not isinstance(node, Function):
        return outer
    functions = (*outer.functions, node)
    if isinstance(parent, ast.ClassDef) and node.args.args:
        return Context(functions, parent.name, node.args.args[0].arg)
    return Context(functions, outer.class_name, outer.self_name)


def _actions_of(node: ast.AST) -> Iterator[tuple[Action, ast.expr]]:
    if isinstance(node, ast.Call):
        yield Action.CALLS, node.func
        if isinstance(node.func, ast.Attribute) and node.func.attr in _ADDING_METHODS:
            yield Action.ADDS, node.func.value
    elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        yield Action.ADDS, node.value
    elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
        yield Action.INDEXES, node.value
    elif isinstance(node, ast.AugAssign):
        yield Action.ACCUMULATES, node.target
    elif isinstance(node, ast.AnnAssign) and node.value:
        yield from _assignments([node.target], node.value)
    elif isinstance(node, ast.Assign):
        yield from _assignments(node.targets, node.value)


def _assignments(targets: list[ast.expr], value: ast.expr) -> Iterator[tuple[Action, ast.expr]]:
    for target in targets:
        if isinstance(target, ast.Tuple):
            yield from _assignments(target.elts, value)
            continue
        name = dotted(target)
        parts = (part for part in ast.walk(value) if isinstance(part, ast.expr))
        if name and any(dotted(part) == name for part in parts):
            yield Action.ACCUMULATES, target
        else:
            yield Action.ASSIGNS, target


def container_and_key(expression: ast.expr) -> tuple[ast.expr, ast.expr] | None:
    """Return `x` and `key` of `x[key]`, `x.get(key)` or `x.setdefault(key, y)`."""
    if isinstance(expression, ast.Subscript):
        return expression.value, expression.slice
    if isinstance(expression, ast.Call) and expression.args:
        method = expression.func
        if isinstance(method, ast.Attribute) and method.attr in ("get", "setdefault"):
            return method.value, expression.args[0]
    return None


def dotted(expression: ast.expr) -> str | None:
    """Return an expression such as `self.history[...]` without its keys, or None for any other."""
    if isinstance(expression, ast.Name):
        return expression.id
    if isinstance(expression, ast.Attribute):
        owner = dotted(expression.value)
        return owner and f"{owner}.{expression.attr}"
    item = container_and_key(expression)
    owner = item and dotted(item[0])
    if owner:
        return f"{owner}[...]"
    return None


def variables_of(function: Function) -> set[str]:
    """Return the names that a function binds itself."""
    bound = set()
    declared = set()
    for node in ast.walk(function):
        if isinstance(node, ast.arg):
            bound.add(node.arg)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            bound.add(node.id)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            declared.update(node.names)
    return bound - declared


def first_line_of(function: Function) -> int:
    """Return the line that a function's code object starts at, which is its first decorator's."""
    decorators = getattr(function, "decorator_list", [])
    return min(node.lineno for node in (function, *decorators))
