"""INPUT_BOUND: the step waits for data. Only time that the device waits is counted."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from whyidle.analysis.causes import hand_made_batches
from whyidle.analysis.loader.waits import LoaderWaits
from whyidle.analysis.stacks.host_work import HostWork
from whyidle.model.summary import Finding
from whyidle.rules.finding import Evidence, at, place
from whyidle.rules.forecast import Gain, cold_start_ms, loss, most_gain_ms
from whyidle.rules.workers import (
    USUAL_HANDOFF_MS,
    Plan,
    fed_step,
    keep_up_on_average,
    plan_workers,
    threads_to_leave_room,
)
from whyidle.units import count, milliseconds, number

# Below this share of the step, the cure rarely repays the change.
INPUT_SHARE = 0.15
# Up to this share, the cure itself must gain that much. Any loader costs a small model something.
PLAIN_SHARE = 0.30

LESS_WORK = {
    "storage": "read less, or from faster storage: a local copy, or shards in place of small files",
    "preprocessing": "do less work per sample: decode and resize once, or augment on the GPU",
    "collate": "make collate_fn cheaper: work on whole tensors, and not sample by sample",
}


class Diagnosis(NamedTuple):
    cause: str | None
    where: str | None
    evidence: str
    fix: str
    gain: Gain


def input_bound(seen: Evidence) -> Iterator[Finding]:
    collector_ms = sum(p.phases_ms.get("input", 0) for p in seen.causes.parts if p.cause == "gc")
    lost_ms = seen.unexplained_ms("input") - collector_ms
    if not seen.matters(lost_ms, INPUT_SHARE):
        return
    found = diagnose_input(seen, lost_ms)
    evidence, hidden_ms = found.evidence, seen.steady.host_input_ms - lost_ms
    if seen.causes.overlap and hidden_ms > 0.1 * lost_ms and not seen.explained_ms["input"]:
        evidence += f" Queued GPU work hides {milliseconds(hidden_ms)} a step."
    result = loss(
        seen,
        "INPUT_BOUND",
        lost_ms,
        "waits for data",
        evidence=evidence,
        fix=found.fix,
        cause=found.cause,
        where=found.where,
        gain=found.gain,
        frees_the_loader=True,
    )
    if not seen.matters(lost_ms, PLAIN_SHARE) and not seen.matters(found.gain.ms, INPUT_SHARE):
        result["severity"] = "info"
    yield result


def diagnose_input(seen: Evidence, lost_ms: float) -> Diagnosis:
    if part := hand_made_batches(seen.steady, seen.causes):
        return _hand_made(seen, part, lost_ms)
    if loading := seen.causes.loading:
        return _in_the_loader(seen, loading, lost_ms)
    return _unseen(seen, lost_ms)


def _hand_made(seen: Evidence, part: HostWork, lost_ms: float) -> Diagnosis:
    blocked_ms = part.blocked_share * part.host_ms
    # On a crowded machine the sampler gets a core mostly when the trainer gives one up.
    if seen.cores and seen.cores.off_core_share is not None:
        asleep_share = seen.cores.off_core_share - seen.cores.queue_share
        blocked_ms = min(blocked_ms, asleep_share * seen.steady.mean_ms)
    cause = "storage" if blocked_ms > part.host_ms / 2 else "preprocessing"
    return Diagnosis(
        cause,
        part.spot.where if part.spot else None,
        f"{place(part.spot, 'Code in the loop')} holds up each batch, with no DataLoader: "
        f"{milliseconds(part.host_ms)} a step in all. It is {_NATURES[cause]}.",
        f"Move that into a DataLoader with workers, or {LESS_WORK[cause]}.",
        Gain(lost_ms + cold_start_ms(seen, lost_ms), lost_ms, most_gain_ms(seen, part.host_ms)),
    )


def _in_the_loader(seen: Evidence, loading: LoaderWaits, lost_ms: float) -> Diagnosis:
    waits_ms, loader = loading.waits_ms, loading.loader
    wait = max(waits_ms, key=waits_ms.__getitem__)
    wait_ms, line = min(waits_ms[wait], lost_ms), loader.line
    if wait == "making":
        return _making(seen, loading, wait_ms)
    if wait == "handoff":
        return _handoff(seen, loading, wait_ms)
    per_batch = milliseconds(waits_ms[wait] / loading.batches_per_step)
    if wait == "worker_startup":
        per_pass_ms = waits_ms[wait] / loading.batches_per_step * loading.batches_per_pass
        return Diagnosis(
            wait,
            line,
            f"Starting and stopping {count(loader.workers, 'worker')} takes "
            f"{milliseconds(per_pass_ms)} for each pass of {loading.batches_per_pass:,.0f} "
            "batches.",
            "Make passes longer, or the data set's __iter__ and first read cheaper."
            if loader.persistent
            else f"DataLoader(persistent_workers=True){at(line)}",
            # After each fork, the trainer also copies the pages that it writes.
            Gain(wait_ms + cold_start_ms(seen, wait_ms)),
        )
    spot = loading.sampling_spot
    return Diagnosis(
        "preprocessing",
        (spot.where if spot else None) or line,
        f"{place(spot, 'Choosing samples')} takes {per_batch} a batch in the trainer itself, where "
        "workers cannot help.",
        "Make the sampler cheaper: work out the order once an epoch, with array operations.",
        _until_the_workers_limit(seen, loading, wait_ms),
    )


def _until_the_workers_limit(seen: Evidence, loading: LoaderWaits, saved_ms: float) -> Gain:
    """Time that the trainer no longer spends here is time that the workers no longer have."""
    room_ms = max(seen.steady.mean_ms - loading.step_ms, 0)
    return Gain(min(saved_ms + cold_start_ms(seen, saved_ms), room_ms))


def _handoff(seen: Evidence, loading: LoaderWaits, wait_ms: float) -> Diagnosis:
    loader, batches = loading.loader, loading.batches_per_step
    batch_ms = loading.waits_ms["handoff"] / batches
    what = "Receiving and pinning" if loader.pins else "Receiving"
    evidence = (
        f"{what if loader.workers else 'Pinning'} a finished batch takes {milliseconds(batch_ms)}; "
        f"making it takes {milliseconds(loading.cost.ms)}."
    )
    fix = (
        "Return a few large tensors in a small dtype, such as uint8. Arrays, lists and other "
        "objects are pickled, and each tensor is handed over on its own."
    )
    if loader.workers and batch_ms < 2 * USUAL_HANDOFF_MS:
        unaided_ms = wait_ms - batches * loading.cost.ms
        if seen.matters(unaided_ms, PLAIN_SHARE):
            fix = f"DataLoader(num_workers=0){at(loader.line)}, or use larger batches."
            return Diagnosis("handoff", loader.line, evidence, fix, Gain(unaided_ms))
        fix = f"Even a tiny batch costs about that much, so use larger ones. {fix}"
    if loader.workers:
        unusual_ms = min(wait_ms, batches * (batch_ms - USUAL_HANDOFF_MS))
        wait_ms = max(unusual_ms, 0) + _freeing_ms(seen, loading)
    gain = _until_the_workers_limit(seen, loading, wait_ms)
    return Diagnosis("handoff", loader.line, evidence, fix, gain)


def _freeing_ms(seen: Evidence, loading: LoaderWaits) -> float:
    """The loop's own line drops the last batch, which is as slow to unmap as it was to map."""
    on_the_line = (p for p in seen.causes.parts if p.spot and p.spot.where == loading.loader.where)
    return sum(part.ms for part in on_the_line if part.cause != "gc")


