"""Estimates the memory that a container's items keep, from a few of them."""

from __future__ import annotations

import sys
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from whyidle.probe.leaks import graphs, objects
from whyidle.probe.leaks.objects import is_a

# Policies, which bound the time that one estimate takes.
SAMPLED_ITEMS = 6
MAX_PARTS = 300  # Of one item.
PARTS_PER_CONTAINER = 16
# Measured with torch 2.13: what a tensor takes on the host beside its elements.
TENSOR_OVERHEAD_BYTES = 500
SLOT_BYTES = 8  # A container's pointer to an item.

_PLAIN = (str, bytes, bytearray, int, float)


@dataclass
class Size:
    """The memory that something keeps."""

    host_bytes: float = 0
    device_bytes: float = 0
    has_graph: bool = False


def is_a_tensor(value: object) -> bool:
    return is_a(value, torch.Tensor)


def _is_an_array(value: object) -> bool:
    return is_a(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def buffer_bytes_of(value: Any) -> int:
    """Return the size of the elements that a tensor or an array keeps, or 0 for anything else."""
    if _is_an_array(value):
        return int(sys.modules["numpy"].ndarray.nbytes.__get__(value))
    if _has_a_storage(value):
        return int(value.untyped_storage().nbytes())
    return 0


def _has_a_storage(value: Any) -> bool:
    return type(value) is torch.Tensor and torch._C._has_storage(value) and not value.is_meta


def size_of_an_item(container: object) -> Size:
    """Return the mean size of a container's newest items, less whatever they share."""
    return mean_size([[key, item] for key, item in objects.last_items(container, SAMPLED_ITEMS)])


def mean_size(items: list[list[Any]]) -> Size:
    """Return the mean size of some items, each of which is a list of objects."""
    parts_by_item = [_parts_of(item) for item in items]
    owners = Counter(key for parts in parts_by_item for key in parts)
    mean = Size(host_bytes=SLOT_BYTES)
    for parts in parts_by_item:
        for key, part in parts.items():
            mean.has_graph |= part.has_graph
            # What all of them refer to, such as weights, does not grow with their number.
            if owners[key] < len(items) or len(items) == 1:
                sharers = owners[key] * len(items)
                mean.host_bytes += part.host_bytes / sharers
                mean.device_bytes += part.device_bytes / sharers
    return mean


def _parts_of(item: list[Any]) -> dict[int, Size]:
    """Return the size of each object and storage in an item, by its address."""
    parts: dict[int, Size] = {}
    waiting = [(part, 1.0) for part in item]  # Each with how many like it it stands for.
    has_opened_a_graph = False
    while waiting and len(parts) < MAX_PARTS:
        value, copies = waiting.pop()
        if value is None or id(value) in parts or is_a(value, type):
            continue
        if is_a_tensor(value):
            has_graph = graphs.has_graph(value)
            parts[id(value)] = Size(TENSOR_OVERHEAD_BYTES * copies, has_graph=has_graph)
            _add_storage(parts, value, copies)
            if has_graph and not has_opened_a_graph:
                has_opened_a_graph = True
                for saved in graphs.saved_for_backward(value):
                    _add_storage(parts, saved, 1)
            continue
        buffer_bytes = buffer_bytes_of(value) * copies
        parts[id(value)] = Size(_own_bytes(value) * copies + buffer_bytes)
        if not is_a(value, _PLAIN):
            waiting += [(part, copies) for part in objects.attributes_of(value).values()]
            inner = objects.last_items(value, PARTS_PER_CONTAINER)
            waiting += [(part, copies * objects.length_of(value) / len(inner)) for _, part in inner]
    return parts


def _add_storage(parts: dict[int, Size], tensor: torch.Tensor, copies: float) -> None:
    if not _has_a_storage(tensor):
        return
    size_bytes = buffer_bytes_of(tensor) * copies
    size = Size(device_bytes=size_bytes)
    if tensor.is_cpu:
        size = Size(host_bytes=size_bytes)
    parts[tensor.untyped_storage()._cdata] = size


def _own_bytes(value: Any) -> int:
    for base in (*_PLAIN, *objects.CONTAINERS):
        if is_a(value, base):
            return int(base.__sizeof__(value))
    return object.__sizeof__(value)
