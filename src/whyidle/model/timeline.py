"""One thread's marks, with its stack samples, fetches and device times."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from whyidle.journal import marks
from whyidle.model.arrays import Ints, Mask
from whyidle.model.stack import Stack


@dataclass(frozen=True)
class DeviceMarks:
    """When the device reached some of a timeline's marks, on a clock with its own origin."""

    mark: Ints
    device_us: Ints
    # How long after the mark the device was last seen not to have reached it, or marks.SPARSE or
    # marks.UNUSUAL.
    pending_us: Ints


@dataclass(frozen=True)
class Samples:
    """Samples of one thread's stack. Each stands for its `elapsed_us`, so weigh them by that."""

    host_us: Ints
    mark: Ints  # The latest at the time.
    stack: Ints  # A key of `stacks`.
    state: Ints
    elapsed_us: Ints
    gc_us: Ints  # The part of that which the garbage collector took.
    stacks: dict[int, Stack]


@dataclass(frozen=True)
class Fetches:
    """A row for each batch that one thread made: reading its samples, then collating them."""

    start_us: Ints
    mark: Ints
    index: Ints  # How many batches this thread had made before in the same pass.
    read_wall_us: Ints
    read_cpu_us: Ints
    read_queue_us: Ints  # Ready to run, and waiting for a core.
    collate_wall_us: Ints
    collate_cpu_us: Ints
    collate_queue_us: Ints
    # Of a worker: how many batches each row holds. It has the first's start, and their mean times.
    counts: Ints | None = None


@dataclass(frozen=True)
class DeviceSoFar:
    """What the fully timed steps have shown of the device, for later steps that have few events."""

    offset_us: float | None = None  # From the device's clock to the host's.
    # By the kind of segment, the mean and the spread of the device's time after the host's.
    tails_us: dict[int, tuple[float, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Trimmed:
    """What came before a timeline's first mark. A live view keeps only the latest marks."""

    steps: int = 0
    trains: bool = False  # Those were training steps, and not batches of inference.
    warmup_steps: int = 0
    collective_steps: int = 0  # The steps that held a collective.
    collectives: dict[int, int] = field(default_factory=dict)  # How many, by key.
    longest_pause_us: int = 0
    fetches: dict[int, int] = field(default_factory=dict)  # By the key of a pass.
    device: DeviceSoFar = field(default_factory=DeviceSoFar)


@dataclass(frozen=True)
class Excerpt:
    """What a long timeline left out. It has the marks of only some stretches of its steps.

    Every other step has a stand-in: a kept step with the same marks and about the same length. Its
    stack samples and fetches are all there, and refer to the stand-in's marks.
    """

    edges_us: Ints  # When each step begins, and when the last ends.
    stand_in: Ints  # For each step. A kept one is its own, unless it lies next to a seam.
    # These have a row for each kept step.
    numbers: Ints
    anchors: Ints  # A mark in it, of a kind that comes once in each step.
    draw_weights: Ints  # One over its chance, if it was drawn by a rule that all ranks share, or 0.
    are_evenly_drawn: Mask  # Those of them that are drawn whatever their length.

    seams: Ints  # The segments in which steps were left out.
    skipped_collectives: dict[int, int]  # How many, by key.
    request_places: Ints  # For each kept request for a batch: how many its pass made before it.
    sample_steps: Ints  # For each stack sample: its step, if that has a stand-in, or else -1,
    sample_shifts_us: Ints  # and how much later the same moment comes in the stand-in.
    # Each step begins at the first work after the last anchor, and not a set number of marks
    # before its own.
    is_cut_at_first_work: bool
    moments: Timeline | None  # Where steps are calls of generate(): the marks that time them all.

    @property
    def skipped_steps(self) -> int:
        return len(self.stand_in) - len(self.numbers)

    def weights_at(self, host_us: Ints) -> Ints:
        """Return how many steps those under way at these times stand for."""
        steps = np.searchsorted(self.edges_us[1:-1], host_us, "right")
        return np.bincount(self.stand_in, minlength=len(self.stand_in))[steps]


@dataclass(frozen=True)
class Timeline:
    """One thread's marks, in order. Segment `i` lasts from mark `i` to mark `i + 1`."""

    host_us: Ints
    code: NDArray[np.uint16]
    key: Ints
    size: Ints
    device_marks: DeviceMarks | None = None
    samples: Samples | None = None
    fetches: Fetches | None = None
    thread: int = 0
    trimmed: Trimmed = Trimmed()
    excerpt: Excerpt | None = None

    def __len__(self) -> int:
        return len(self.code)

    @property
    def skipped_steps(self) -> int:
        if self.excerpt is None:
            return 0
        return self.excerpt.skipped_steps

    def weights(self, at: Ints) -> Ints:
        """Return how many marks each of these stands for."""
        if self.excerpt is None:
            return np.ones(len(at), np.int64)
        return self.excerpt.weights_at(self.host_us[at])

    def count(self, where: Mask) -> int:
        """Return how many of some marks there are, with those that an excerpt left out."""
        if self.excerpt is None:
            return int(np.count_nonzero(where))
        return int(self.excerpt.weights_at(self.host_us[where]).sum())

    @cached_property
    def activity(self) -> NDArray[np.uint8]:
        return (self.code & marks.ACTIVITY_MASK).astype(np.uint8)

    @cached_property
    def subject(self) -> NDArray[np.uint8]:
        return (self.code >> marks.SUBJECT_SHIFT & marks.ACTIVITY_MASK).astype(np.uint8)

    @cached_property
    def _is_an_end(self) -> Mask:
        return self.has(marks.END)

    def has(self, flag: int) -> Mask:
        found = np.empty(len(self), dtype=bool)
        return np.bitwise_and(self.code, flag, out=found, casting="unsafe")

    def about(self, *subjects: int) -> Mask:
        found: Mask = self.subject == subjects[0]
        for subject in subjects[1:]:
            found |= self.subject == subject
        return found

    def begins(self, *subjects: int) -> Mask:
        return self.about(*subjects) > self._is_an_end

    def ends(self, *subjects: int) -> Mask:
        return self.about(*subjects) & self._is_an_end

    def completes(self, *subjects: int) -> Mask:
        return self.ends(*subjects) & ~self.has(marks.RAISED)
