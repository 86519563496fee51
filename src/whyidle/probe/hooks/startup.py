"""Writes down the samples of start-up, and ends them at the first step.

That is done on the job's own thread, where a garbage collection may run its finalizers.
"""

from __future__ import annotations

import atexit
from itertools import groupby
from multiprocessing import parent_process
from operator import itemgetter

from whyidle.probe.device_clock import device_clock
from whyidle.probe.guard import Guard
from whyidle.probe.recorder import recorder
from whyidle.probe.stacks import frames, walk
from whyidle.probe.startup_sampler import startup_sampler
from whyidle.probe.training_thread import RAN_MODEL, UPDATED_WEIGHTS, training

# Policy: model calls with no update may be an evaluation before training. After this long they
# are taken for the job's steps.
MODEL_CALLS_S = 30

_IMPORTER = "importlib._bootstrap"
_COMPILER = "torch._dynamo.convert_frame"
_GENERATED = "<"  # As in "<string>".

_guard = Guard("start-up")


class Startup:
    """Decides when start-up is over, and turns its samples into notes."""

    def __init__(self) -> None:
        self._keys = walk.StackKeys()
        self._mark_count = 0
        self._model_calls_s = 0.0

    def is_over(self, elapsed_s: float) -> bool:
        trainer = device_clock.trainer
        if trainer and training.role >= RAN_MODEL and trainer.mark_count != self._mark_count:
            self._mark_count = trainer.mark_count
            self._model_calls_s += elapsed_s
        return recorder.is_worker or self._model_calls_s >= MODEL_CALLS_S

    def saw_role(self, role: int) -> None:
        if role == UPDATED_WEIGHTS:
            startup_sampler.stop()
        _guard.run(self._write_samples)

    def end(self) -> None:
        startup_sampler.stop()
        # A process with no marks may have prepared the job for its children.
        if not recorder.is_worker and (recorder.threads or parent_process() is None):
            _guard.run(self._write_samples)

    def _write_samples(self) -> None:
        samples = startup_sampler.samples[:]
        del startup_sampler.samples[: len(samples)]
        keyed = [(self._keys.key_of(_telling(stack)), began, end) for began, end, stack in samples]
        for key, group in groupby(keyed, itemgetter(0)):
            alike = list(group)
            recorder.note("startup", stack=key, began_unix_s=alike[0][1], ended_unix_s=alike[-1][2])


def _telling(stack: list[walk.Position]) -> list[walk.Position]:
    """Return a stack that shows which library is imported, and which part of the compiler runs.

    `StackKeys` drops all that is inside the importer's and the compiler's frames, so those go.
    """
    outermost_first = [(position, _module_of(position)) for position in reversed(stack)]
    kept: list[walk.Position] = []
    users_end = 0
    for position, module in outermost_first:
        if module is None:
            kept.append(position)
            users_end = len(kept)
        elif not module.startswith((_IMPORTER, _COMPILER, _GENERATED)):
            kept.append(position)
    for index in range(users_end or len(kept), len(kept)):
        if kept[index][0].co_name == "<module>":
            return kept[index::-1]
    if stack and (_module_of(stack[0]) or "").startswith(_IMPORTER):
        kept.append(stack[0])
    return kept[::-1]


def _module_of(position: walk.Position) -> str | None:
    """Return a frame's library. Code that one generates, as dataclasses does, is not the user's."""
    path = position[0].co_filename
    module = frames.library_of(path)
    if module is None and path.startswith(_GENERATED):
        return path
    return module


def install() -> None:
    if startup_sampler.has_started:
        startup = Startup()
        startup_sampler.is_over = startup.is_over
        training.role_listeners.append(startup.saw_role)
        atexit.register(startup.end)
