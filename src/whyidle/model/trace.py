"""One process's profiler trace, as readers hand it to the analysis."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, TypeVar

from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.gaps import Gap
from whyidle.model.process import ProcessGroup

# What a device did. A graph is one that was recorded whole, without its kernels.
KERNEL, COPY, MEMSET, GRAPH = range(4)
NO_INPUTS = b"null,null,null"  # The first of every trace's inputs.

# Words in the names of types, which operators give as C++ does and collectives as torch does.
_ELEMENT_BYTES = {
    1: ("float8", "float4", "char", "byte", "bool", "int8"),
    2: ("half", "bfloat16", "short", "int16"),
    8: ("double", "long", "int64", "complex"),
    4: ("float", "int"),
}

E = TypeVar("E", bound="Events")


@dataclass(frozen=True)
class Events:
    """Things that took time, in the order in which they started."""

    start_us: Floats  # Since the trace's origin.
    end_us: Floats
    name: Ints  # Into the trace's names.
    track: Ints  # A thread, or a device's stream.
    key: Ints

    def __len__(self) -> int:
        return len(self.start_us)

    def __getitem__(self: E, rows: Mask | Ints) -> E:
        return type(self)(**{name: column[rows] for name, column in vars(self).items()})

    @property
    def duration_us(self) -> Floats:
        return self.end_us - self.start_us


@dataclass(frozen=True)
class DeviceEvents(Events):
    """A device's kernels, copies and memsets."""

    kind: Ints
    device: Ints
    size_bytes: Floats


@dataclass(frozen=True)
class Ranges(Events):
    """Operators, autograd nodes and annotations."""

    inputs: Ints  # Into the trace's inputs.
    sequence_number: Ints  # It joins a node to the operator that made it. -1 if there is none.
    forward_thread: Ints  # The profiler's number for the thread that made a node, and else 0.


@dataclass(frozen=True)
class Card:
    """A GPU, as the trace's header describes it."""

    name: str | None
    compute_capability: int | None


class Message(NamedTuple):
    """The profiler's metadata on a collective. It is on the host's call, or on the kernel."""

    start_us: float
    end_us: float
    track: int
    key: int  # The kernel's, or else 0.
    operation: str
    size_bytes: int  # Of the input or the output, whichever is larger.
    group: ProcessGroup | None
    peer: int | None  # The global rank at the other end of a send or a recv.
    rows: tuple[int, int] | None  # Received and sent, for an all-to-all with explicit splits.


@lru_cache(maxsize=256)
def element_bytes(type_name: str) -> int:
    """Return 0 for a name that is no type's."""
    name = type_name.lower()
    if name.endswith("list"):
        return 0
    sizes = (size for size, words in _ELEMENT_BYTES.items() if any(word in name for word in words))
    return next(sizes, 0)


@dataclass
class Trace:
    """One process's events. A `key` joins a kernel to its launch, and an operator to its stack."""

    work: DeviceEvents
    calls: Events  # To the CUDA or HIP runtime and driver.
    ranges: Ranges
    frames: Events  # Python functions.
    names: list[str]  # The first is empty.
    origin_us: float
    # Operators' shapes, types and values, as three JSON texts with commas between. Few are decoded.
    inputs: list[bytes] = field(default_factory=lambda: [NO_INPUTS])
    rank: int | None = None
    world_size: int | None = None
    messages: list[Message] = field(default_factory=list)
    cards: dict[int, Card] = field(default_factory=dict)
    counts_only: bool = False  # The profiler read hardware counters in place of timing kernels.
    is_cut_short: bool = False
    gaps: list[Gap] = field(default_factory=list)
