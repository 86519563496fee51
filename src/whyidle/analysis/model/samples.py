"""Reads the sampled steps that the probe noted: their scopes, their times and their operators."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from whyidle.journal import marks
from whyidle.model.operators import OperatorEvent, Scope, Stage
from whyidle.model.process import Process

Signature = tuple[int, bool]  # A model's key, and whether gradients are on.

_CELLS_PER_EVENT = 5
_TRANSPOSED_AT = 7  # Among convolution_backward's arguments. The mask of gradients is the last.
_BACKWARD_ARGUMENTS = 11


class Calls(NamedTuple):
    """The calls of one model: in a sample, or in a mean step."""

    number: float
    elements: float
    squared_elements: float  # Rows times the square of a row's length.


class SampledScope(NamedTuple):
    """One scope of a sample."""

    scope: Scope
    stage: Stage
    call: int  # Into the sample's `calls`.
    is_in_a_call: bool
    dtype: str | None
    runs: int
    graph_nodes: int


@dataclass(frozen=True)
class ModelSample:
    """One sampled turn of the loop. It has either times or the profiler's operators."""

    scopes: list[SampledScope]
    calls: dict[Signature, Calls]
    backward_passes: int
    updates: int
    host_us: dict[int, float]  # By scope.
    device_us: dict[int, float] | None
    note: dict[str, Any]

    @property
    def has_operators(self) -> bool:
        return "operators" in self.note

    def times_us(self, is_on_a_device: bool) -> dict[int, float]:
        """Return each scope's time on the step's own clock."""
        if is_on_a_device:
            return self.device_us or {}
        return self.host_us

    def events(self) -> list[OperatorEvent]:
        """Return the profiler's events, each with its time less its children's."""
        kinds = [(name, _shapes(text)) for name, text in self.note["operator_kinds"]]
        masks = dict(self.note["gradient_masks"])
        cells = self.note["operators"]
        rows = [cells[at : at + _CELLS_PER_EVENT] for at in range(0, len(cells), _CELLS_PER_EVENT)]
        events = []
        node = -1
        settings: dict[str | None, list[object]] = {}  # Of the module's next convolution.
        for (kind, depth, number, _, sequence), own_us in zip(rows, _own_us(rows), strict=True):
            if number < 0:  # The sample was paused.
                continue
            name, shapes = kinds[kind]
            is_a_node = sequence < -1
            if is_a_node:
                node = sequence = -2 - sequence
            at = self.scopes[number]
            if name.startswith(marks.CONVOLUTION_PREFIX):
                settings = {
                    at.scope.module: json.loads(name.removeprefix(marks.CONVOLUTION_PREFIX))
                }
                continue
            arguments = None
            if name == "aten::convolution" and at.scope.module in settings:
                arguments = (None, None, None, *settings.pop(at.scope.module))
            elif name == "aten::convolution_backward" and node in masks:
                arguments = _backward_arguments(*masks[node])
            rest = (shapes, at.dtype, arguments, sequence, is_a_node, at.call)
            events.append(OperatorEvent(name, depth, own_us, at.scope, at.stage, *rest))
        return events


def read_samples(process: Process) -> list[ModelSample]:
    """Return a process's samples, oldest first."""
    device_times = process.notes("model_device_times")
    device_us = {note["sample"]: dict(note["device_us"]) for note in device_times}
    return [
        ModelSample(
            scopes=[_scope(row, process.lines) for row in note["scopes"]],
            calls={(key, has_grad): Calls(*sizes) for key, has_grad, *sizes in note["calls"]},
            backward_passes=note["backward_passes"],
            updates=note["updates"],
            host_us=dict(note.get("host_us", ())),
            device_us=device_us.get(note["sample"]),
            note=note,
        )
        for note in process.notes("model_sample")
    ]


def _scope(row: list[Any], lines: dict[int, str | None]) -> SampledScope:
    module, module_class, line, library_line, is_compiled, stage, *rest = row
    scope = Scope(module, module_class, lines.get(line), library_line, is_compiled)
    return SampledScope(scope, Stage(stage), *rest)


def _shapes(text: str) -> tuple[tuple[int, ...], ...]:
    return tuple(map(tuple, json.loads(text)))


def _own_us(rows: list[list[int]]) -> list[float]:
    own_us = [float(row[3]) for row in rows]
    enclosing: list[int] = []
    for at, (_, depth, _, total_us, _) in enumerate(rows):
        del enclosing[depth:]
        if enclosing:
            own_us[enclosing[-1]] -= total_us
        enclosing.append(at)
    return [max(us, 0.0) for us in own_us]


def _backward_arguments(is_transposed: bool, mask: list[bool]) -> tuple[object, ...]:
    arguments: list[object] = [None] * _BACKWARD_ARGUMENTS
    arguments[_TRANSPOSED_AT] = is_transposed
    arguments[-1] = mask
    return tuple(arguments)
