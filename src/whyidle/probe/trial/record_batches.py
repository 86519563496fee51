"""Records what a trial's loader delivers, under conditions that are the same in every trial.

For its first batches, each trial asks for the indices that the first trial drew, and seeds the
random generators from those indices. Random augmentation is then the same in any process.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import _utils, dataloader

from whyidle.changes import SAMPLES_HOOK
from whyidle.probe.guard import Guard
from whyidle.probe.hooks.wrap import is_tracing, never_compile
from whyidle.probe.safe_inspect import Tags
from whyidle.probe.trial import random_state, shared_files
from whyidle.probe.trial.batch_fingerprint import fingerprint, row_count
from whyidle.probe.trial.loaders import dataset_kind, loader_line
from whyidle.probe.trial.plan import log_event, plan
from whyidle.probe.trial.start_and_stop import training_loop

CHECKED_PASSES = 2  # Of each loader.
CHECKED_BATCHES = 32  # Of each pass.
MAX_INDICES = 1 << 16  # Of each pass. Its first batch is checked however large it is.

_guard = Guard(SAMPLES_HOOK)


@dataclass
class _Pass:
    """One pass of a loader over its data."""

    line: str
    number: int
    is_a_stream: bool  # The data set is an IterableDataset.
    drawn: list[Any] = field(default_factory=list)  # The indices of each checked batch.
    batches: int = 0
    rows: int = 0


_pass_counts: Counter[str] = Counter()  # By the line that built the loader.
_loader_passes: Tags[_Pass] = Tags()  # The latest pass of each loader.
_iterator_passes: Tags[_Pass | None] = Tags()
_fetch_counts: Tags[int] = Tags()  # By fetcher.
_dataset_generators: Tags[list[random_state.Generator]] = Tags()  # By fetcher.


def _begin_pass(loader: Any) -> None:
    if torch.is_grad_enabled():
        training_loop.pass_opened = True
    line = loader_line(loader)
    is_a_stream = isinstance(loader.dataset, data.IterableDataset)
    current = _loader_passes.put(loader, _Pass(line, _pass_counts[line], is_a_stream))
    persistent_iterator = getattr(loader, "_iterator", None)
    if persistent_iterator is not None:
        _iterator_passes.put(persistent_iterator, current)
    _pass_counts[line] += 1
    log_event("data_set", line=line, kind=dataset_kind(loader.dataset))


def _checked_pass(iterator: Any) -> _Pass | None:
    """Return the iterator's pass, if it is one of rank 0's first over the loader being tuned."""
    current = _iterator_passes.get(iterator)
    if current is None or iterator._rank or current.number >= CHECKED_PASSES:
        return None
    if not current.line or plan["loader_line"] not in (None, current.line):
        return None
    return current


def _baseline_indices(iterator: Any, indices: Any) -> Any:
    """Return the indices that the first trial drew for this batch, or else the given ones."""
    current = _checked_pass(iterator)
    if current is None or current.is_a_stream or len(current.drawn) >= CHECKED_BATCHES:
        return indices
    baseline = plan["indices"].get(f"{current.number}.{len(current.drawn)}")
    can_replace = baseline is not None and _are_positions(indices)
    if can_replace and _are_positions(baseline, iterator._dataset):
        indices = baseline
    current.drawn.append(indices)
    return indices


def _as_list(indices: Any) -> list[Any]:
    """Return a list of the indices. A loader that does no batching draws one at a time."""
    if type(indices) is list:
        return indices
    return [indices]


def _are_positions(indices: Any, dataset: Any = None) -> bool:
    """Return whether they are whole numbers, and within the data set if one is given."""
    values = _as_list(indices)
    if not values or not all(map(_is_integer, values)):
        return False
    return not hasattr(dataset, "__len__") or max(values) < len(dataset)


def _is_integer(value: Any) -> bool:
    return hasattr(value, "__index__") and not getattr(value, "ndim", 0)


def _record_batch(iterator: Any, batch: Any) -> None:
    current = _checked_pass(iterator)
    if current is None:
        return
    number = current.batches
    current.batches += 1
    if current.is_a_stream:
        current.rows += row_count(batch)
    if number >= CHECKED_BATCHES:
        return
    record = {
        "line": current.line,
        "place": f"{current.number}.{number}",
        "is_a_stream": current.is_a_stream,
    }
    if number < len(current.drawn) and _are_positions(current.drawn[number]):
        indices = current.drawn[number]
        if type(indices) is not list:
            record["indices"] = int(indices)
        elif number * len(indices) < MAX_INDICES:
            record["indices"] = list(map(int, indices))
        else:
            return
    with open(plan["batches_path"], "a", encoding="ascii") as file:
        file.write(json.dumps({**record, "leaves": fingerprint(batch)}) + "\n")


def _end_pass(iterator: Any) -> None:
    current = _checked_pass(iterator)
    if current is not None and current.is_a_stream:
        log_event("whole_pass", line=current.line, rows=current.rows, batches=current.batches)


def _seed_for(indices: Any) -> int:
    values = _as_list(indices)
    if _are_positions(indices):
        values = list(map(int, values))
    return zlib.crc32(repr(values).encode())


def _in_worker() -> bool:
    return _utils.worker._worker_info is not None


@contextlib.contextmanager
def _seeded_from(indices: Any, fetcher: Any) -> Iterator[None]:
    """Seed every generator for one fetch.

    In a worker, also log the unseeded state of each of the data set's own generators that the
    fetch draws from. Two workers that log one state would repeat each other's numbers.
    """
    seed = _seed_for(indices)
    own = _dataset_generators.get(fetcher)
    if own is None:
        own = _guard.run(random_state.own_generators, fetcher.dataset) or []
        _dataset_generators.put(fetcher, own)
    watched = own if _in_worker() else []
    unseeded_states = [generator.checksum() for generator in watched]
    with random_state.seeded([*random_state.global_generators(), *own], seed):
        seeded_states = [generator.checksum() for generator in watched]
        yield
        for generator, unseeded, seeded in zip(
            watched, unseeded_states, seeded_states, strict=True
        ):
            if generator.checksum() != seeded:
                log_event(
                    "generator",
                    kind=dataset_kind(fetcher.dataset),
                    state=unseeded,
                    worker=os.getpid(),
                    parent=os.getppid(),
                )


def _wrap_fetch(original: Callable[..., Any], is_seeded: bool) -> Callable[..., Any]:
    def fetch(fetcher: Any, indices: Any) -> Any:
        count = _fetch_counts.get(fetcher) or 0
        if count >= CHECKED_BATCHES:
            return original(fetcher, indices)
        _fetch_counts.put(fetcher, count + 1)
        with contextlib.ExitStack() as stack:
            if is_seeded:
                stack.enter_context(_seeded_from(indices, fetcher))
            if _in_worker():
                stack.enter_context(shared_files.watch_offsets(dataset_kind(fetcher.dataset)))
            return original(fetcher, indices)

    return fetch


def _wrap_iter(original: Callable[..., Any]) -> Callable[..., Any]:
    def iterate(loader: Any) -> Any:
        _guard.run(_begin_pass, loader)
        return original(loader)

    return iterate


def _wrap_iterator_init(original: Callable[..., Any]) -> Callable[..., Any]:
    def initialise(iterator: Any, loader: Any) -> None:
        _iterator_passes.put(iterator, _loader_passes.get(loader))
        original(iterator, loader)

    return initialise


def _wrap_next_index(original: Callable[..., Any]) -> Callable[..., Any]:
    def next_index(iterator: Any) -> Any:
        indices = original(iterator)
        baseline = _guard.run(_baseline_indices, iterator, indices)
        if baseline is None:  # The hook has failed.
            return indices
        return baseline

    return next_index


def _wrap_next(original: Callable[..., Any]) -> Callable[..., Any]:
    def next_batch(iterator: Any) -> Any:
        try:
            batch = original(iterator)
        except StopIteration:
            _guard.run(_end_pass, iterator)
            raise
        _guard.run(_record_batch, iterator, batch)
        return batch

    return next_batch


def _patch(owner: Any, method: str, wrap: Callable[[Any], Callable[..., Any]]) -> None:
    original = getattr(owner, method)
    wrapped = wrap(original)

    @functools.wraps(original)
    def unless_traced(*args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return original(*args, **kwargs)
        return wrapped(*args, **kwargs)

    never_compile(unless_traced)
    never_compile(wrapped)
    setattr(owner, method, unless_traced)


def install() -> None:
    iterator = dataloader._BaseDataLoaderIter
    _patch(dataloader.DataLoader, "__iter__", _wrap_iter)
    _patch(iterator, "__init__", _wrap_iterator_init)
    _patch(iterator, "_next_index", _wrap_next_index)
    _patch(iterator, "__next__", _wrap_next)
    with_seeds = functools.partial(_wrap_fetch, is_seeded=True)
    _patch(_utils.fetch._MapDatasetFetcher, "fetch", with_seeds)
    # A stream's workers are told apart by their seeds, so those stay as they are.
    without_seeds = functools.partial(_wrap_fetch, is_seeded=False)
    _patch(_utils.fetch._IterableDatasetFetcher, "fetch", without_seeds)
    os.register_at_fork(after_in_child=shared_files.remember_inherited_files)
