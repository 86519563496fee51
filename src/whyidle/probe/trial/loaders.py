"""Changes a trial's DataLoader, replays its batches, and logs whether its data set is sharded."""

from __future__ import annotations

import copy
import functools
import itertools
import sys
from collections import UserDict
from types import FrameType
from typing import Any

from torch.utils import data
from torch.utils.data import _utils, dataloader

from whyidle.changes import LOADER_HOOK, LOADER_OPTIONS, REPLAY, WORKER_OPTIONS
from whyidle.probe.guard import Guard
from whyidle.probe.hooks.loader import built_at
from whyidle.probe.hooks.wrap import run_after
from whyidle.probe.safe_inspect import Tags
from whyidle.probe.trial.plan import changes, log_event, overlay, plan

REPLAYED_BATCHES = 8
_CALLER_DEPTH = 3  # From _log_sharding: Guard.run, get_worker_info, its caller.

_guard = Guard(LOADER_HOOK)


def loader_line(loader: object) -> str:
    """Return the user's `file:line` that built the loader, or "" if that is not known."""
    line = built_at.get(loader)
    if not line:
        return ""
    return overlay.canonical_path(line)


def dataset_kind(dataset: object) -> str:
    """Return the class's name without its module, which has another name in a spawned worker."""
    return type(dataset).__qualname__


def _apply_loader_changes(loader: Any) -> None:
    options: dict[str, Any] = {name: changes[name] for name in LOADER_OPTIONS if name in changes}
    if isinstance(loader.dataset, data.IterableDataset):
        kind = dataset_kind(loader.dataset)
        log_event("iterable", line=loader_line(loader), kind=kind)
        if kind not in plan["sharded"]:  # Each worker would deliver every sample.
            options.pop("num_workers", None)
    if loader_line(loader) != plan["loader_line"]:
        return
    if options.get("num_workers", loader.num_workers):
        options.setdefault("prefetch_factor", loader.prefetch_factor or 2)
    else:
        options.update(WORKER_OPTIONS)
    for name, value in options.items():
        object.__setattr__(loader, name, value)


class _ReplayIterator(dataloader._BaseDataLoaderIter):
    """Cycles through a few batches that are already in memory, so that loading takes no time."""

    def __init__(self, loader: Any, batches: list[Any]) -> None:
        super().__init__(loader)
        self._batches = batches
        self._length = plan["steps"] * REPLAYED_BATCHES
        if hasattr(loader.dataset, "__len__"):
            self._length = len(loader)

    def _next_data(self) -> Any:
        if self._num_yielded >= self._length or not self._batches:
            raise StopIteration
        batch = self._batches[self._num_yielded % len(self._batches)]
        if isinstance(batch, dict | list | UserDict):  # The loop may change it in place.
            return copy.copy(batch)
        return batch


def _wrap_get_iterator(original: Any) -> Any:
    first_batches: Tags[list[Any]] = Tags()

    def get_iterator(loader: Any) -> Any:
        if loader_line(loader) != plan["loader_line"]:
            return original(loader)
        if first_batches.get(loader) is None:
            first_batches.put(loader, list(itertools.islice(original(loader), REPLAYED_BATCHES)))
        return _ReplayIterator(loader, first_batches.get(loader) or [])

    return get_iterator


def _log_sharding(worker_info: Any) -> None:
    """Log a data set that reads `num_workers`, which it must do to split its data among them."""
    caller = sys._getframe(_CALLER_DEPTH)
    if "num_workers" not in caller.f_code.co_names:
        return
    module = caller.f_globals["__name__"]
    if "whyidle" in module or module.startswith("torch."):
        return
    holder = worker_info
    if holder is None:  # Outside a worker, only the fetcher knows the data set.
        holder = _enclosing_fetcher(caller)
    if holder is not None:
        log_event("shards", kind=dataset_kind(holder.dataset))


def _enclosing_fetcher(frame: FrameType | None) -> Any:
    while frame:
        instance = frame.f_locals.get("self")
        if isinstance(instance, _utils.fetch._IterableDatasetFetcher):
            return instance
        frame = frame.f_back
    return None


def _wrap_get_worker_info(original: Any) -> Any:
    checked_callers: set[object] = set()

    @functools.wraps(original)
    def get_worker_info() -> Any:
        worker_info = original()
        caller = sys._getframe(1).f_code
        if caller not in checked_callers:
            checked_callers.add(caller)
            _guard.run(_log_sharding, worker_info)
        return worker_info

    return get_worker_info


def install() -> None:
    loader_class: Any = dataloader.DataLoader
    run_after(loader_class, "__init__", _guard, _apply_loader_changes)
    if REPLAY in changes:
        loader_class._get_iterator = _wrap_get_iterator(loader_class._get_iterator)
    get_worker_info = _wrap_get_worker_info(_utils.worker.get_worker_info)
    for module in (data, dataloader, _utils.worker):
        vars(module)["get_worker_info"] = get_worker_info
