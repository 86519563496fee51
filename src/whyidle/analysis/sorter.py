"""Sorts the stacks sampled outside the model by cause, and by the line of the loop behind them."""

from __future__ import annotations

from whyidle import marks
from whyidle.analysis import recognise
from whyidle.analysis.hotspots import owner_of, users_frames
from whyidle.model.stack import Frame, Stack

BATCHES = "batches"  # Code outside any DataLoader whose result goes into the model.
NEIGHBOURING_LINES = 3


class Sorter:
    """Puts stacks into groups: one for each known cause, and one for each other piece of code."""

    def __init__(self, model_calls: list[Frame]) -> None:
        self._calling: dict[tuple[str | None, str], list[Frame]] = {}
        for frame in model_calls:
            self._calling.setdefault((frame.file, frame.function), []).append(frame)
        self._groups: list[tuple[str, object, int]] = []  # Cause, code and line.

    def cause_of(self, group: int) -> str:
        return self._groups[group][0]

    def groups_of(self, cause: str) -> list[int]:
        return [group for group, its in enumerate(self._groups) if its[0] == cause]

    def group_of(self, stack: Stack) -> int:
        cause, code, line = self._describe(stack)
        for group, (its_cause, its_code, its_line) in enumerate(self._groups):
            if (cause, code) == (its_cause, its_code) and abs(
                line - its_line
            ) <= NEIGHBOURING_LINES:
                return group
        self._groups.append((cause, code, line))
        return len(self._groups) - 1

    def _describe(self, stack: Stack) -> tuple[str, object, int]:
        direct = recognise.direct_cause(stack)
        if any(frame.function == marks.CALL_BOUNDARY for frame in stack):
            return (direct, None, 0) if direct else ("user_code", owner_of(stack), 0)
        users = users_frames(stack)
        drivers = [i for i, f in enumerate(users) if (f.file, f.function) in self._calling]
        loop = users[drivers[-1]] if drivers else None
        helpers = users[drivers[-1] + 1 :] if drivers else users[1:]
        if loop and helpers and helpers[0].function.endswith(">"):
            helpers = helpers[1:]  # A comprehension is part of its line.
        if loop and self._makes_a_batch(loop):
            return (direct if direct in ("gc", "empty_cache") else BATCHES), None, 0
        if cause := direct or recognise.purpose(helpers, loop):
            return cause, None, 0
        if helpers or loop is None:
            return "user_code", owner_of(tuple(helpers[:1]) or stack), 0
        return "user_code", (loop.file, loop.function), loop.line

    def _makes_a_batch(self, frame: Frame) -> bool:
        """Its result goes into the model, and does not come out of it."""
        calls = self._calling[frame.file, frame.function]
        if any(call.line == frame.line for call in calls):  # An argument, or else a consumer.
            return any(call.line == frame.line and frame.offset < call.offset for call in calls)
        lines = {call.line for call in calls}
        return not lines.isdisjoint(frame.feeds) and lines.isdisjoint(frame.fed_by)
