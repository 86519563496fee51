"""Walks from the job's variables to the objects that they keep, nearest first."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FunctionType, GeneratorType, ModuleType
from typing import Any

from whyidle.probe.leaks import objects, sizes
from whyidle.probe.leaks.objects import is_a
from whyidle.probe.stacks import frames

# Policies. A model with a thousand modules is about 10,000 objects.
MAX_OBJECTS = 40_000
MAX_DEPTH = 10
SMALL_CONTAINER_ITEMS = 64  # All items of a container up to this size are visited,
ITEMS_OF_A_LARGE_ONE = 2  # and of a larger one only so many, which stand for all.
ITEM = "[...]"

_thread_time = time.thread_time  # The job may mock it.


def time_limit(limit_s: float) -> Callable[[], bool]:
    """Return a function that says whether this thread has worked for that long since."""
    deadline_s = _thread_time() + limit_s
    return lambda: _thread_time() > deadline_s


@dataclass(slots=True, eq=False, repr=False)
class Place:
    """An object, and the shortest way to it from a variable."""

    value: Any
    name: str  # A variable's, an attribute's, or ITEM.
    key: int  # A hash of the whole way, which is the same in the next walk.
    owner: Place | None = None
    depth: int = 0
    copies: float = 1  # How many like it it stands for.

    @property
    def path(self) -> str:
        if self.owner is None:
            return self.name
        if self.name == ITEM:
            return self.owner.path + ITEM
        return f"{self.owner.path}.{self.name}"


@dataclass(eq=False, repr=False)
class Scope:
    """The variables of one function or module. `line` is where it is running, if it is."""

    code: CodeType
    variables: dict[str, Any]
    line: int | None = None


class Walk:
    """The objects that a job can reach. It keeps them alive, so it must not be stored."""

    def __init__(self, dataset: object, is_late: Callable[[], bool]) -> None:
        self.places: list[Place] = []
        self.scopes: list[Scope] = []  # Only the user's.
        self.globals_by_file: dict[str, dict[str, Any]] = {}
        self._seen: set[int] = set()
        self._is_late = is_late
        running = [
            Scope(frame.f_code, objects.locals_of(frame), line)
            for frame, line in frames.callers()
            if not (frames.library_of(frame.f_code.co_filename) or "").startswith("whyidle")
        ]
        self._find_globals()
        self.scopes += [each for each in running if objects.is_the_users(each.code.co_filename)]

        self._visit([("dataset", "", dataset)])
        self.in_dataset_count = len(self.places)
        roots = _roots_in(self.scopes)
        for path, namespace in self.globals_by_file.items():
            roots += [(name, path, value) for name, value in namespace.items()]
        self._visit(roots)
        # In `Trainer().fit(Model())`, only the library has a variable for the user's objects.
        self._visit([root for root in _roots_in(running) if objects.users_file_of(type(root[2]))])

    def _find_globals(self) -> None:
        for frame, _ in frames.callers():
            path = frame.f_code.co_filename
            if objects.is_the_users(path):
                self.globals_by_file[path] = objects.named(frame.f_globals)
        for module in list(sys.modules.values()):
            if type(module) is ModuleType:
                file = objects.users_file_of(module)
                if file:
                    self.globals_by_file.setdefault(file, objects.named(vars(module)))

    def _visit(self, roots: list[tuple[str, str, Any]]) -> None:
        index = len(self.places)
        for name, scope_name, value in roots:
            self._add(Place(value, name, hash((name, scope_name))))
        while index < len(self.places) < MAX_OBJECTS and not self._is_late():
            if self.places[index].depth < MAX_DEPTH:
                self._open(self.places[index])
            index += 1

    def _add(self, place: Place) -> None:
        value = place.value
        if value is None or id(value) in self._seen or is_a(value, (str, bytes, int, float)):
            return
        if (type(value) is dict or type(value) is list or type(value) is set) and not value:
            return  # Each module has a dozen of these.
        self._seen.add(id(value))
        self.places.append(place)

    def _open(self, owner: Place) -> None:
        value = owner.value
        if sizes.is_a_tensor(value):
            return
        depth = owner.depth + 1
        attributes = objects.attributes_of(value)
        self._note_scope(value, attributes)
        for name, part in attributes.items():
            self._add(Place(part, name, hash((owner.key, name)), owner, depth, owner.copies))
        if attributes:
            self._add(Place(type(value), "__class__", hash((owner.key, "class")), owner, depth))
        length = objects.length_of(value)
        visited = length
        copies = owner.copies
        if length > SMALL_CONTAINER_ITEMS:
            visited = ITEMS_OF_A_LARGE_ONE
            copies *= length
        for index, (_, item) in enumerate(reversed(objects.last_items(value, visited))):
            self._add(Place(item, ITEM, hash((owner.key, index)), owner, depth, copies))

    def _note_scope(self, value: Any, variables: dict[str, Any]) -> None:
        if type(value) is GeneratorType and objects.is_the_users(value.gi_code.co_filename):
            self.scopes.append(Scope(value.gi_code, variables))
        if type(value) is FunctionType and objects.is_the_users(value.__code__.co_filename):
            self.scopes.append(Scope(value.__code__, variables))
            # A notebook's cells are files with no module.
            path = value.__code__.co_filename
            if path not in self.globals_by_file:
                self.globals_by_file[path] = objects.named(value.__globals__)


def _roots_in(scopes: list[Scope]) -> list[tuple[str, str, Any]]:
    """Return each variable's name, its function's and its value. Outer ones change least."""
    return [
        (name, scope.code.co_name, value)
        for scope in reversed(scopes)
        for name, value in scope.variables.items()
    ]
