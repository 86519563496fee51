"""Finds the batch dimension of each model's first input, from the model's first few calls.

A model may transpose its input, so `batch_first` alone does not tell. What does is the batch size
that an RNN or an attention module then gets.
"""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from whyidle.probe.guard import Guard
from whyidle.probe.recorder import recorder
from whyidle.probe.safe_inspect import WHOLE_NUMBERS, first_tensor, named_tensors

WATCHED_CALLS = 4  # Of each model.
MAX_WAIT_CALLS = 4  # An embedding's output reaches its RNN within this many outermost calls.
MAX_NOTES = 100

_SEQUENCE_MODULES = (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)
_tensor: Any = torch._C.TensorBase  # Below the probe's own hooks on syncs.

guard = Guard("the batch dimension")


class Layout(enum.Enum):
    """Where an input keeps its samples. The values are stored in journals."""

    BATCH_FIRST = "batch_first"
    TIME_FIRST = "time_first"
    EITHER = "either"  # The model holds a time-first module that was not seen to run.
    PACKED = "packed"
    ONE_SAMPLE = "one_sample"
    NO_BATCH = "no_batch"  # The nodes of graphs, or the words of bags, lie end to end.


class ModelInput:
    """What is known of the layout of one model's first input."""

    def __init__(self, key: int) -> None:
        self.key = key
        self.calls_to_watch = WATCHED_CALLS
        self.layout = Layout.BATCH_FIRST
        self.is_batch_first = True  # Cheaper to read than a member of an enum.
        self.takes_vectors = False  # Its one sample is a vector, and not a sequence.

    def samples_in(self, tensor: torch.Tensor, arguments: Any) -> int:
        """Return a call's samples, or 0 if they cannot be told. `tensor` is its first input."""
        if self.layout is Layout.ONE_SAMPLE:
            # An agent acts on one vector, and learns from a batch of them.
            if tensor.ndim == 2 and self.takes_vectors and not tensor.is_nested:
                return tensor.shape[0]
            return 1
        if self.layout is Layout.PACKED:
            return _packed_samples(arguments) or 0
        if self.layout is Layout.NO_BATCH or tensor.is_nested or tensor.ndim < 2:
            return 0
        if self.layout is Layout.TIME_FIRST or tensor.shape[0] == tensor.shape[1]:
            return tensor.shape[1]
        return 0


class _Call(NamedTuple):
    """A model call whose input may yet reach an RNN or an attention module."""

    model: ModelInput
    shape: torch.Size
    dtype: torch.dtype
    number: int


class LayoutFinder:
    """Watches the first calls of each model, and of the sequence modules that follow them."""

    def __init__(self) -> None:
        self.waiting: list[_Call] = []  # Empty after the first steps. The hooks test just this.
        self.batches_lead = True  # No model was seen to take any other layout.
        self._calls = 0
        self._notes = 0

    def see_outermost(self, model: ModelInput, module: nn.Module, arguments: Any) -> None:
        self._calls += 1
        self.waiting[:] = [
            call for call in self.waiting if self._calls - call.number < MAX_WAIT_CALLS
        ]
        tensor = first_tensor(arguments)
        if model.calls_to_watch:
            model.calls_to_watch -= 1
            if tensor is not None and not tensor.is_nested:
                self._watch(
                    _Call(model, tensor.shape, tensor.dtype, self._calls), module, arguments
                )
        self.see_module(module, arguments)

    def see_module(self, module: nn.Module, arguments: Any) -> None:
        """Settle the waiting calls, if this module shows how many sequences there are."""
        if not issubclass(type(module), _SEQUENCE_MODULES) or torch._C._is_tracing():
            return
        sequences = _sequences_given(module, arguments)
        if sequences is None:
            return
        for call in tuple(self.waiting):  # Another thread may run a model too.
            layout = _layout_that_gives(call, *sequences)
            if layout:
                self._settle(call, layout)
        self.waiting.clear()

    def _watch(self, call: _Call, module: nn.Module, arguments: Any) -> None:
        if _packed_samples(arguments):
            self._settle(call, Layout.PACKED)
        elif _is_a_graph(call, arguments) or _is_bags(call, module):
            self._settle(call, Layout.NO_BATCH)
        elif _is_one_vector(call, module):
            call.model.takes_vectors = True
            self._settle(call, Layout.ONE_SAMPLE)
        else:
            self.waiting.append(call)
            if _may_be_sequences(call) and len(call.shape) <= 3 and _has_time_first_part(module):
                call.model.layout = Layout.EITHER
                call.model.is_batch_first = False

    def _settle(self, call: _Call, layout: Layout) -> None:
        call.model.layout = layout
        call.model.is_batch_first = layout is Layout.BATCH_FIRST
        call.model.calls_to_watch = 0
        if call.model.is_batch_first:
            return
        self.batches_lead = False
        self._notes += 1
        if self._notes <= MAX_NOTES:
            recorder.note(
                "layout",
                key=call.model.key,
                layout=layout.value,
                shape=list(call.shape),
                dtype=str(call.dtype).removeprefix("torch."),
            )