def _making(seen: Evidence, loading: LoaderWaits, wait_ms: float) -> Diagnosis:
    step_ms, cost, loader = seen.steady.mean_ms, loading.cost, loading.loader
    cause = max(cost.stages_ms, key=cost.stages_ms.__getitem__)
    stage_ms, spot = cost.stages_ms[cause], cost.spots[cause]
    makers = loader.workers or int(seen.stats.fed_by_a_thread)

    fed_step_ms = fed_step(seen, loading) + loading.waits_ms["making"] - wait_ms
    left_ms = loading.batches_per_step * (cost.ms - stage_ms)
    host_ms = loading.batches_per_step * stage_ms * (1 + cost.queue_ms / max(cost.ms, 1e-6))
    host_ms += cold_start_ms(seen, host_ms)
    without_ms = max(fed_step_ms, left_ms / makers if makers else step_ms - host_ms)
    plan = plan_workers(seen, loading)
    best_ms = max(min(without_ms, plan.step_ms), fed_step_ms)
    gain = Gain(
        step_ms - best_ms,
        step_ms - plan.step_ms if plan.workers else None,
        most_gain_ms(seen, seen.steady.host_input_ms) if not makers else None,
    )

    named_ms = stage_ms * spot.share if spot and spot.share >= 0.5 else stage_ms
    subject = place(spot, _STAGE_NAMES[cause])
    if spot and spot.called_from and spot.share >= 0.5:
        subject += f", called from {spot.called_from},"
    if spot and spot.share < 0.5:
        subject = f"{_STAGE_NAMES[cause]}, led by {subject},"
    evidence = (
        f"{subject} takes {number(named_ms)} of the {milliseconds(cost.ms)} that a batch costs. "
        f"It is {_NATURES[cause]}, and {_staffing(seen, loading, cause)}."
    )
    if spot and spot.where and spot.line_share < 0.6 * spot.share:
        evidence += f" That line alone takes {milliseconds(stage_ms * spot.line_share)}."
    line = loader.line
    where = spot.where if spot and spot.where else line
    return Diagnosis(cause, where, evidence, _fix(seen, loading, cause, plan, line), gain)


