"""Finds the user's lines that act on one object, by looking up the names in their statements."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from whyidle.probe.leaks import objects, statements
from whyidle.probe.leaks.objects import is_a
from whyidle.probe.leaks.statements import Action, Statement
from whyidle.probe.leaks.walk import ITEM, SMALL_CONTAINER_ITEMS, Place, Scope, Walk

MAX_KEYS = 1000  # A policy: a constant key is looked for among this many of a dict's.


@dataclass(frozen=True)
class Lines:
    """The lines that may be to blame, as `file:line`, and the name that they give the object."""

    name: str
    found: tuple[str, ...] = ()


class LineFinder:
    """Matches statements to the objects of one walk."""

    def __init__(self, walk: Walk, started_unix_s: float, is_late: Callable[[], bool]) -> None:
        self._walk = walk
        self._started_unix_s = started_unix_s
        self._is_late = is_late
        self._statements_in = functools.cache(statements.statements_in)
        self._variables_of = functools.cache(statements.variables_of)
        self._running_files = {scope.code.co_filename for scope in walk.scopes if scope.line}
        self._instances_by_class: dict[str, list[Any]] = {}
        for place in walk.places:
            for base in objects.classes_of(type(place.value))[:-1]:
                name = objects.name_of_class(base)
                self._instances_by_class.setdefault(name, []).append(place.value)

    def growing(self, place: Place) -> Lines:
        """Return the lines that add to a container, or accumulate into a tensor."""
        if place.owner and type(place.owner.value) is objects.CACHED_FUNCTION:
            return _decorator_of(place.owner)
        grows = {Action.ADDS, Action.ACCUMULATES}
        if not objects.length_of(place.value):
            grows = {Action.ACCUMULATES}
        found = self._acting_on(place, grows) or self._with_its_name(place, grows)
        # A library's object, such as a metric or a queue, adds to its own lists.
        for owner in _owners_of(place):
            if found or objects.users_file_of(type(owner.value)):
                break
            if is_a(owner.value, tuple):  # An RNN's state.
                found = self._acting_on(owner, {Action.ACCUMULATES})
            elif not objects.length_of(owner.value):
                found = self._acting_on(owner, {Action.ADDS})
                break
        return _lines_of([each for each in found if self._repeats(each)] or found, place)

    def reading_or_building(self, place: Place) -> Lines:
        """Return the line that indexes a container, or else that makes it or its owner."""
        reads = filter(self._repeats, self._acting_on(place, {Action.INDEXES}))
        found = [each for each in reads if _function_name(each) != "__init__"]
        found.sort(key=lambda each: _function_name(each) != "__getitem__")
        if found:
            return _lines_of(found[:1], place)  # Any of them copies it.
        for each in (place, *_owners_of(place)):
            found = self._acting_on(each, {Action.ASSIGNS})
            if found:
                return Lines(place.path, _lines_of(found, place).found)
        return Lines(place.path)

    def _candidates(self, place: Place, actions: set[Action]) -> Iterator[Statement]:
        """Yield such statements from the files that are running or that name the object."""
        name = _last_name(place)
        paths = sorted(self._walk.globals_by_file, key=lambda path: path not in self._running_files)
        for path in paths:
            if self._is_late():
                return
            source = statements.read_source(path, self._started_unix_s)
            if path in self._running_files or name in source:
                yield from (s for s in self._statements_in(path, source) if s.action in actions)

    def _acting_on(self, place: Place, actions: set[Action]) -> list[Statement]:
        return [
            statement
            for statement in self._candidates(place, actions)
            if any(value is place.value for value in self._values(statement.target, statement))
        ]

    def _with_its_name(self, place: Place, actions: set[Action]) -> list[Statement]:
        """Return those that act on an argument, such as `history` or `state.history`, by name."""
        name = _last_name(place) + ITEM * (place.name == ITEM)
        return [
            statement
            for statement in self._candidates(place, actions)
            if (statements.dotted(statement.target) or "").rpartition(".")[2] == name
            and _starts_at_an_argument(statement)
            and not self._values(statement.target, statement)
        ]

    def _repeats(self, statement: Statement) -> bool:
        """Return False for a statement that lies before or after the loop that is running."""
        scopes = self._scopes_of(statement.path, statement.context.functions[-1:])
        lines = [scope.line for scope in scopes if scope.line]
        loops = statement.context.loops
        if not lines or any(line in loop for line in lines for loop in loops):
            return True
        # A function that takes one step runs all of its lines each time.
        in_this_function = (
            other.context.loops
            for other in self._candidates_in(statement.path)
            if other.context.functions == statement.context.functions
        )
        return not any(
            line in loop for loops in in_this_function for loop in loops for line in lines
        )

    def _candidates_in(self, path: str) -> list[Statement]:
        return self._statements_in(path, statements.read_source(path, self._started_unix_s))

    def _scopes_of(self, path: str, functions: tuple[statements.Function, ...]) -> list[Scope]:
        """Return the scopes of these functions, or with none given, of the module."""
        in_file = [scope for scope in self._walk.scopes if scope.code.co_filename == path]
        if not functions:
            return [scope for scope in in_file if scope.code.co_name == "<module>"]
        wanted = {(getattr(f, "name", "<lambda>"), statements.first_line_of(f)) for f in functions}
        return [s for s in in_file if (s.code.co_name, s.code.co_firstlineno) in wanted]

    def _values(self, expression: ast.expr, statement: Statement) -> list[Any]:
        """Return the objects that an expression may stand for."""
        if isinstance(expression, ast.Name):
            return self._values_of_variable(expression.id, statement)
        if isinstance(expression, ast.Attribute):
            owners = self._values(expression.value, statement)
            return [value for owner in owners for value in _attribute(owner, expression.attr)]
        item = statements.container_and_key(expression)
        if item is None:
            return []
        containers = self._values(item[0], statement)
        return [value for container in containers for value in _items(container, item[1])]

    def _values_of_variable(self, name: str, statement: Statement) -> list[Any]:
        context = statement.context
        if name == context.self_name and context.class_name:
            return self._instances_by_class.get(context.class_name, [])[:SMALL_CONTAINER_ITEMS]
        for depth in reversed(range(len(context.functions))):
            if name in self._variables_of(context.functions[depth]):
                scopes = self._scopes_of(statement.path, context.functions[depth:])
                return [scope.variables[name] for scope in scopes if name in scope.variables]
        return [self._walk.globals_by_file[statement.path].get(name)]


def _attribute(owner: object, name: str) -> list[Any]:
    attributes = objects.attributes_of(owner)
    if is_a(attributes.get("_modules"), dict):  # Where a module keeps its submodules and buffers.
        for store in ("_modules", "_buffers"):
            attributes.update(
                objects.named(dict(objects.last_items(attributes.get(store), MAX_KEYS)))
            )
    if name not in attributes:
        attributes = objects.attributes_of(type(owner))
    return [value for key, value in attributes.items() if key == name]


def _items(container: object, key: ast.expr) -> list[Any]:
    if isinstance(key, ast.Constant) and isinstance(key.value, str):
        items = objects.last_items(container, MAX_KEYS)
        return [item for name, item in items if type(name) is str and name == key.value]
    return [item for _, item in objects.last_items(container, SMALL_CONTAINER_ITEMS)]


def _owners_of(place: Place) -> Iterator[Place]:
    while place.owner:
        place = place.owner
        yield place


def _last_name(place: Place) -> str:
    return next(each.name for each in (place, *_owners_of(place)) if each.name != ITEM)


def _function_name(statement: Statement) -> str | None:
    if not statement.context.functions:
        return None
    return getattr(statement.context.functions[-1], "name", None)


def _starts_at_an_argument(statement: Statement) -> bool:
    context = statement.context
    first_name = (statements.dotted(statement.target) or "").replace(ITEM, "").partition(".")[0]
    if not context.functions or first_name == context.self_name:
        return False
    parameters = context.functions[-1].args
    return any(each.arg == first_name for each in (*parameters.args, *parameters.kwonlyargs))


def _decorator_of(cached: Place) -> Lines:
    function = vars(cached.value).get("__wrapped__")
    if type(function) is not FunctionType:
        return Lines(f"{cached.name}()")
    code = function.__code__
    if not objects.is_the_users(code.co_filename):
        return Lines(f"{code.co_name}()")
    return Lines(f"{code.co_name}()", (f"{code.co_filename}:{code.co_firstlineno}",))


def _lines_of(found: list[Statement], place: Place) -> Lines:
    if not found:
        return Lines(place.path)
    lines = tuple(dict.fromkeys(f"{each.path}:{each.line}" for each in found))
    return Lines(statements.dotted(found[0].target) or place.path, lines)
