"""Time spent in torch.compile, and why it compiled a function again."""

from __future__ import annotations

import re
import sys
from typing import Any

from whyidle.probe.guard import Guard
from whyidle.probe.hooks.wrap import follow
from whyidle.probe.import_hook import when_imported
from whyidle.probe.objects import Tags
from whyidle.probe.recorder import recorder
from whyidle.probe.stacks import frames

LONGEST_REASON = 160

_guard = Guard("time spent compiling")
_reasons_guard = Guard("why code is compiled again")
_failures_seen: Tags[int] = Tags()


def _began(_handler: Any) -> None:
    recorder.note("compile_began", at_us=recorder.clock_ns() // 1000)


def _ended(_handler: Any) -> None:
    now_us = recorder.clock_ns() // 1000
    recorder.note("compile_ended", at_us=now_us)
    _reasons_guard.run(_note_new_reasons, now_us)


def _note_new_reasons(now_us: int) -> None:
    for code, failures in list(sys.modules["torch._dynamo.utils"].guard_failures.items()):
        seen = _failures_seen.get(code) or 0
        if len(failures) != seen:
            _failures_seen.put(code, len(failures))
            # The first of the new failures is that of the version which ran last.
            reason = str(failures[seen if seen < len(failures) else 0]).strip().partition("\n")[0]
            recorder.note(
                "recompile",
                at_us=now_us,
                function=None if frames.library_of(code.co_filename) else code.co_name,
                where=frames.user_line(frames.callers()),
                reason=_without_the_jobs_text(reason)[:LONGEST_REASON],
            )


def _without_the_jobs_text(reason: str) -> str:
    """A guard on a string quotes it, and it may be a prompt."""
    reason = re.sub(r"""(==|!=| in) [^'"]{0,8}['"].*""", r"\1 '...'", reason)
    reason = re.sub(r"\bL\['(\w+)'\]", r"\1", reason)  # How older releases spell a local.
    return re.sub(r"^\d+/\d+: |\s+#.*", "", reason)


def _install_into_dynamo() -> None:
    # On the class, since torch._dynamo.reset() drops registered callbacks.
    handler = type(sys.modules["torch._dynamo"].callback_handler)
    follow(handler, "run_start_callbacks", _guard, _began)
    follow(handler, "run_end_callbacks", _guard, _ended)


def install() -> None:
    when_imported("torch._dynamo", lambda _: _guard.run(_install_into_dynamo))
