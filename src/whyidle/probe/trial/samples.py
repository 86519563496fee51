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

from whyidle.probe.guard import Guard
from whyidle.probe.hooks.wrap import is_tracing, never_compile
from whyidle.probe.objects import Tags
from whyidle.probe.trial import random_state, shared_files
from whyidle.probe.trial.batch_fingerprint import rows_in, sketch
from whyidle.probe.trial.lifetime import pace
from whyidle.probe.trial.loaders import kind_of, line_of
from whyidle.probe.trial.plan import plan, tell

CHECKED_PASSES, CHECKED_BATCHES = 2, 32  # Of each loader.
MOST_INDICES = 1 << 16  # Of a pass. Its first batch is checked however large it is.

_guard = Guard("the trial's check of the samples")


@dataclass
class _Pass:
    """One pass of a loader over its data."""

    line: str
    number: int
    is_a_stream: bool
    drawn: list[Any] = field(default_factory=list)  # The indices of each checked batch.
    batches: int = 0
    rows: int = 0


_pass_counts: Counter[str] = Counter()
_latest: Tags[_Pass] = Tags()  # Of each loader.
_passes: Tags[_Pass | None] = Tags()  # Of each iterator.
_fetch_counts: Tags[int] = Tags()  # Of each fetcher.
_own_generators: Tags[list[random_state.Generator]] = Tags()  # Of each fetcher's data set.


def _begin_a_pass(loader: Any) -> None:
    pace.pass_opened |= torch.is_grad_enabled()
    line = line_of(loader)
    is_a_stream = isinstance(loader.dataset, data.IterableDataset)
    current = _latest.put(loader, _Pass(line, _pass_counts[line], is_a_stream))
    if (persistent := getattr(loader, "_iterator", None)) is not None:
        _passes.put(persistent, current)
    _pass_counts[line] += 1
    tell("data_set", line=line, kind=kind_of(loader.dataset))


def _pass_of(iterator: Any) -> _Pass | None:
    """Return the iterator's pass, if that is one to check."""
    current = _passes.get(iterator)
    if current is None or iterator._rank or current.number >= CHECKED_PASSES:
        return None
    return current if current.line and plan["loader_line"] in (None, current.line) else None


def _same_indices(iterator: Any, indices: Any) -> Any:
    current = _pass_of(iterator)
    if current is None or current.is_a_stream or len(current.drawn) >= CHECKED_BATCHES:
        return indices
    first = plan["indices"].get(f"{current.number}.{len(current.drawn)}")
    if first is not None and _are_plain(indices) and _are_plain(first, iterator._dataset):
        indices = first
    current.drawn.append(indices)
    return indices


def _are_plain(indices: Any, dataset: Any = None) -> bool:
    """Return whether they are whole numbers, and within the data set if one is given."""
    values = indices if type(indices) is list else [indices]
    if not values or not all(hasattr(v, "__index__") and not getattr(v, "ndim", 0) for v in values):
        return False
    return not hasattr(dataset, "__len__") or max(values) < len(dataset)


def _arrived(iterator: Any, batch: Any) -> None:
    current = _pass_of(iterator)
    if current is None:
        return
    number, current.batches = current.batches, current.batches + 1
    if current.is_a_stream:
        current.rows += rows_in(batch)
    if number >= CHECKED_BATCHES:
        return
    fields = {"place": f"{current.number}.{number}", "is_a_stream": current.is_a_stream}
    if number < len(current.drawn) and _are_plain(indices := current.drawn[number]):
        if type(indices) is not list:
            fields["indices"] = int(indices)
        elif number * len(indices) < MOST_INDICES:
            fields["indices"] = list(map(int, indices))
        else:
            return
    with open(plan["batches"], "a", encoding="ascii") as file:
        file.write(json.dumps({"line": current.line, **fields, "leaves": sketch(batch)}) + "\n")


def _ended(iterator: Any) -> None:
    current = _pass_of(iterator)
    if current is not None and current.is_a_stream:
        tell("whole_pass", line=current.line, rows=current.rows, batches=current.batches)


