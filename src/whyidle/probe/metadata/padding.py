"""Tells a batch's real tokens from its padding: by a mask, by lengths, or by how it is packed.

What is read of a tensor on a device comes back as a tensor there, so nothing waits for it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from whyidle.probe.safe_inspect import WHOLE_NUMBERS

Named = list[tuple[str, torch.Tensor]]

MAX_SEARCHES = 8  # For a mask or lengths with no known name, in batches of one structure.
MAX_STRUCTURES = 32
ONE_THREAD_ELEMENTS = 32768  # torch's grain size. More would wake its pool of threads.
FEATURES_READ = 4  # Of each position, where a search must copy the data from a device.

_MASK_SUFFIX = "attention_mask"  # Hugging Face's, which is set where a token is real.
_GLOBAL_TOKENS = "global_attention_mask"  # Longformer's, which is no such mask.
_PADDING_MASKS = ("key_padding_mask", "src_key_padding_mask", "tgt_key_padding_mask")  # torch's.
_LENGTHS = ("lengths", "input_lengths", "src_lengths", "seq_lengths", "seq_lens")
_PACKED_ROW = ("position_ids", "cu_seqlens", "cu_seq_lens_q")
# torch cannot count or index every type: not uint16 or float8, for example.
_READABLE = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, *WHOLE_NUMBERS),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)


class Part(NamedTuple):
    """One padded tensor of a batch. A batch of pairs has two."""

    rows: int
    width: int
    lengths: torch.Tensor  # The real tokens in each row.


_Counter = Callable[[torch.Tensor], Part]


def _set_where_real(mask: torch.Tensor) -> Part:
    rows, width = mask.shape
    if not mask.is_cpu or mask.numel() <= ONE_THREAD_ELEMENTS:
        return Part(rows, width, torch.count_nonzero(mask, 1))
    pieces = torch.split(mask, max(ONE_THREAD_ELEMENTS // width, 1))
    return Part(rows, width, torch.cat([torch.count_nonzero(piece, 1) for piece in pieces]))


def _set_where_padded(mask: torch.Tensor) -> Part:
    rows, width, padded = _set_where_real(mask)
    return Part(rows, width, width - padded)


def unpadded(tokens: int) -> Part:
    return Part(1, tokens, torch.tensor([tokens], device="cpu"))


def totals(shapes: list[list[int]], lengths: list[list[int]]) -> dict[str, Any]:
    """Return the fields of a batch's note, from each part's shape and its rows' real lengths."""
    # A job's own lengths may date from before its rows were cut.
    lengths = [
        [min(length, width) for length in each]
        for (_, width), each in zip(shapes, lengths, strict=True)
    ]
    return {
        "real": sum(map(sum, lengths)),
        "padded": sum(rows * width for rows, width in shapes),
        "shapes": shapes,
        "longest": [max(each, default=0) for each in lengths],
        "squares": sum(length * length for each in lengths for length in each),
    }


class TokenFinder:
    """Finds the real tokens of batches, and remembers where those of each structure keep them."""

    def __init__(self) -> None:
        self._searches: dict[object, int] = {}
        self._found: dict[object, _Marker] = {}

    def parts_of(self, named: Named) -> list[Part]:
        """Go by a known name, or else by a tensor that an earlier search found."""
        data = _data_in(named)
        if data is None:
            return []
        parts = _by_masks(named) or _by_other_names(named, data)
        marker = self._found.get(_structure_of(named))
        if parts or marker is None:
            return parts
        return marker.parts_of(named)

    def begin_search(self, named: Named) -> Search | None:
        """Return a search for a mask or lengths with no known name, if one is worth making."""
        data = _data_in(named)
        structure = _structure_of(named)
        searches = self._searches.get(structure, 0)
        if data is None or data.ndim > 3 or structure in self._found:
            return None
        if searches >= MAX_SEARCHES or len(self._searches) >= MAX_STRUCTURES:
            return None
        self._searches[structure] = searches + 1
        places = [at for at, (_, tensor) in enumerate(named) if _may_mark(tensor, data)]
        if not places:
            return None
        if data.ndim == 3 and not data.is_cpu:
            data = data[:, :, :FEATURES_READ]
        return Search(structure, places, [data.detach(), *(named[at][1].detach() for at in places)])

    def finish_search(self, search: Search) -> list[Part]:
        """Return the searched batch's parts. Its tensors must be on the host by now."""
        data, *candidates = search.tensors
        for place, tensor in zip(search.places, candidates, strict=True):
            marker = _marker_of(place, tensor, data)
            if marker:
                self._found[search.structure] = marker
                return [marker.part_of(tensor, data)]
        return []


