"""What making a batch costs, in the trainer or a worker: running, blocked or waiting for a core."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch.utils.data import _utils, get_worker_info

from whyidle.probe import guard, procfs, vitals
from whyidle.probe.hooks.timing import is_tracing, never_compile
from whyidle.probe.recorder import Lane, recorder
from whyidle.probe.sampler import sampler
from whyidle.probe.tags import Tags

# Each watched worker leaves a file, and workers are alike, so a few stand for all.
WATCHED_WORKERS = 4
WATCHED_FIRST_PASSES = 16

_guard = guard.Guard("the inside of the loader")
_fetch_counts: Tags[list[int]] = Tags()
_pass_counts: Counter[str | None] = Counter()
_watches_workers = True  # Forked workers inherit it.


def plan_pass(where: str | None) -> None:
    global _watches_workers
    _pass_counts[where] += 1
    count = _pass_counts[where]
    _watches_workers = count <= WATCHED_FIRST_PASSES or count.bit_count() == 1


def _reading() -> tuple[int, int, int]:
    return recorder.clock_ns() // 1000, *procfs.thread_usage_us()


class _Fetch:
    def __init__(self, lane: Lane, fetcher: Any) -> None:
        self._lane, self._fetcher, self._collate = lane, fetcher, fetcher.collate_fn
        counts = _fetch_counts.get(fetcher) or _fetch_counts.put(fetcher, [0])
        self._index = counts[0]
        counts[0] += 1
        self._collating: tuple[int, int, int] | None = None
        self._began = _reading()
        fetcher.collate_fn, lane.is_fetching = self.whyidle_collate, True

    def whyidle_collate(self, samples: Any) -> Any:
        self._collating = _guard.run(_reading)
        return self._collate(samples)

    def leave(self) -> None:
        self._fetcher.collate_fn, self._lane.is_fetching = self._collate, False

    def record(self) -> None:
        began, collating, ended = self._began, self._collating, _reading()
        if collating is None:
            return  # The data ran out, or a sample failed.
        self._lane.fetches += (
            began[0],
            self._lane.count - 1,
            self._index,
            *map(int.__sub__, collating, began),
            *map(int.__sub__, ended, collating),
        )
        if recorder.is_worker:
            vitals.read_those_due(vitals.WORKER)


def _begin(fetcher: Any) -> _Fetch | None:
    worker = get_worker_info()
    if worker is not None and not (_watches_workers and worker.id < WATCHED_WORKERS):
        return None
    lane = recorder.lane() if worker is None else recorder.worker_lane()
    if lane is None or lane.is_fetching:  # A data set may read from a loader of its own.
        return None
    sampler.start()
    return _Fetch(lane, fetcher)


def _measured(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def whyidle_fetch(fetcher: Any, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return original(fetcher, *args, **kwargs)
        # Inside a compiled function, Dynamo would compile the fetch, and see our collate_fn.
        compiler = guard.set_eval_frame(None)
        guard.set_eval_frame(compiler)
        fetch = _guard.run(_begin, fetcher) if compiler is None else None
        if fetch is None:
            return original(fetcher, *args, **kwargs)
        try:
            return original(fetcher, *args, **kwargs)
        finally:
            fetch.leave()
            _guard.run(fetch.record)

    never_compile(whyidle_fetch)
    return whyidle_fetch


def install() -> None:
    never_compile(_Fetch.whyidle_collate)
    never_compile(_Fetch.leave)
    kinds: Any = _utils.fetch._MapDatasetFetcher, _utils.fetch._IterableDatasetFetcher
    for kind in kinds:
        kind.fetch = _measured(kind.fetch)