@contextlib.contextmanager
def _seeded_from(indices: Any, fetcher: Any) -> Iterator[None]:
    """Seed every generator. In a worker, also tell the first state of each own one that is used."""
    values = indices if type(indices) is list else [indices]
    seed = zlib.crc32(repr(list(map(int, values)) if _are_plain(indices) else values).encode())
    own = _own_generators.get(fetcher)
    if own is None:
        found = _guard.run(random_state.own_generators, fetcher.dataset)
        own = _own_generators.put(fetcher, found or [])
    watched = own if _utils.worker._worker_info is not None else []
    first_states = [generator.checksum() for generator in watched]
    with random_state.seeded([*random_state.global_generators(), *own], seed):
        seeded_states = [generator.checksum() for generator in watched]
        yield
        for generator, first, seeded in zip(watched, first_states, seeded_states, strict=True):
            if generator.checksum() != seeded:
                tell(
                    "generator",
                    kind=kind_of(fetcher.dataset),
                    state=first,
                    worker=os.getpid(),
                    parent=os.getppid(),
                )


def _checked_fetch(original: Callable[..., Any], is_seeded: bool) -> Callable[..., Any]:
    def fetch(fetcher: Any, indices: Any) -> Any:
        count = _fetch_counts.get(fetcher) or 0
        if count >= CHECKED_BATCHES:
            return original(fetcher, indices)
        _fetch_counts.put(fetcher, count + 1)
        with contextlib.ExitStack() as stack:
            if is_seeded:
                stack.enter_context(_seeded_from(indices, fetcher))
            if _utils.worker._worker_info is not None:
                stack.enter_context(shared_files.watching(kind_of(fetcher.dataset)))
            return original(fetcher, indices)

    return fetch


def _opening(original: Callable[..., Any]) -> Callable[..., Any]:
    def opening(loader: Any) -> Any:
        _guard.run(_begin_a_pass, loader)
        return original(loader)

    return opening


def _making(original: Callable[..., Any]) -> Callable[..., Any]:
    def making(iterator: Any, loader: Any) -> None:
        _passes.put(iterator, _latest.get(loader))
        original(iterator, loader)

    return making


def _drawing(original: Callable[..., Any]) -> Callable[..., Any]:
    def drawing(iterator: Any) -> Any:
        indices = original(iterator)
        same = _guard.run(_same_indices, iterator, indices)
        return indices if same is None else same

    return drawing


def _delivering(original: Callable[..., Any]) -> Callable[..., Any]:
    def delivering(iterator: Any) -> Any:
        try:
            batch = original(iterator)
        except StopIteration:
            _guard.run(_ended, iterator)
            raise
        _guard.run(_arrived, iterator, batch)
        return batch

    return delivering


def _wrap(owner: Any, method: str, wrap: Callable[[Any], Callable[..., Any]]) -> None:
    original = getattr(owner, method)
    wrapped = wrap(original)

    @functools.wraps(original)
    def unless_traced(*args: Any, **kwargs: Any) -> Any:
        return (original if is_tracing() else wrapped)(*args, **kwargs)

    never_compile(unless_traced)
    never_compile(wrapped)
    setattr(owner, method, unless_traced)


def install() -> None:
    iterator, fetchers = dataloader._BaseDataLoaderIter, _utils.fetch
    _wrap(dataloader.DataLoader, "__iter__", _opening)
    _wrap(iterator, "__init__", _making)
    _wrap(iterator, "_next_index", _drawing)
    _wrap(iterator, "__next__", _delivering)
    # A stream's workers are told apart by their seeds, so those stay as they are.
    for kind, is_seeded in (
        (fetchers._MapDatasetFetcher, True),
        (fetchers._IterableDatasetFetcher, False),
    ):
        _wrap(kind, "fetch", functools.partial(_checked_fetch, is_seeded=is_seeded))
    os.register_at_fork(after_in_child=shared_files.note_the_inherited)
