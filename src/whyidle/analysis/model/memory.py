"""One rank's memory by part, and the largest batch that should fit."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.series import last_of, max_of
from whyidle.analysis.steps.step_ends import main_model_calls
from whyidle.analysis.steps.work_per_step import MIN_WORK_GROWTH, MODEL_EXPONENT
from whyidle.journal import marks
from whyidle.model.summary import ModelMemory

# Policies: the share of the capacity that tensors can fill. The rest is lost between blocks, and
# on the host also to the loader's batches. Measured on nanoGPT: the heap takes a fifth more.
USABLE_DEVICE_SHARE = 0.9
USABLE_HOST_SHARE = 0.7
# Beside the activations, the largest of them has its gradient, its input's, and one temporary.
TEMPORARIES = 3
# An update makes at most this many temporaries of the gradients' size, whatever the batch.
UPDATE_TEMPORARIES = 2


@dataclass(frozen=True)
class MemoryFacts:
    """The summary's figures, and the number of the models' parameters."""

    parameter_count: int | None
    parts: ModelMemory


def measure_memory(rank: RankFacts) -> MemoryFacts | None:
    """Return the parts in the sampled step that held most. They are of the rank's own device."""
    notes = rank.process.notes("model_memory")
    if not notes:
        return None
    note = max(reversed(notes), key=lambda each: (each["trains"], each.get("activation_bytes", 0)))
    batch, growth = _batch_of(rank, note)
    lasting_bytes = note["parameter_bytes"] + note["optimizer_bytes"] + note["other_bytes"]
    peak_bytes = note["peak_bytes"]
    activation_bytes = note.get("activation_bytes")
    if rank.process.device is None:
        capacity_bytes = _host_capacity_bytes(rank, peak_bytes)
        times = _times_on_the_host(note, growth, capacity_bytes)
    else:
        if peak_bytes and rank.process.usage:
            peak_bytes = max(peak_bytes, max_of(rank.process.usage, "device_peak_bytes") or 0)
        if peak_bytes and not note["trains"]:
            activation_bytes = max(peak_bytes - lasting_bytes - note["gradient_bytes"], 0)
        capacity_bytes = note["capacity_bytes"] or rank.process.device_total_bytes
        times = _times_on_a_device(note, growth, lasting_bytes, peak_bytes, capacity_bytes)
    largest_batch = None
    if batch and times is not None:
        largest_batch = max(int(batch * times), batch)  # This one does fit.
    parts = ModelMemory(
        parameters=note["parameter_bytes"],
        gradients=note["gradient_bytes"],
        optimizer=note["optimizer_bytes"],
        activations=activation_bytes,
        peak=peak_bytes,
        capacity=capacity_bytes,
        batch=batch,
        largest_batch=largest_batch,
    )
    if not note["parameter_count"]:  # They are inside compiled code.
        parts.update({"parameters": None, "gradients": None})
    return MemoryFacts(note["parameter_count"] or None, parts)


def _batch_of(rank: RankFacts, note: dict[str, Any]) -> tuple[int | None, float]:
    """Return the samples in the step's first model call, and how much larger that input gets."""
    timeline = rank.sampled.table.timeline
    calls = main_model_calls(timeline)
    begins = np.flatnonzero(calls & ~timeline.has(marks.END))
    # The sample may begin just before its first call's mark, or just after it.
    ends = np.flatnonzero(calls & timeline.has(marks.END))
    inside = ends[timeline.host_us[ends] > note["began_us"]]
    if not len(inside) or not len(begins) or begins[0] > inside[0]:
        return None, 1
    first = begins[np.searchsorted(begins, inside[0]) - 1]
    mode = marks.GRAD | marks.EVAL_MODE
    alike = (timeline.key[ends] == timeline.key[first]) & (
        timeline.code[ends] & mode == timeline.code[first] & mode
    )
    growth = timeline.size[ends][alike].max(initial=1) / max(timeline.size[inside[0]], 1)
    if growth < MIN_WORK_GROWTH:
        growth = 1
    return int(timeline.size[first]) or None, float(growth)


def _growing_bytes(note: dict[str, Any], growth: float) -> float | None:
    """Return the part of backward's peak that grows with the batch, for the longest inputs."""
    if not note.get("is_graph_seen") or note["is_checkpointed"]:
        return None  # What is recomputed is not in the graph.
    largest_bytes = max(note["largest_saved_bytes"], note["passed_bytes"])
    held_bytes = note["activation_bytes"] - note["cast_weight_bytes"]
    return float((held_bytes + TEMPORARIES * largest_bytes) * growth**MODEL_EXPONENT) or None


def _times_on_a_device(
    note: dict[str, Any],
    growth: float,
    lasting_bytes: float,
    peak_bytes: float | None,
    capacity_bytes: float | None,
) -> float | None:
    """Return how many times the batch fits, by the better of two cautious estimates."""
    if not peak_bytes or not capacity_bytes or note["spans_devices"] or peak_bytes <= lasting_bytes:
        return None
    usable_bytes = USABLE_DEVICE_SHARE * capacity_bytes
    # As if all of the peak but the lasting parts grew.
    times = (usable_bytes - lasting_bytes) / (peak_bytes - lasting_bytes)
    growing_bytes = _growing_bytes(note, growth)
    if growing_bytes is None:
        return times
    fixed_bytes = lasting_bytes + note["gradient_bytes"] + note["cast_weight_bytes"]
    update_bytes = UPDATE_TEMPORARIES * note["gradient_bytes"]
    if peak_bytes > fixed_bytes + max(growing_bytes, update_bytes + note["passed_bytes"]):
        return times  # The graph does not explain the peak.
    return max(times, float(usable_bytes - fixed_bytes) / growing_bytes)


def _times_on_the_host(
    note: dict[str, Any], growth: float, capacity_bytes: float | None
) -> float | None:
    growing_bytes = _growing_bytes(note, growth)
    if growing_bytes is None or capacity_bytes is None:
        return None
    fixed_bytes = max(note["peak_bytes"] - note["activation_bytes"], 0) + note["gradient_bytes"]
    return float(USABLE_HOST_SHARE * capacity_bytes - fixed_bytes) / growing_bytes


def _host_capacity_bytes(rank: RankFacts, own_bytes: float | None) -> float | None:
    """Return what the rank holds, with its share of what is free."""
    free_bytes = min((limit - used for used, limit in ram_bytes(rank)), default=None)
    if free_bytes is None or own_bytes is None:
        return None
    return own_bytes + max(free_bytes, 0) / rank.ranks_on_node


def ram_bytes(rank: RankFacts) -> Iterator[tuple[float, float]]:
    """Yield what is used and the limit: of the machine, and of the job's cgroup."""
    limits = (
        (rank.node.host, "ram_used_bytes", "ram_total_bytes"),
        (rank.process.usage, "group_bytes", "group_limit_bytes"),
    )
    for series, used_column, limit_column in limits:
        used_bytes = series and max_of(series, used_column)
        limit_bytes = series and last_of(series, limit_column)
        if used_bytes and limit_bytes:
            yield used_bytes, limit_bytes
