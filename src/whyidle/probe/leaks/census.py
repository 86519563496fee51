"""Counts what the job's containers and tensors hold, and says which have grown since last time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from whyidle.probe.leaks import graphs, objects, sizes
from whyidle.probe.leaks.sizes import Size
from whyidle.probe.leaks.walk import Place, Walk

# A policy: reading fewer objects than this copies too few pages to matter.
MIN_COPIED_ITEMS = 10_000


class Count(NamedTuple):
    """How much one object held. It refers to nothing of the job's."""

    items: int
    buffer_bytes: int
    node_number: int | None
    first_address: int  # It changes if a container is emptied, as at the end of an epoch.


Census = dict[int, Count]  # By the key of a place.


@dataclass(eq=False, repr=False)
class Holder:
    """An object that keeps memory: what it has gained, or all that forked workers would copy."""

    place: Place
    size: Size
    items: int = 0
    added_items: int = 0

    @property
    def total_bytes(self) -> float:
        return self.size.host_bytes + self.size.device_bytes


def take_census(walk: Walk) -> Census:
    census = {}
    for place in walk.places:
        value = place.value
        number = None
        if sizes.is_a_tensor(value) and graphs.has_graph(value):
            number = graphs.node_number(value)
        items = objects.length_of(value)
        buffer_bytes = sizes.buffer_bytes_of(value)
        if items or buffer_bytes or number is not None:
            census[place.key] = Count(items, buffer_bytes, number, objects.first_address(value))
    return census


def grown(walk: Walk, before: Census, now: Census, is_late: Callable[[], bool]) -> Iterator[Holder]:
    """Yield the containers that got longer, the tensors that got larger, and growing graphs."""
    in_a_grown_container: set[int] = set()
    for place in walk.places:
        if place.owner and place.owner.key in in_a_grown_container:
            in_a_grown_container.add(place.key)
        old = before.get(place.key)
        new = now.get(place.key)
        if old is None or new is None or old == new or is_late():
            continue
        if new.items > old.items and new.first_address == old.first_address:
            added = new.items - old.items
            size = _times(sizes.size_of_an_item(place.value), added * place.copies)
            yield Holder(place, size, new.items, added)
            in_a_grown_container.add(place.key)
        elif place.key in in_a_grown_container or place.copies > 1:
            continue  # It is another item than last time.
        elif new.buffer_bytes > old.buffer_bytes:
            added_share = 1 - old.buffer_bytes / new.buffer_bytes
            yield Holder(place, _times(sizes.mean_size([[place.value]]), added_share))
        elif _graph_has_grown(place, old, new):
            yield Holder(place, sizes.mean_size([[place.value]]))


def _graph_has_grown(place: Place, old: Count, new: Count) -> bool:
    if old.node_number is None or new.node_number is None:
        return False
    return graphs.extends(place.value, old.node_number)


def made_of_objects(places: list[Place], is_late: Callable[[], bool]) -> Iterator[Holder]:
    """Yield the long containers, each with the size of the Python objects in it."""
    for place in places:
        items = objects.length_of(place.value)
        if items >= MIN_COPIED_ITEMS and place.copies == 1 and not is_late():
            size = _times(sizes.size_of_an_item(place.value), items)
            yield Holder(place, size, items)


def _times(size: Size, factor: float) -> Size:
    return Size(size.host_bytes * factor, size.device_bytes * factor, size.has_graph)
