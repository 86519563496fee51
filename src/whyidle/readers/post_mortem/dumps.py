"""Reads a dump of PyTorch's flight recorder, as a pickle or as JSON."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

import msgspec

from whyidle.errors import UnreadableError
from whyidle.model.post_mortem import DEFAULT_GROUP, MAX_RANKS, Call, CodeLine, Dump
from whyidle.readers.json_values import whole_json
from whyidle.readers.post_mortem.operations import operation_named
from whyidle.readers.post_mortem.plain_pickle import MAX_OBJECTS, NotPlainDataError, load_plain
from whyidle.readers.stream import InputFile

LARGEST_BYTES = 128 << 20
# A pickle can share one large value among all its entries, so only the start of each is read.
KEPT_UNFINISHED_CALLS = 1024
KEPT_FINISHED_CALLS = 256
KEPT_FINISHED_CALLS_OF_A_GROUP = 16
KEPT_FRAMES = 64
MAX_TENSORS = 64
MAX_DIMENSIONS = 16
MAX_GROUPS = 4096

_WHAT = "a flight-recorder dump"
_CHECKPOINT = f"a checkpoint or another pickle, not {_WHAT}; nothing in it was run"
_PEER = re.compile(r"\d+(?:->|<-)(\d{1,6})")
_OUT_OF_ORDER = re.compile("send|recv|:coalesced|^gloo")

_Name = Annotated[str, msgspec.Meta(max_length=1024)]
_Int64 = Annotated[int, msgspec.Meta(ge=-(1 << 63), le=(1 << 63) - 1)]


class _Entry(msgspec.Struct):
    """One call, with the fields of every version."""

    profiling_name: _Name
    process_group: tuple[_Name, _Name] | None = None  # Its name and description, from torch 2.4.
    pg_id: _Int64 = 0
    record_id: _Int64 = 0
    collective_seq_id: _Int64 | None = None
    p2p_seq_id: _Int64 | None = None
    seq_id: _Int64 | None = None  # Up to torch 2.3, which counts sends and receives in it too.
    state: _Name = ""
    retired: bool = False
    is_p2p: bool = False
    time_created_ns: _Int64 | None = None
    timeout_ms: _Int64 | None = None
    input_sizes: Any = None
    input_dtypes: Any = None
    frames: Any = None

    @property
    def group(self) -> str:
        if self.process_group:
            return self.process_group[0]
        return str(self.pg_id)


class _Status(msgspec.Struct):
    """A group's counts. JSON has them as text."""

    last_enqueued_collective: _Int64 = -1
    last_completed_collective: _Int64 = -1


class _Contents(msgspec.Struct):
    """The whole file."""

    entries: Annotated[list[_Entry], msgspec.Meta(max_length=MAX_OBJECTS)] = []
    pg_config: Annotated[dict[str, Any], msgspec.Meta(max_length=MAX_GROUPS)] = {}
    pg_status: Annotated[dict[str, _Status], msgspec.Meta(max_length=MAX_GROUPS)] = {}


def read_pickled_dump(file: InputFile) -> Dump:
    # A checkpoint is large, and shows what it is in its first bytes.
    if not re.search(rb"entries|pg_config|profiling_name", file.raw_head):
        raise file.error(_CHECKPOINT)
    data = b"".join(file.raw_chunks(_WHAT, LARGEST_BYTES))
    try:
        value = load_plain(data)
    except NotPlainDataError:
        raise file.error(_CHECKPOINT) from None
    except UnreadableError as error:
        raise file.error(str(error)) from None
    has_the_keys = isinstance(value, dict) and {"entries", "pg_config"} & value.keys()
    if not has_the_keys and not isinstance(value, list):
        raise file.error(_CHECKPOINT)
    return _dump_of(value, file)


def read_json_dump(file: InputFile) -> Dump:
    data = whole_json(file, _WHAT, LARGEST_BYTES)
    try:
        value = msgspec.json.decode(data)
    except (msgspec.DecodeError, RecursionError):
        raise file.error(f"{_WHAT} that is cut short or damaged") from None
    return _dump_of(value, file)


