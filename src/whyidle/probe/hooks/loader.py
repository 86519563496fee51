"""Time spent asking a DataLoader for data."""

from __future__ import annotations

from typing import Any

from torch.utils.data import dataloader

from whyidle import marks
from whyidle.probe import frames
from whyidle.probe.hooks.timing import RAISED, Args, Hook, Kwargs, timed
from whyidle.probe.recorder import Lane, recorder
from whyidle.probe.tags import Tags
from whyidle.probe.tensors import first_tensor, leading_size

# The key and the batch size of each iterator's current pass.
_passes: Tags[tuple[int, int | None]] = Tags()


class _Input(Hook):
    name = "input wait"
    activity = marks.INPUT
    within = frozenset({marks.OTHER, marks.FORWARD, marks.OPTIMIZER, marks.COMPILED})


class Opening(_Input):
    def describe(self, lane: Lane, args: Args, kwargs: Kwargs) -> tuple[int, int, int]:
        loader, key = args[0], recorder.new_key()
        recorder.note(
            "loader",
            key=key,
            where=frames.user_line(frames.callers()),
            workers=int(loader.num_workers),
            persistent=bool(loader.persistent_workers),
        )
        return marks.OPENING, key, 0

    def finish(self, lane: Lane, args: Args, result: Any, flags: int, key: int) -> None:
        if isinstance(result, dataloader._BaseDataLoaderIter):
            loader = args[0]
            _passes.put(result, (key, getattr(loader.batch_sampler, "batch_size", None)))
        lane.mark(self.activity, flags, key)


class Fetch(_Input):
    def describe(self, lane: Lane, args: Args, kwargs: Kwargs) -> tuple[int, int, int]:
        return 0, _pass_of(args[0])[0], 0

    def finish(self, lane: Lane, args: Args, result: Any, flags: int, key: int) -> None:
        samples = 0 if result is RAISED else _samples(result, _pass_of(args[0])[1])
        lane.mark(self.activity, flags, key, samples)


def _pass_of(iterator: object) -> tuple[int, int | None]:
    # It may have been opened before the hooks were in, or by a subclass.
    return _passes.get(iterator) or _passes.put(iterator, (recorder.new_key(), None))


def _samples(batch: Any, batch_size: int | None) -> int:
    tensor = first_tensor(batch)
    if not isinstance(batch_size, int):
        return leading_size(tensor)
    # The batch need not be the first dimension, so that is trusted only to spot a short one.
    if tensor is None or tensor.is_nested or batch_size in tensor.shape[:2]:
        return batch_size
    return min(leading_size(tensor), batch_size)


def install() -> None:
    loader: Any = dataloader.DataLoader
    iterator: Any = dataloader._BaseDataLoaderIter
    loader.__iter__ = timed(loader.__iter__, Opening())
    iterator.__next__ = timed(iterator.__next__, Fetch())
