"""Time spent asking a DataLoader for data."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.utils.data import dataloader

from whyidle.journal import marks
from whyidle.probe.device_clock import device_clock
from whyidle.probe.guard import Guard
from whyidle.probe.hooks import fetch, prefetch_thread
from whyidle.probe.hooks.wrap import RAISED, Args, Hook, Kwargs, follow, timed
from whyidle.probe.metadata import conditions
from whyidle.probe.objects import Tags, first_tensor
from whyidle.probe.recorder import Lane, recorder
from whyidle.probe.stacks import frames

MOST_DATASETS = 64
# Lightning wraps a DataLoader's __init__, as the probe does.
_WRAPPERS = ("whyidle", "lightning.fabric.utilities.data", "lightning_fabric.utilities.data")


class _Pass:
    def __init__(self, key: int, batch_size: object) -> None:
        self.key = key
        self._batch_size = batch_size if isinstance(batch_size, int) else None
        self._packed: bool | None = None

    def samples_in(self, batch: Any) -> int:
        first = batch[0] if type(batch) is list and batch else batch
        if type(first) is Tensor and self._packed is not None and not first.is_nested:
            shape = first.shape
            if shape and shape[0] == self._batch_size:  # As nearly always.
                return shape[0]
        tensor = first_tensor(batch)
        leading = 0 if tensor is None else int(tensor.size(0))
        if self._batch_size is None:
            return leading
        if self._packed is None:
            self._packed = leading == 1  # Its sequences are laid end to end in one row.
        # The batch need not be the first dimension, so that is trusted only to spot a short one.
        if (
            tensor is None
            or self._packed
            or tensor.is_nested
            or self._batch_size in tensor.shape[:2]
        ):
            return self._batch_size
        return min(leading, self._batch_size)


_passes: Tags[_Pass] = Tags()
built_at: Tags[str | None] = Tags()
_file_systems: Tags[str | None] = Tags()
_lines_by_dataset: dict[int, str | None] = {}  # By id: a list takes no weak reference.


class _Input(Hook):
    name = "input wait"
    activity = marks.INPUT
    within = frozenset({marks.OTHER, marks.FORWARD, marks.OPTIMIZER, marks.COMPILED})


class Opening(_Input):
    def describe(self, lane: Lane, args: Args, kwargs: Kwargs) -> tuple[int, int, int]:
        loader, key = args[0], recorder.new_key()
        where = frames.user_line(frames.callers())
        fetch.plan_pass(where)
        lane.quick_fetches = 0
        recorder.note(
            "loader",
            key=key,
            where=where,
            built_at=built_at.get(loader),
            pins=bool(loader.pin_memory),
            iterable=loader._dataset_kind == dataloader._DatasetKind.Iterable,
            workers=int(loader.num_workers),
            persistent=bool(loader.persistent_workers),
            prefetch=loader.prefetch_factor and int(loader.prefetch_factor),
            file_system=_file_systems.get(loader),
        )
        return marks.OPENING, key, 0

    def finish(self, lane: Lane, args: Args, result: Any, flags: int, key: int) -> None:
        if isinstance(result, dataloader._BaseDataLoaderIter):
            loader = args[0]
            _passes.put(result, _Pass(key, getattr(loader.batch_sampler, "batch_size", None)))
            if workers := getattr(result, "_workers", None):
                pids = [worker.pid for worker in workers[: fetch.WATCHED_WORKERS]]
                recorder.note("workers", key=key, pids=pids)
        lane.mark(self.activity, flags, key)


class Fetch(_Input):
    def describe(self, lane: Lane, args: Args, kwargs: Kwargs) -> tuple[int, int, int]:
        if lane is not device_clock.lane:
            prefetch_thread.saw_fetch_off_the_trainer(lane)
        # It may have been opened before the hooks were in, or by a subclass.
        its_pass = _passes.get(args[0]) or _passes.put(args[0], _Pass(recorder.new_key(), None))
        return 0, its_pass.key, 0

    def finish(self, lane: Lane, args: Args, result: Any, flags: int, key: int) -> None:
        its_pass, began_us = _passes.get(args[0]), lane.now_us
        samples = its_pass.samples_in(result) if its_pass and result is not RAISED else 0
        lane.mark(marks.INPUT, flags, key, samples)
        if lane.now_us - began_us > fetch.STALL_US:
            fetch.expect_more_stalls(lane, lane.now_us - began_us)


def _note_its_line(loader: Any) -> None:
    """Accelerate and Lightning build the user's loader anew, and a fix belongs at the first."""
    line = frames.user_line(frames.callers())
    modules = (frames.library_of(frame.f_code.co_filename) for frame, _ in frames.callers())
    if next((name for name in modules if not (name or "").startswith(_WRAPPERS)), None) is None:
        _lines_by_dataset[id(loader.dataset)] = line
        if len(_lines_by_dataset) > MOST_DATASETS:
            del _lines_by_dataset[next(iter(_lines_by_dataset))]
    built_at.put(loader, _lines_by_dataset.get(id(loader.dataset), line))


def _note_its_storage(loader: Any) -> None:
    _file_systems.put(loader, conditions.file_system_of(loader.dataset))


def install() -> None:
    loader: Any = dataloader.DataLoader
    iterator: Any = dataloader._BaseDataLoaderIter
    follow(loader, "__init__", Guard("the line that builds the loader"), _note_its_line)
    follow(loader, "__init__", Guard("the data's file system"), _note_its_storage)
    loader.__iter__ = timed(loader.__iter__, Opening())
    iterator.__next__ = timed(iterator.__next__, Fetch())
