"""Times the steps of Gymnasium's environments, as whyidle.span("environment") would.

Stack samples cannot: a cheap step is over before the sampler has been given the GIL.
"""

from __future__ import annotations

import functools
import sys
from _thread import get_ident
from typing import Any

from whyidle.journal import marks
from whyidle.probe.guard import Guard
from whyidle.probe.hooks.syncs import line_key
from whyidle.probe.hooks.wrap import is_tracing, never_compile
from whyidle.probe.import_hook import when_imported
from whyidle.probe.recorder import ThreadRecord, recorder

SPAN_NAME = "environment"

# The vector environments, and the wrappers that make() puts around a single one.
_CLASSES = {
    "vector": ("SyncVectorEnv", "AsyncVectorEnv"),
    "wrappers": ("TimeLimit", "OrderEnforcing"),
}

_guard = Guard("the environment's steps")
_stepping: set[int] = set()  # The threads that are in a step. Only the outermost is marked.


def _mark(thread: ThreadRecord, flags: int, line: int) -> bool:
    thread.mark(marks.SPAN, flags, recorder.key_of("span", SPAN_NAME), line)
    return True


def _begin(thread: ThreadRecord) -> bool:
    return _mark(thread, 0, line_key())


def _wrap_step(owner: Any) -> None:
    original = owner.step

    @functools.wraps(original)
    def whyidle_step(*args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return original(*args, **kwargs)
        ident = get_ident()
        # A thread or subprocess that runs no model has no record, and is given none.
        thread = recorder.threads.get(ident)
        if thread is None or ident in _stepping or thread.activity != marks.OTHER:
            return original(*args, **kwargs)
        has_begun = _guard.run(_begin, thread)
        try:
            _stepping.add(ident)
            return original(*args, **kwargs)
        finally:
            _stepping.discard(ident)
            if has_begun:
                _guard.run(_mark, thread, marks.END, 0)

    never_compile(whyidle_step)
    owner.step = whyidle_step


def _hook(package: Any) -> None:
    for module, names in _CLASSES.items():
        for name in names:
            owner = getattr(getattr(package, module, None), name, None)
            if owner is not None:
                _wrap_step(owner)


def _attach(name: str, _import_s: object) -> None:
    _guard.run(_hook, sys.modules[name])


def install() -> None:
    for name in ("gymnasium", "gym"):
        when_imported(name, functools.partial(_attach, name))
