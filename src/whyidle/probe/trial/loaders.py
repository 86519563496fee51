"""Changes a trial's DataLoader, replays its batches, and tells what `tune` must know of it."""

from __future__ import annotations

import copy
import functools
import itertools
import sys
from collections import UserDict
from typing import Any

from torch.utils import data
from torch.utils.data import _utils, dataloader

from whyidle.changes import LOADER_OPTIONS, REPLAY, WORKER_OPTIONS
from whyidle.probe.guard import Guard
from whyidle.probe.hooks.loader import built_at
from whyidle.probe.hooks.wrap import follow
from whyidle.probe.objects import Tags
from whyidle.probe.trial.plan import changes, plan, shadow, tell

REPLAYED_BATCHES = 8

_guard = Guard("the trial's loader")


def line_of(loader: object) -> str:
    return shadow.plain(line) if (line := built_at.get(loader)) else ""


def kind_of(dataset: object) -> str:
    return type(dataset).__qualname__  # Its module has another name in a spawned worker.


def _change(loader: Any) -> None:
    options: dict[str, Any] = {name: changes[name] for name in LOADER_OPTIONS if name in changes}
    if isinstance(loader.dataset, data.IterableDataset):
        tell("iterable", line=line_of(loader), kind=kind_of(loader.dataset))
        if kind_of(loader.dataset) not in plan["sharded"]:
            options.pop("num_workers", None)
    if line_of(loader) != plan["loader_line"]:
        return
    if options.get("num_workers", loader.num_workers):
        options.setdefault("prefetch_factor", loader.prefetch_factor or 2)
    else:
        options.update(WORKER_OPTIONS)
    for name, value in options.items():
        object.__setattr__(loader, name, value)


class _Replay(dataloader._BaseDataLoaderIter):
    def __init__(self, loader: Any, batches: list[Any]) -> None:
        super().__init__(loader)
        self._batches, self._length = batches, plan["steps"] * REPLAYED_BATCHES
        if hasattr(loader.dataset, "__len__"):
            self._length = len(loader)

    def _next_data(self) -> Any:
        if self._num_yielded >= self._length or not self._batches:
            raise StopIteration
        batch = self._batches[self._num_yielded % len(self._batches)]
        return copy.copy(batch) if isinstance(batch, dict | list | UserDict) else batch


def _replaying(original: Any) -> Any:
    kept: Tags[list[Any]] = Tags()

    def get_iterator(loader: Any) -> Any:
        if line_of(loader) != plan["loader_line"]:
            return original(loader)
        if kept.get(loader) is None:
            kept.put(loader, list(itertools.islice(original(loader), REPLAYED_BATCHES)))
        return _Replay(loader, kept.get(loader) or [])

    return get_iterator


def _look_for_sharding(info: Any) -> None:
    """To split its data, a data set must learn how many workers there are."""
    frame: Any = sys._getframe(3)
    if "num_workers" not in frame.f_code.co_names or "whyidle" in frame.f_globals["__name__"]:
        return
    if frame.f_globals["__name__"].startswith("torch."):
        return
    while info is None and frame:
        fetcher = frame.f_locals.get("self")
        is_found = isinstance(fetcher, _utils.fetch._IterableDatasetFetcher)
        info, frame = fetcher if is_found else None, frame.f_back
    if info is not None:
        tell("shards", kind=kind_of(info.dataset))


def _watching(original: Any) -> Any:
    seen: set[object] = set()

    @functools.wraps(original)
    def get_worker_info() -> Any:
        info, caller = original(), sys._getframe(1).f_code
        if caller not in seen:
            seen.add(caller)
            _guard.run(_look_for_sharding, info)
        return info

    return get_worker_info


def install() -> None:
    loader: Any = dataloader.DataLoader
    follow(loader, "__init__", _guard, _change)
    if REPLAY in changes:
        loader._get_iterator = _replaying(loader._get_iterator)
    watched = _watching(_utils.worker.get_worker_info)
    for module in (data, dataloader, _utils.worker):
        vars(module)["get_worker_info"] = watched
