"""Finds the Python loops that one batched call could replace, and the time that each takes.

Stack samples say which loops take the time, and a sampled step how often they turn.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from whyidle.analysis.model.host_code import MIN_SAMPLES, in_host_code, in_the_steps_own_code
from whyidle.analysis.model.profile import ModelProfile, ScopeTime
from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.stacks.host_work import SampledTime
from whyidle.analysis.stacks.hotspots import totals, where_of
from whyidle.analysis.steps import phases
from whyidle.model.arrays import Mask
from whyidle.model.operators import Stage
from whyidle.model.stack import Frame, Loop, Stack

# Policy: a loop of fewer turns is a way to write a few branches, such as a detector's scales.
MIN_TURNS = 4

_PICKS_ROWS = ("aten::index", "aten::index_select", "aten::index_add_", "aten::nonzero")
_PARAMETERS = re.compile(r"(\w+_)?(param(eter)?s|param_groups|state_dict)")
# A module or a cache can carry a value from turn to turn where no variable shows it.
_TIME = re.compile(r"(?i)(\w+_)?(t|time|(time_?)?steps?|seq_?len(gth)?|frames?|tokens)")


class Over(Enum):
    """What a loop goes through."""

    ROWS = auto()
    PAIRS = auto()
    MODULES = auto()
    EXPERTS = auto()  # Modules that each get the rows that a router chose.
    PARAMETERS = auto()


@dataclass(frozen=True)
class PythonLoop:
    """A loop whose turns do not need each other. Every amount is per step."""

    over: Over
    where: str  # Its own line that takes most of its time.
    turns: float
    turns_each_time: float  # Like modules each run the loop once.
    lines: dict[str | None, float]  # What share of each line's runs it is behind.
    graph_nodes: float
    outside_ms: float  # Outside the model. With a device, these three are its idle time.
    forward_ms: float
    backward_ms: float

    @property
    def ms(self) -> float:
        return self.outside_ms + self.forward_ms + self.backward_ms


@dataclass(frozen=True)
class _Source:
    """A loop, and the file that it is in."""

    file: str | None
    loop: Loop

    @property
    def lines(self) -> set[str | None]:
        numbers = range(self.loop.first_line, self.loop.last_line + 1)
        return {f"{self.file}:{number}" for number in numbers}

    def frames_in(self, stack: Stack) -> list[Frame]:
        """Go by lines: the sum() or stack() around a comprehension goes with the loop too."""
        in_the_file = (frame for frame in stack if frame.file == self.file)
        return [
            each for each in in_the_file if self.loop.first_line <= each.line <= self.loop.last_line
        ]

    def holds(self, stack: Stack) -> bool:
        return bool(self.frames_in(stack))


def find_loops(rank: RankFacts, profile: ModelProfile) -> list[PythonLoop]:
    """Return the loops, costliest first. No two share any time."""
    finder = _Finder(rank, profile)
    loops = filter(None, map(finder.measure, finder.candidates()))
    return sorted(loops, key=lambda loop: -loop.ms)


class _Finder:
    """Gives each sample to the outermost loop around it that could be batched."""

    def __init__(self, rank: RankFacts, profile: ModelProfile) -> None:
        self._rank = rank
        self._profile = profile
        sampled = rank.sampled
        self._samples = samples = sampled.samples
        self._exposed_us = SampledTime(sampled.table, sampled.idle, samples).exposed_us
        self._in_forward = samples.phase == phases.FORWARD
        self._in_the_step = self._in_forward | (samples.phase == phases.RESIDUAL)
        self._unclaimed = (
            self._in_the_step & in_the_steps_own_code(rank) & ~in_host_code(rank, profile)
        )
        self._scopes: dict[str | None, list[ScopeTime]] = defaultdict(list)
        for scope in profile.scopes:
            if scope.stage in (Stage.FORWARD, Stage.OTHER):
                self._scopes[scope.scope.where].append(scope)

    def candidates(self) -> list[_Source]:
        """Return the loops that were sampled, each before those inside it."""
        depths: dict[_Source, int] = {}
        for stack, _ in self._samples.weights(self._unclaimed):
            around = (_Source(frame.file, loop) for frame in stack for loop in frame.loops)
            for depth, source in enumerate(around):
                depths.setdefault(source, depth)
        return sorted(depths, key=depths.__getitem__)

    def measure(self, source: _Source) -> PythonLoop | None:
        samples = self._samples
        header = f"{source.file}:{source.loop.line}"
        runs = [scope.runs or 0 for scope in self._scopes[header]]
        if max(runs, default=0) <= MIN_TURNS:  # Its line runs once more, to end it.
            return None
        inside = samples.where(source.holds)
        # The training loop, and one that accumulates gradients, hold more than forward.
        if (inside & np.isin(samples.phase, (phases.INPUT, phases.BACKWARD))).any():
            return None
        chosen = inside & self._unclaimed
        stacks = [stack for stack, _ in samples.weights(chosen)]
        over = _what_it_goes_over(source, stacks)
        if over is not Over.PARAMETERS:  # Outside the model, RESIDUAL_HEAVY's advice fits better.
            chosen &= self._in_forward
        if over is None or np.count_nonzero(chosen) < MIN_SAMPLES:
            return None
        self._unclaimed &= ~chosen

        lines = self._lines_of(source, chosen, sum(runs) - len(runs))
        if over is not Over.PARAMETERS and self._is_routed(lines):
            over = Over.EXPERTS
        own_frames = totals(samples.weights(chosen), lambda stack: source.frames_in(stack)[0].where)
        turns = max(map(self._turns_at, source.lines))
        per_step_ms = self._rank.sampled.table.per_step_ms
        return PythonLoop(
            over=over,
            where=own_frames.most_common(1)[0][0] or header,
            turns=turns,
            turns_each_time=_turns_each_time(over, runs, turns),
            lines=lines,
            graph_nodes=sum(share * self._nodes_at(line) for line, share in lines.items()),
            outside_ms=per_step_ms(self._exposed_us[chosen & ~self._in_forward].sum()),
            forward_ms=per_step_ms(self._exposed_us[chosen & self._in_forward].sum()),
            backward_ms=self._backward_ms(lines),
        )

    def _is_routed(self, lines: dict[str | None, float]) -> bool:
        """Return whether rows are picked by a mask, and go to several modules."""
        operators = [each for each in self._profile.operators if each.scope.where in lines]
        products = [each for each in operators if each.flops and each.stage is Stage.FORWARD]
        modules = {each.scope.module for each in products}
        return len(modules) >= MIN_TURNS and any(each.name in _PICKS_ROWS for each in operators)

    def _turns_at(self, line: str | None) -> float:
        return sum(max((scope.runs or 0) - 1, 0) for scope in self._scopes[line])

    def _nodes_at(self, line: str | None) -> float:
        return sum(scope.graph_nodes or 0 for scope in self._scopes[line])

    def _lines_of(self, source: _Source, chosen: Mask, turns: float) -> dict[str | None, float]:
        """Return its own lines and those of what it calls, which other code may call too."""
        inside_us = totals(self._samples.weights(chosen), where_of)
        all_us = totals(self._samples.weights(self._in_the_step), where_of)
        lines = {line: time_us / all_us[line] for line, time_us in inside_us.items()}
        for line, scopes in self._scopes.items():
            # A line that runs in every turn may be too quick to have been sampled.
            if line not in all_us and sum(scope.runs or 0 for scope in scopes) >= turns:
                lines[line] = 1.0
        return lines | dict.fromkeys(source.lines, 1.0)

    def _backward_ms(self, lines: dict[str | None, float]) -> float:
        """Return its share of backward. With a device, that is a share of the host's time."""
        sampled = self._rank.sampled
        in_backward = sampled.table.phase == phases.BACKWARD
        own_ms = all_ms = 0.0
        for scope in self._profile.scopes:
            if scope.stage in (Stage.BACKWARD, Stage.RECOMPUTE):
                all_ms += scope.host_ms or 0
                own_ms += (scope.host_ms or 0) * lines.get(scope.scope.where, 0)
        if not own_ms:
            return 0.0
        return own_ms / all_ms * sampled.table.mean(sampled.idle.estimate_us, in_backward) / 1000


def _turns_each_time(over: Over, runs: list[float], turns: float) -> float:
    if over is Over.PAIRS:  # The inner loop goes too.
        return turns / len(runs)
    return max(runs) - 1


def _what_it_goes_over(source: _Source, stacks: list[Stack]) -> Over | None:
    """Return None for a loop that must run turn by turn, or that only repeats something."""
    loop = source.loop
    names = set(loop.over)
    if ".0" in names:  # A comprehension with a frame of its own is handed its iterator.
        names.update(name for stack in stacks for name in source.frames_in(stack)[0].uses)
    if not loop.items:
        return None
    if any(map(_PARAMETERS.fullmatch, names)):
        return Over.PARAMETERS
    if loop.is_dependent or any(map(_TIME.fullmatch, loop.over | loop.items)):
        return None
    if loop.calls_its_item:
        return Over.MODULES
    inner = {each for stack in stacks for frame in source.frames_in(stack) for each in frame.loops}
    nested = [each for each in inner if each != loop and each.first_line >= loop.first_line]
    if any(each.items and not (each.is_dependent or each.calls_its_item) for each in nested):
        return Over.PAIRS
    return Over.ROWS
