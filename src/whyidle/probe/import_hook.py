"""Runs a callback just after a module is imported, without importing it."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(
    name: str, then: Callable[[float | None], None], before: Callable[[], None] | None = None
) -> None:
    """Call `then` with the seconds that the import took, or now with None if it has happened.

    `before` is called as the import begins.
    """
    if name in sys.modules:
        then(None)
    else:
        sys.meta_path.insert(0, _Watcher(name, then, before))


class _Watcher:
    """A meta path finder that lets the others find one module, and wraps its loader."""

    def __init__(
        self, name: str, then: Callable[[float | None], None], before: Callable[[], None] | None
    ) -> None:
        self._name = name
        self._then = then
        self._before = before
        self._searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Other import hooks may ask every finder in turn, this one included.
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            for finder in sys.meta_path:
                if not hasattr(finder, "find_spec"):
                    continue
                spec = finder.find_spec(name, path, target)
                if spec is not None:
                    if hasattr(spec.loader, "exec_module") and hasattr(spec.loader, "__dict__"):
                        self._wrap_loader(spec.loader)
                    return spec
            return None
        finally:
            self._searching = False

    def _wrap_loader(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            if self._before and module.__name__ == self._name:
                self._before()
            started_s = time.perf_counter()
            execute(module)
            if module.__name__ == self._name and self in sys.meta_path:
                # A new list, since another thread may be walking the old one.
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
                self._then(time.perf_counter() - started_s)

        loader.exec_module = exec_module