def _packed_samples(arguments: Any) -> int | None:
    """Return how many sequences the first PackedSequence holds. Its sizes are on the host."""
    args, kwargs = arguments
    for value in (*args, *kwargs.values()):
        if type(value) is PackedSequence:
            return int(_tensor.tolist(value.batch_sizes)[0])
    return None


def _sequences_given(module: nn.Module, arguments: Any) -> tuple[int, int | None] | None:
    """Return the number of sequences that the module gets, and their length if it shows one."""
    packed = _packed_samples(arguments)
    if packed:
        return packed, None
    tensor = first_tensor(arguments)
    if tensor is None or tensor.is_nested:
        return None
    shape = tensor.shape
    if issubclass(type(module), nn.RNNCellBase):
        return shape[0], None
    if len(shape) < 3:
        return 1, shape[0]
    if vars(module).get("batch_first"):
        return shape[0], shape[1]
    return shape[1], shape[0]


def _layout_that_gives(call: _Call, count: int, length: int | None) -> Layout | None:
    """Return the layout in which the call held `count` sequences, or None if two would do."""
    shape = call.shape
    if not _may_be_sequences(call):
        if count == 1 and length == shape[0] > 1 and len(shape) <= 2:
            return Layout.ONE_SAMPLE
        return Layout.BATCH_FIRST
    if shape[0] == shape[1] == count:
        return None
    # An image's channels may equal the count by chance.
    if shape[1] == count and (len(shape) <= 3 or shape[0] == length):
        return Layout.TIME_FIRST
    return Layout.BATCH_FIRST


def _may_be_sequences(call: _Call) -> bool:
    """Return whether the input has room for both a batch and a time dimension."""
    return len(call.shape) >= 3 or (len(call.shape) == 2 and call.dtype in WHOLE_NUMBERS)


def _has_time_first_part(module: nn.Module) -> bool:
    return any(
        issubclass(type(part), _SEQUENCE_MODULES) and vars(part).get("batch_first") is False
        for part in nn.Module.modules(module)
    )


def _is_a_graph(call: _Call, arguments: Any) -> bool:
    """Return whether the first input is followed by a list of edges or a sparse adjacency."""
    for _, other in named_tensors(arguments)[1:]:
        if other.ndim != 2 or len(call.shape) > 2:
            continue
        if other.layout is not torch.strided and other.shape[1] == call.shape[0]:
            return True
        if other.dtype in WHOLE_NUMBERS and other.shape[0] == 2 and call.shape[0] != 2:
            return True
    return False


def _is_bags(call: _Call, module: nn.Module) -> bool:
    if len(call.shape) != 1 or call.dtype not in WHOLE_NUMBERS:
        return False
    return any(issubclass(type(part), nn.EmbeddingBag) for part in nn.Module.modules(module))


def _is_one_vector(call: _Call, module: nn.Module) -> bool:
    """Return whether the input is just the features of the model's first linear layer."""
    if len(call.shape) != 1 or not call.dtype.is_floating_point:
        return False
    linears = (part for part in nn.Module.modules(module) if issubclass(type(part), nn.Linear))
    first = next(linears, None)
    return first is not None and vars(first).get("in_features") == call.shape[0]


layouts = LayoutFinder()