class Search(NamedTuple):
    """A batch's data, followed by the tensors that may mark its padding."""

    structure: object
    places: list[int]  # Of those, among the batch's tensors.
    tensors: list[torch.Tensor]


class _Marker(NamedTuple):
    """A tensor that was seen to mark exactly where its batch's data is padded."""

    place: int
    count_mask: _Counter | None = None  # None for lengths.
    is_time_first: bool = False

    def parts_of(self, named: Named) -> list[Part]:
        data = _data_in(named)
        tensor = named[self.place][1]
        if data is None or not _may_mark(tensor, data):
            return []
        return [self.part_of(tensor, data)]

    def part_of(self, tensor: torch.Tensor, data: torch.Tensor) -> Part:
        if self.count_mask is None:
            return _by_lengths(tensor, data)
        if self.is_time_first:
            return self.count_mask(tensor.t())
        return self.count_mask(tensor)


def _data_in(named: Named) -> torch.Tensor | None:
    return next((tensor for _, tensor in named if tensor.ndim >= 2), None)


def _structure_of(named: Named) -> object:
    return tuple((tensor.ndim, tensor.dtype) for _, tensor in named)


def _by_masks(named: Named) -> list[Part]:
    parts = []
    for name, mask in named:
        if mask.dtype not in _READABLE or not mask.numel() or name == _GLOBAL_TOKENS:
            continue
        is_real = name.endswith(_MASK_SUFFIX) and not mask.is_floating_point()
        if (is_real or name in _PADDING_MASKS) and _covers_an_input(mask, named):
            count = _set_where_padded
            if is_real:
                count = _set_where_real
            parts.append(count(mask))
    return parts


def _covers_an_input(mask: torch.Tensor, named: Named) -> bool:
    """Return whether it is no causal mask, and none over a cache of earlier tokens."""
    return mask.ndim == 2 and any(
        other is not mask and other.device == mask.device and _fits(mask, other)
        for _, other in named
    )


def _fits(mask: torch.Tensor, data: torch.Tensor) -> bool:
    return sorted(mask.shape) == sorted(data.shape[:2])


def _by_other_names(named: Named, data: torch.Tensor) -> list[Part]:
    """Trust them only beside token ids. Features may have time last, or at another rate."""
    if data.dtype not in WHOLE_NUMBERS:
        return []
    for name, tensor in named:
        if name in _LENGTHS and _may_be_lengths(tensor, data):
            return [_by_lengths(tensor, data)]
        if name in _PACKED_ROW and data.shape[0] == 1:
            return [unpadded(data.numel())]
    return []


def _by_lengths(lengths: torch.Tensor, data: torch.Tensor) -> Part:
    rows = lengths.shape[0]
    if rows == data.shape[0]:
        return Part(rows, data.shape[1], lengths)
    return Part(rows, data.shape[0], lengths)


def _may_be_lengths(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    return tensor.ndim == 1 and tensor.dtype in WHOLE_NUMBERS and tensor.shape[0] in data.shape[:2]


def _may_mark(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    if tensor is data or not data.numel():
        return False
    if tensor.dtype not in _READABLE or data.dtype not in _READABLE:
        return False
    return _may_be_lengths(tensor, data) or (tensor.ndim == 2 and _fits(tensor, data))


def _marker_of(place: int, tensor: torch.Tensor, data: torch.Tensor) -> _Marker | None:
    """Return how to count real tokens from the tensor, if it is the data's mask or lengths."""
    for rows in (data, data.transpose(0, 1)):
        count, width = rows.shape[:2]
        if tensor.ndim == 1:
            if tensor.shape[0] != count or tensor.min() < 1 or tensor.max() > width:
                continue
            if _is_padding(torch.arange(width, device="cpu") >= tensor[:, None], rows):
                return _Marker(place)
            continue
        for is_time_first, mask in ((False, tensor), (True, tensor.t())):
            if mask.shape != (count, width):
                continue
            if not ((mask == 0) | (mask == 1)).all():  # Labels are padded like the data.
                return None
            if _is_padding(mask == 0, rows):
                return _Marker(place, _set_where_real, is_time_first)
            if _is_padding(mask != 0, rows):
                return _Marker(place, _set_where_padded, is_time_first)
    return None


def _is_padding(where: torch.Tensor, rows: torch.Tensor) -> bool:
    """Return whether the places lie at the rows' ends and hold one value, and the rest do not."""
    if not where.any() or where.all(1).any() or (where[:, 1:] != where[:, :-1]).sum(1).max() > 1:
        return False
    padding = rows[where]
    return bool((padding == padding[0]).all() and (rows[~where] != padding[0]).any())