_STAGE_NAMES = {"storage": "Reading", "preprocessing": "Preprocessing", "collate": "Collating"}
_NATURES = {
    "storage": "blocked on a disk or network",
    "preprocessing": "CPU work",
    "collate": "in collate_fn",
}


def _staffing(seen: Evidence, loading: LoaderWaits, cause: str) -> str:
    workers = loading.loader.workers
    if not workers:
        return "the DataLoader has no workers"
    if seen.cores is None or cause == "storage":
        return f"the DataLoader has {count(workers, 'worker')}"
    cores = f"{seen.cores.per_rank:.3g} core{'' if seen.cores.per_rank == 1 else 's'}"
    return f"{count(workers, 'worker')} share{'s' * (workers == 1)} {cores} with the trainer"


def _fix(seen: Evidence, loading: LoaderWaits, cause: str, plan: Plan, line: str | None) -> str:
    loader, less_work = loading.loader, LESS_WORK[cause]
    if plan.workers:
        fix = f"DataLoader(num_workers={plan.workers}, persistent_workers=True){at(line)}"
        if loader.iterable and plan.workers > 1 >= loader.workers:
            fix += ", with the data set split by get_worker_info()"
        if threads := threads_to_leave_room(seen, loading, plan.workers):
            fix += f", and OMP_NUM_THREADS={threads}"
        if plan.keeps_up:
            return fix
        speedup = seen.steady.mean_ms / plan.step_ms
        return f"{_sentence(less_work)} Or fill the cores, for {speedup:.1f}x: {fix}"
    if keep_up_on_average(seen, loading):
        return (
            "The workers keep up on average, but not at the start of a pass or after a slow "
            f"sample. Raise prefetch_factor, make passes longer, or {less_work}."
        )
    if cause == "storage":
        return _sentence(less_work)
    return f"The cores are full, so {less_work}."


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def _unseen(seen: Evidence, lost_ms: float) -> Diagnosis:
    """A span marks the wait, or the loader's inside was not recorded."""
    steady, loader, cause = seen.steady, seen.steady.loader, None
    evidence = f"Waiting for batches takes {seen.of_the_step(lost_ms)}."
    where = loader.where if loader else None
    if loader is None:
        if (spot := seen.causes.input_spot) and (where := spot.where):
            evidence += f" The most goes to {place(spot, where)}."
        fix = "Prepare batches ahead of time, in other processes: a DataLoader with workers does."
    elif loader.workers and steady.opening_ms > lost_ms / 2:
        cause = "worker_startup"
        evidence += " Most of it comes at the start of each pass."
        fix = "Make passes longer." if loader.persistent else "DataLoader(persistent_workers=True)"
    else:
        evidence += f" The DataLoader has {count(loader.workers, 'worker')}."
        fix = f"If cores are free, raise num_workers. If not, {LESS_WORK['preprocessing']}."
    return Diagnosis(cause, where, evidence, fix, Gain(lost_ms))
