"""Measures the work in the timed steps: their samples, their tokens, and the size of those."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from whyidle.analysis.arrays import distinct, latest, quantiles
from whyidle.analysis.stages import passes
from whyidle.analysis.steps.alike_steps import same_for_alike_steps
from whyidle.analysis.steps.cut_steps import BY_HAND
from whyidle.analysis.steps.padding import Padding, measure_padding
from whyidle.analysis.steps.step_ends import MODEL, main_model_calls
from whyidle.analysis.steps.step_table import StepTable
from whyidle.analysis.steps.tokens import (
    TokenCount,
    count_tokens,
    count_tokens_by_pad_id,
    error_of_mean,
    ids_are_padded,
)
from whyidle.journal import marks
from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.process import Process, no_notes

# Calls without gradients are part of the loop, and no evaluation, if this share of steps has one.
ACTING_STEP_SHARE = 0.2


@dataclass(frozen=True)
class InputLayout:
    """The model's first input, where that does not begin with the batch dimension."""

    name: str
    shape: list[int]
    dtype: str

    @property
    def is_time_first(self) -> bool:
        return self.name == "time_first"


@dataclass(frozen=True)
class Acting:
    """The model calls without gradients between updates, such as an agent's on its environments."""

    batch_size: float
    samples_per_step: float


@dataclass(frozen=True)
class WorkDone:
    """What the timed steps worked on. Elements are those of the first model's first input."""

    samples_per_s: float | None
    samples_from: str | None
    batch_size: int | None  # The samples in a typical step.
    tokens_per_s: float | None
    tokens_from: str | None
    tokens: TokenCount | None  # As the probe counted them, whatever the job declared.
    is_padded: bool | None
    padding: Padding | None
    elements_per_step: float | None
    elements_per_sample: float | None
    elements_error: float | None  # The standard error of the elements in a step, as a share.
    layout: InputLayout | None
    acting: Acting | None
    backward_passes_per_step: float | None


def measure_work(table: StepTable, process: Process) -> WorkDone:
    """Return the work of a table that has at least one timed step."""
    steady_s = table.steady_us / 1e6
    if process.notes is not no_notes or passes.has_transfers(process):
        return _work_in(table, process, steady_s)
    work = _work_in_one_second(table)
    return replace(
        work,
        samples_per_s=_ratio(work.samples_per_s or 0, steady_s),
        tokens_per_s=_ratio(work.tokens_per_s or 0, steady_s),
    )


@same_for_alike_steps
def _work_in_one_second(table: StepTable) -> WorkDone:
    """Return the work of one of many ranks, whose notes are not read."""
    return _work_in(table, Process(0, "", 0, 0), 1)


def _work_in(table: StepTable, process: Process, steady_s: float) -> WorkDone:
    timeline = table.timeline
    fetches = timeline.completes(marks.INPUT) & ~np.roll(table.not_training, 1)
    fetches &= ~timeline.has(marks.OPENING)
    calls = training_calls(table)
    first_calls = calls & opens_a_micro_batch(table, calls, process)
    samples, samples_from = _samples_per_step(table, fetches, first_calls)
    sample_count = float(samples[table.timed].sum())

    keys = distinct(timeline.key[first_calls & table.in_steady])
    of_first_model = timeline.about(*MODEL) & np.isin(timeline.key, keys)
    call_ends = of_first_model & timeline.has(marks.END) & np.roll(latest(of_first_model, calls), 1)
    elements = _sum_per_step(table, call_ends)[table.timed]
    layout = _layout_of(process, keys)

    tokens = None
    padding = None
    if table.steps.found_by != "requests":  # Those have figures of their own.
        timed_calls = calls & of_first_model & table.in_steady
        tokens = count_tokens(process, table, fetches & table.in_steady, timed_calls)
        counted = tokens or count_tokens_by_pad_id(process, table, timed_calls, _time_dim(layout))
        if counted and not _only_decodes(table, process):
            padding = measure_padding(counted, float(elements.sum()), steady_s)
    token_count, tokens_from = _tokens_in_all_steps(table, tokens)
    backward_passes = timeline.begins(marks.BACKWARD) & timeline.has(marks.GRAD)
    return WorkDone(
        samples_per_s=_ratio(sample_count, steady_s),
        samples_from=samples_from,
        batch_size=int(quantiles(samples[table.timed], 0.5)[0]) or None,
        tokens_per_s=_ratio(token_count, steady_s),
        tokens_from=tokens_from,
        tokens=tokens,
        is_padded=_is_padded(process, tokens, keys, layout),
        padding=padding,
        elements_per_step=_ratio(elements.sum(), len(elements)),
        elements_per_sample=_ratio(elements.sum(), sample_count),
        elements_error=error_of_mean(elements) if elements.any() else None,
        layout=layout,
        acting=_acting(table, calls, first_calls),
        backward_passes_per_step=_ratio(table.count(backward_passes), table.timed_count),
    )


def _ratio(amount: float | np.intp, per: float) -> float | None:
    if not amount or not per:
        return None
    return float(amount / per)


def _sum_per_step(table: StepTable, where: Mask) -> Floats:
    at = np.flatnonzero(where)
    return table.sum_per_step(at, table.timeline.size[at])


def _declared_counts(table: StepTable, counts: Ints) -> Floats:
    """Return the count that each whyidle.step() call was given, or zeros if none was made."""
    declared_counts = counts[table.timeline.begins(marks.STEP)][: len(table.steps)].astype(float)
    if not len(declared_counts):
        return np.zeros(len(table.timed))
    return declared_counts[table.rows]


