"""What making a batch costs, in the trainer or a worker: running, blocked or waiting for a core."""

from __future__ import annotations

import functools
from _thread import get_ident
from collections import Counter
from collections.abc import Callable
from multiprocessing import current_process
from typing import Any

from torch.utils.data import _utils, get_worker_info

from whyidle.probe import guard
from whyidle.probe.hooks.wrap import is_tracing, never_compile
from whyidle.probe.metadata import procfs, usage
from whyidle.probe.recorder import Lane, recorder
from whyidle.probe.stacks.sampler import sampler

# Each watched worker leaves a file, and workers are alike, so a few stand for all.
WATCHED_WORKERS = 4
WATCHED_FIRST_PASSES = 16
# Looking into a fetch takes six system calls. In the trainer, few of the quick ones are worth it.
QUICK_US, MOST_SKIPPED, WATCHED_FIRST_BATCHES = 2000, 30, 32
# A stall that comes again is looked into, if it costs each batch in between this much.
STALL_US, NOTABLE_US = 10_000, 100

_guard = guard.Guard("the inside of the loader")
_under_way: dict[int, _Fetch] = {}  # By thread.
_pass_counts: Counter[str | None] = Counter()
_SKIPS_WORKERS = "whyidle_skips_workers"


def plan_pass(where: str | None) -> None:
    _pass_counts[where] += 1
    count = _pass_counts[where]
    _inherited()[_SKIPS_WORKERS] = count > WATCHED_FIRST_PASSES and count.bit_count() > 1


def _inherited() -> dict[str, object]:
    """What a child process is given, whether it is forked or spawned."""
    return getattr(current_process(), "_config", {})


def expect_more_stalls(lane: Lane, stall_us: int) -> None:
    lane.quick_fetches, lane.careful_fetches = 0, max(lane.careful_fetches, stall_us // NOTABLE_US)


def _reading() -> tuple[int, int, int]:
    return recorder.clock_ns() // 1000, *procfs.thread_usage_us()


class _Collate:
    """Takes the place of a fetcher's collate_fn, to tell where reading ends."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate
        self.batches = 0

    def whyidle_collate(self, samples: Any) -> Any:
        if not is_tracing():
            self.batches += 1
            if _under_way:
                _guard.run(self._note_the_time)
        return self._collate(samples)

    def _note_the_time(self) -> None:
        fetch = _under_way.get(get_ident())
        if fetch is not None and fetch.collate is self:
            fetch.collating = _reading()


class _Fetch:
    def __init__(self, lane: Lane, fetcher: Any) -> None:
        collate = getattr(fetcher.collate_fn, "__self__", None)
        if not isinstance(collate, _Collate):
            collate = _Collate(fetcher.collate_fn)
            fetcher.collate_fn = collate.whyidle_collate
        self._lane, self.collate, self._index = lane, collate, collate.batches
        self.collating: tuple[int, int, int] | None = None
        self._began = _reading()
        _under_way[get_ident()], lane.is_fetching = self, True

    def leave(self) -> None:
        _under_way.pop(get_ident(), None)
        self._lane.is_fetching = False

    def record(self) -> None:
        began, collating, ended = self._began, self.collating, _reading()
        if collating is None:
            return  # The data ran out, or a sample failed.
        self._lane.fetches += (
            began[0],
            self._lane.count - 1,
            self._index,
            *map(int.__sub__, collating, began),
            *map(int.__sub__, ended, collating),
        )
        lane, is_quick = self._lane, ended[0] - began[0] < QUICK_US
        if recorder.is_worker:
            usage.read_those_due(usage.WORKER)
        elif lane.careful_fetches:
            lane.careful_fetches -= 1
        elif is_quick and lane is sampler.trainer and self._index >= WATCHED_FIRST_BATCHES:
            lane.quick_fetches = ended[0] % (MOST_SKIPPED + 1)  # Out of step with any loop.


def _begin(fetcher: Any) -> _Fetch | None:
    worker = get_worker_info()
    if worker is not None and (worker.id >= WATCHED_WORKERS or _inherited().get(_SKIPS_WORKERS)):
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
        lane = recorder.lanes.get(get_ident())
        if lane is not None and lane.quick_fetches:
            lane.quick_fetches -= 1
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
    never_compile(_Collate.whyidle_collate)
    never_compile(_Fetch.leave)
    kinds: Any = _utils.fetch._MapDatasetFetcher, _utils.fetch._IterableDatasetFetcher
    for kind in kinds:
        kind.fetch = _measured(kind.fetch)
