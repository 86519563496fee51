"""Notes when a DataLoader's worker reaches the end of its stream, and how many batches it gave.

The trainer sees this of every worker, while only the first few keep a journal.
"""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any

from torch.utils.data import dataloader
from torch.utils.data._utils.worker import _IterableDatasetStopIteration

from whyidle.probe.guard import Guard
from whyidle.probe.hooks.wrap import is_tracing, never_compile
from whyidle.probe.recorder import recorder
from whyidle.probe.safe_inspect import Tags

_guard = Guard("the batches of each worker")
_passes: Tags[tuple[int, Counter[int]]] = Tags()  # By iterator: its key, and batches by worker.


def follow(iterator: Any, key: int) -> None:
    """Count each worker's batches in a pass that has just begun, if it is over a stream."""
    if iterator._dataset_kind == dataloader._DatasetKind.Iterable:
        _passes.put(iterator, (key, Counter()))


def _count(iterator: Any, answer: tuple[Any, Any]) -> None:
    followed = _passes.get(iterator)
    task, data = answer
    # As persistent workers resume, answers arrive that are to no task of this pass.
    if followed is None or type(task) is not int or task not in iterator._task_info:
        return
    key, batches = followed
    worker = iterator._task_info[task][0]
    if type(data) is _IterableDatasetStopIteration:
        recorder.note("worker_ran_dry", key=key, worker=worker, batches=batches[worker])
    else:
        batches[worker] += 1


def install() -> None:
    iterator_class: Any = dataloader._MultiProcessingDataLoaderIter
    original = iterator_class._get_data

    @functools.wraps(original)
    def whyidle_get_data(iterator: Any) -> Any:
        answer = original(iterator)
        if not is_tracing():
            _guard.run(_count, iterator, answer)
        return answer

    never_compile(whyidle_get_data)
    iterator_class._get_data = whyidle_get_data