def _dump_of(value: object, file: InputFile) -> Dump:
    if isinstance(value, list):  # The first version had only the entries.
        value = {"entries": value}
    try:
        contents = msgspec.convert(value, _Contents, strict=False)
        members = _members(contents.pg_config)
        calls = _calls(contents, members) or _calls_in(contents.pg_status)
    except (msgspec.ValidationError, TypeError, ValueError, LookupError) as error:
        raise file.error(f"{_WHAT} in an unknown layout ({str(error)[:200]})") from None
    times_ns = [entry.time_created_ns for entry in contents.entries if entry.time_created_ns]
    span_unix_s = None
    if times_ns:
        span_unix_s = (min(times_ns) / 1e9, max(times_ns) / 1e9)
    return Dump(file.path.absolute(), calls, members, span_unix_s)


def _members(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    members = {}
    room = 8 * MAX_RANKS
    for name, group in config.items():
        listed = group
        if isinstance(group, dict):
            listed = group["ranks"]
        if isinstance(listed, str):
            ranks = _ranks_in(listed[: 8 * MAX_RANKS])
        else:
            ranks = _checked_ranks(listed)
        room -= len(ranks)
        if room < 0:
            raise ValueError(f"over {MAX_RANKS:,} ranks")
        if ranks and name:  # gloo gives no name, and one group overwrites another.
            members[name] = ranks
    return members


@functools.lru_cache(maxsize=32)
def _ranks_in(text: str) -> tuple[int, ...]:
    """Every rank's dump lists every rank, so they share one tuple."""
    return _checked_ranks(msgspec.json.decode(text, type=list[int]))


def _checked_ranks(listed: Any) -> tuple[int, ...]:
    if not all(type(rank) is int and 0 <= rank < MAX_RANKS for rank in listed):
        raise ValueError(f"over {MAX_RANKS:,} ranks")
    return tuple(listed)


def _calls(contents: _Contents, members: dict[str, tuple[int, ...]]) -> list[Call]:
    """Return the oldest unfinished calls and the newest finished ones, in their order."""
    entries = contents.entries
    states = list(_newest_first(entries, contents.pg_status))
    unfinished = [number for number, is_finished in states if not is_finished]
    kept = dict.fromkeys(unfinished[-KEPT_UNFINISHED_CALLS:], False)
    finished_counts: Counter[str] = Counter()
    room = KEPT_FINISHED_CALLS
    for number, is_finished in states:
        group = entries[number].group
        if is_finished and room and finished_counts[group] < KEPT_FINISHED_CALLS_OF_A_GROUP:
            finished_counts[group] += 1
            room -= 1
            kept[number] = True
    calls = [_call(entries[number], kept[number]) for number in sorted(kept)]
    if entries and entries[0].collective_seq_id is None:
        return _without_private_numbers(calls, entries, members)
    return calls


def _newest_first(
    entries: list[_Entry], statuses: dict[str, _Status]
) -> Iterator[tuple[int, bool]]:
    """Yield each call's index, and whether it finished.

    The calls of a batch have no state of their own. An entry after them has, and is no call.
    """
    batch = None  # The numbers of the entry that is being passed.
    is_batch_finished = False
    completed = _last_completed(entries, statuses)
    for number in reversed(range(len(entries))):
        entry = entries[number]
        is_finished = entry.state == "completed" or entry.retired
        if not is_finished and entry.collective_seq_id and _is_in_order(entry):
            is_finished = entry.collective_seq_id <= completed.get(entry.group, 0)
        if _lacks_its_end(entry, entries[number + 1 : number + 2], statuses):
            batch = _numbers(entry)
            is_batch_finished = True
        if _numbers(entry) == batch and entry.input_sizes:
            yield number, is_finished or is_batch_finished
            continue
        batch = None
        ends_a_batch = entry.profiling_name.endswith("coalesced") and not entry.input_sizes
        if ends_a_batch:
            batch = _numbers(entry)
            is_batch_finished = is_finished
        if not (ends_a_batch and number and _numbers(entries[number - 1]) == batch):
            yield number, is_finished


def _is_in_order(entry: _Entry) -> bool:
    """NCCL runs a group's collectives one after another. Sends, and gloo's calls, may overtake."""
    return not _OUT_OF_ORDER.search(entry.profiling_name) and not entry.is_p2p


def _last_completed(entries: list[_Entry], statuses: dict[str, _Status]) -> dict[str, int]:
    """Return the number of each group's last completed collective.

    An earlier entry may never have been updated, such as one that a CUDA graph captured.
    """
    completed: dict[str, int] = {}
    for entry in entries:
        number = 0
        if entry.state == "completed" and _is_in_order(entry):
            number = entry.collective_seq_id or 0
        completed[entry.group] = max(completed.get(entry.group, 0), number)
    for entry in {entry.group: entry for entry in entries}.values():
        status = statuses.get(str(entry.pg_id))
        if status and entry.p2p_seq_id == 0:  # Otherwise it may be a send's number.
            completed[entry.group] = max(completed[entry.group], status.last_completed_collective)
    return completed


def _lacks_its_end(entry: _Entry, following: list[_Entry], statuses: dict[str, _Status]) -> bool:
    """A dump of only the active calls keeps a finished batch, and drops the entry that ends it."""
    status = statuses.get(str(entry.pg_id))
    if status is None or not re.search("send|recv", entry.profiling_name):
        return False
    if not following:
        return status.last_completed_collective == status.last_enqueued_collective > 0
    is_before_a_gap = following[0].record_id > entry.record_id + 1
    return is_before_a_gap and status.last_completed_collective >= (entry.p2p_seq_id or 0)


def _numbers(entry: _Entry) -> tuple[object, ...]:
    return entry.group, entry.collective_seq_id, entry.p2p_seq_id, entry.seq_id


def _call(entry: _Entry, is_finished: bool) -> Call:
    call = Call(
        group=entry.group,
        operation=operation_named(entry.profiling_name),
        elements=_elements(entry.input_sizes),
        frames=tuple(map(_code_line, (entry.frames or [])[:KEPT_FRAMES])),
        is_finished=is_finished,
        is_completed=entry.state == "completed",
        may_have_failed=entry.retired and entry.profiling_name.startswith("gloo:"),
    )
    if entry.input_dtypes:
        call = replace(call, dtype=_text(entry.input_dtypes[0]))
    if entry.time_created_ns and entry.timeout_ms:
        call = replace(call, issued_s=entry.time_created_ns / 1e9, timeout_s=entry.timeout_ms / 1e3)
    peer = _PEER.search(entry.profiling_name)
    if peer:
        return replace(call, peer=int(peer[1]))
    if call.is_point_to_point or call.operation is None:
        return call
    return replace(call, sequence=entry.collective_seq_id or entry.seq_id)


def _elements(sizes: Any) -> int | None:
    if not sizes or len(sizes) > MAX_TENSORS:
        return None
    shapes = [shape[:MAX_DIMENSIONS] for shape in sizes]
    return sum(map(math.prod, msgspec.convert(shapes, list[list[_Int64]])))


def _code_line(frame: Any) -> CodeLine:
    line = msgspec.convert(frame["line"], _Int64)
    return CodeLine(_text(frame["filename"]), line, _text(frame["name"]))


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("a name that is not text")
    return value[:1024]


def _without_private_numbers(
    calls: list[Call], entries: list[_Entry], members: dict[str, tuple[int, ...]]
) -> list[Call]:
    """Drop the sequence numbers of an old dump that other ranks may not share.

    Each process numbered its groups by itself, and counted its own sends with the collectives.
    """
    sending = {entry.group for entry in entries if re.search("send|recv", entry.profiling_name)}
    shared = {DEFAULT_GROUP, *members} - sending
    return [call if call.group in shared else replace(call, sequence=None) for call in calls]


def _calls_in(statuses: dict[str, _Status]) -> list[Call]:
    """Return what the counts tell, in a dump that was made without its entries."""
    status = statuses.get("0")  # Only the first group's id is sure to be its name.
    if status is None or status.last_enqueued_collective < 1:
        return []
    completed = max(status.last_completed_collective, 0)
    if completed < status.last_enqueued_collective:
        return [Call(DEFAULT_GROUP, completed + 1)]
    return [Call(DEFAULT_GROUP, completed, is_finished=True)]
