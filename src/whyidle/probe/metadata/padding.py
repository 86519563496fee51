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
RUN_LENGTH = 3  # This many equal tokens at a row's end are rare in text, and usual in padding.

_MASK_SUFFIX = "attention_mask"  # Hugging Face's, which is set where a token is real.
_PADDING_MASKS = ("key_padding_mask", "src_key_padding_mask", "tgt_key_padding_mask")  # torch's.
_LENGTHS = ("lengths", "input_lengths", "src_lengths", "seq_lengths", "seq_lens")
_PACKED_ROW = ("position_ids", "cu_seqlens", "cu_seq_lens_q")
# torch cannot count or index every type: not uint16 or float8, for example.
_READABLE = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, *WHOLE_NUMBERS),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)


class Tokens(NamedTuple):
    """The tokens of one batch."""

    real: torch.Tensor | int
    padded: int  # The real ones and the padding.


_Counter = Callable[[torch.Tensor], torch.Tensor | int]


def _nonzeros(mask: torch.Tensor) -> Any:
    if not mask.is_cpu or mask.numel() <= ONE_THREAD_ELEMENTS:
        return torch.count_nonzero(mask)
    parts = torch.split(mask.flatten(), ONE_THREAD_ELEMENTS)
    return torch.stack([torch.count_nonzero(part) for part in parts]).sum()


def _zeros(mask: torch.Tensor) -> Any:
    return mask.numel() - _nonzeros(mask)


class TokenFinder:
    """Finds the real tokens of batches, and remembers where those of each structure keep them."""

    def __init__(self) -> None:
        self._searches: dict[object, int] = {}
        self._found: dict[object, tuple[int, _Counter]] = {}

    def tokens_in(self, named: Named) -> Tokens | None:
        data = next((tensor for _, tensor in named if tensor.ndim >= 2), None)
        if data is None:
            return None
        return _by_masks(named) or _by_other_names(named, data) or self._by_values(named, data)

    def _by_values(self, named: Named, data: torch.Tensor) -> Tokens | None:
        """Go by a tensor that was seen to mark exactly where the data is padded."""
        if data.ndim > 3 or not all(tensor.is_cpu for _, tensor in named):
            return None
        structure = tuple((tensor.ndim, tensor.dtype) for _, tensor in named)
        searches = self._searches.get(structure, 0)
        may_search = searches < MAX_SEARCHES and len(self._searches) < MAX_STRUCTURES
        if may_search and structure not in self._found:
            self._searches[structure] = searches + 1
            for index, (_, tensor) in enumerate(named):
                counter = _counter_if_it_marks_padding(tensor, data)
                if counter:
                    self._found[structure] = index, counter
                    break
        if structure not in self._found:
            return None
        index, counter = self._found[structure]
        return Tokens(counter(named[index][1]), data.shape[:2].numel())


def _by_masks(named: Named) -> Tokens | None:
    """Add up the masks with known names, as a batch of pairs has two."""
    counted = []
    for name, mask in named:
        if mask.dtype not in _READABLE:
            continue
        is_real = name.endswith(_MASK_SUFFIX) and not mask.is_floating_point()
        if (is_real or name in _PADDING_MASKS) and _covers_an_input(mask, named):
            counter = _zeros
            if is_real:
                counter = _nonzeros
            counted.append(Tokens(counter(mask), mask.numel()))
    if not counted:
        return None
    first, *others = counted
    real = sum((tokens.real for tokens in others), first.real)
    return Tokens(real, sum(tokens.padded for tokens in counted))


def _covers_an_input(mask: torch.Tensor, named: Named) -> bool:
    """Return whether it is no causal mask, and none over a cache of earlier tokens."""
    return mask.ndim == 2 and any(
        other is not mask and other.device == mask.device and _fits(mask, other)
        for _, other in named
    )


def _fits(mask: torch.Tensor, data: torch.Tensor) -> bool:
    return sorted(mask.shape) == sorted(data.shape[:2])


def _by_other_names(named: Named, data: torch.Tensor) -> Tokens | None:
    for name, tensor in named:
        if name in _LENGTHS and _may_be_lengths(tensor, data):
            return Tokens(tensor.sum(), data.shape[:2].numel())
        if name in _PACKED_ROW and data.shape[0] == 1 and data.dtype in WHOLE_NUMBERS:
            return Tokens(data.numel(), data.numel())
    return None


def _may_be_lengths(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    return tensor.ndim == 1 and tensor.dtype in WHOLE_NUMBERS and tensor.shape[0] in data.shape[:2]


def _counter_if_it_marks_padding(tensor: torch.Tensor, data: torch.Tensor) -> _Counter | None:
    """Return how to count real tokens from the tensor, if it is the data's mask or lengths."""
    if tensor is data or not data.numel():
        return None
    if tensor.dtype not in _READABLE or data.dtype not in _READABLE:
        return None
    for rows in (data.detach(), data.detach().transpose(0, 1)):
        count, width = rows.shape[:2]
        if _may_be_lengths(tensor, data) and tensor.shape[0] == count:
            if tensor.min() < 1 or tensor.max() > width:
                continue
            if _is_padding(torch.arange(width, device="cpu") >= tensor[:, None], rows):
                return torch.sum
        elif tensor.ndim == 2 and _fits(tensor, data):
            masks = (mask for mask in (tensor, tensor.t()) if mask.shape == (count, width))
            for mask in masks:
                if not ((mask == 0) | (mask == 1)).all():  # Labels are padded like the data.
                    return None
                if _is_padding(mask == 0, rows):
                    return _nonzeros
                if _is_padding(mask != 0, rows):
                    return _zeros
    return None


def _is_padding(where: torch.Tensor, rows: torch.Tensor) -> bool:
    """Return whether the places lie at the rows' ends and hold one value, and the rest do not."""
    if not where.any() or where.all(1).any() or (where[:, 1:] != where[:, :-1]).sum(1).max() > 1:
        return False
    padding = rows[where]
    return bool((padding == padding[0]).all() and (rows[~where] != padding[0]).any())


def padded_rows(ids: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Return how many rows of token ids begin or end in a run of one id, and how many there are."""
    ends = torch.stack((ids[:, :RUN_LENGTH], ids[:, -RUN_LENGTH:]))
    return (ends == ends[:, :, :1]).all(2).any(0).sum(), ids.shape[0]