def training_calls(table: StepTable) -> Mask:
    """Return the marks that begin a model call on the steps' own batches."""
    timeline = table.timeline
    calls = main_model_calls(timeline) & timeline.begins(*MODEL) & ~table.not_training
    with_grad = calls & timeline.has(marks.GRAD)
    if with_grad.any() and timeline.about(marks.BACKWARD).any():
        return with_grad  # Not a teacher's batch, or the one state that an agent acts on.
    return calls


def opens_a_micro_batch(table: StepTable, calls: Mask, process: Process) -> Mask:
    """Return the marks that no call has preceded in their micro-batch."""
    timeline = table.timeline
    new_batch = np.zeros(len(timeline), dtype=bool)
    new_batch[table.steps.edges] = True
    if passes.has_transfers(process):
        return _opens_on_a_stage(table, calls, process, new_batch)
    updates = timeline.completes(marks.OPTIMIZER)
    if np.count_nonzero(updates) <= len(table.steps):  # A GAN's backward passes share a batch.
        new_batch |= timeline.ends(marks.BACKWARD)
    return _first_after(new_batch, calls)


def _first_after(starts: Mask, calls: Mask) -> Mask:
    first: Mask = starts | np.roll(latest(starts | calls, starts & ~calls), 1)
    return first


def _opens_on_a_stage(table: StepTable, calls: Mask, process: Process, edges: Mask) -> Mask:
    """A pipeline's stage may run several forward passes in a row, and several chunks of each."""
    timeline = table.timeline
    first_keys = timeline.key[calls & _first_after(edges, calls) & table.in_steady]
    if not len(first_keys):
        return edges
    of_the_first_chunk = calls & (timeline.key == np.bincount(first_keys).argmax())
    transfers = passes.collectives(timeline, process, passes.is_a_transfer)
    transfers &= timeline.activity == marks.OTHER
    transfers |= timeline.ends(*MODEL) & np.roll(timeline.about(marks.COLLECTIVE), 1)
    starts = edges | transfers | timeline.ends(marks.BACKWARD)
    opens: Mask = of_the_first_chunk & _first_after(starts, of_the_first_chunk)
    return opens


def _samples_per_step(
    table: StepTable, fetches: Mask, first_calls: Mask
) -> tuple[Floats, str | None]:
    """Return each step's samples and their source: as declared, fetched, or given to the model."""
    declared_counts = _declared_counts(table, table.timeline.size)
    if declared_counts.any():
        return declared_counts, BY_HAND
    fetched = _sum_per_step(table, fetches)
    if fetched.all():
        return fetched, "loader"
    given = _sum_per_step(table, first_calls)
    if np.count_nonzero(fetched) * 2 > len(fetched):
        # Batches that were fetched ahead, or kept by itertools.cycle, outlast the loader.
        after_the_loader = np.flatnonzero(fetched)[-1] + 1
        fetched[after_the_loader:] = given[after_the_loader:]
        return fetched, "loader"
    if not given[0] and len(given) > 1:  # The first call is what shows the batch dimension.
        given[0] = given[1]
    has_call = table.steps_with(np.flatnonzero(first_calls))
    if not given[table.timed].any() or not given[table.timed & has_call].all():
        return np.zeros(len(given)), None
    return given, "model"


def _tokens_in_all_steps(table: StepTable, counted: TokenCount | None) -> tuple[float, str | None]:
    declared = float(_declared_counts(table, table.timeline.key)[table.timed].sum())
    if declared:
        return declared, BY_HAND
    if counted:
        return counted.real, counted.source
    return 0.0, None


def _layout_of(process: Process, keys: Ints) -> InputLayout | None:
    for note in process.notes("layout"):
        if note["key"] in keys:
            return InputLayout(note["layout"], note["shape"], note["dtype"])
    return None


def _is_padded(
    process: Process, tokens: TokenCount | None, keys: Ints, layout: InputLayout | None
) -> bool | None:
    if tokens:
        return tokens.real < tokens.padded
    if len(keys) != 1:
        return None
    return ids_are_padded(process, int(keys[0]), _time_dim(layout))


def _only_decodes(table: StepTable, process: Process) -> bool:
    """Return whether inputs repeat earlier ones. A run of one token is then the model's answer."""
    if table.timeline.about(marks.BACKWARD).any():
        return False
    return any(note["is_repeated"] for note in process.notes("prefix"))


def _time_dim(layout: InputLayout | None) -> int:
    if layout and layout.is_time_first:
        return 0
    return 1


def _acting(table: StepTable, trained: Mask, first_calls: Mask) -> Acting | None:
    timeline = table.timeline
    calls = main_model_calls(timeline) & timeline.begins(*MODEL) & table.in_steady
    at = np.flatnonzero(calls & ~trained & (timeline.size > 0))
    if not len(at):
        return None
    # A target network, or a teacher, gets the training batch or one of its parts.
    trained_sizes = np.union1d(timeline.size[first_calls], _sum_per_step(table, first_calls))
    on_others = at[~np.isin(timeline.size[at], trained_sizes)]
    for segments in (on_others, at):
        if np.count_nonzero(table.steps_with(segments)) >= ACTING_STEP_SHARE * table.timed_count:
            sizes = timeline.size[segments]
            total = float((sizes * table.weights[segments]).sum())
            return Acting(float(np.median(sizes)), total / table.timed_count)
    return None
