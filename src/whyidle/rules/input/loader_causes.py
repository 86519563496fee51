"""Explains a wait for a DataLoader whose inside was recorded: making, hand-off or start-up."""

from __future__ import annotations

from dataclasses import replace

from whyidle.analysis.loader.waits import LoaderWaits
from whyidle.analysis.rank_facts import RankFacts
from whyidle.changes import Changes
from whyidle.model.claims import Fix, Gain, Limit
from whyidle.model.process import Loader
from whyidle.rules.explanation import Explanation
from whyidle.rules.forecast import cold_start_ms, most_gain_ms
from whyidle.rules.input import idle_workers, worker_forecast, worker_limit, workers
from whyidle.rules.input.loader_terms import loader_call, loader_name, option_name
from whyidle.rules.wording import line_of, place, sentence
from whyidle.units import cores_text, count, milliseconds, number

# Doing without workers is advised only if it saves this share of the step.
NO_WORKERS_SHARE = 0.30
DEEP_PREFETCH = 8
# A policy: persistent workers are taken to save at least this share of the start-up.
LEAST_STARTUP_SHARE = 0.75

LESS_WORK = {
    "storage": "read less, or from faster storage: a local copy, or shards in place of small files",
    "preprocessing": "do less work per sample: decode and resize once, or augment on the GPU",
    "collate": "make collate_fn cheaper: work on whole tensors, and not sample by sample",
}
NATURES = {
    "storage": "blocked on a disk or network",
    "preprocessing": "CPU work",
    "collate": "in collate_fn",
}
_STAGE_NAMES = {"storage": "Reading", "preprocessing": "Preprocessing", "collate": "Collating"}
CHEAPER_SAMPLER = (
    "Make the sampler cheaper: work out the order once an epoch, with array operations."
)
FEWER_OBJECTS = (
    "Return a few large tensors in a small dtype, such as uint8. Arrays, lists and other "
    "objects are pickled, and each tensor is handed over on its own."
)


def explain_wait(rank: RankFacts, waits: LoaderWaits, name: str, wait_ms: float) -> Explanation:
    """Explain one of `waits.waits_ms`, of which `wait_ms` is lost."""
    explainers = {"making": _making, "handoff": _handoff, "worker_startup": _worker_startup}
    return explainers.get(name, _sampling)(rank, waits, wait_ms)


def half_to_all(gain: Gain) -> Gain:
    """Return the gain of advice to make work cheaper, which may remove only half of it."""
    return replace(gain, least_ms=gain.ms / 2)


def _worker_startup(rank: RankFacts, waits: LoaderWaits, wait_ms: float) -> Explanation:
    loader = waits.loader
    pass_ms = waits.waits_ms["worker_startup"] / waits.batches_per_step * waits.batches_per_pass
    # After each fork, the trainer also copies the pages that it writes.
    gain = Gain(wait_ms + cold_start_ms(rank, wait_ms), frees_the_loader=True)
    return Explanation(
        f"Starting and stopping {count(loader.workers, 'worker')} takes {milliseconds(pass_ms)} "
        f"for each pass of {waits.batches_per_pass:,.0f} batches.",
        (startup_fix(rank, loader, gain),),
        "worker_startup",
        loader.line,
        gain,
    )


def startup_fix(rank: RankFacts, loader: Loader, gain: Gain) -> Fix:
    if loader.persistent:
        text = "Make passes longer, or the data set's __iter__ and first read cheaper."
        return Fix(text, gain=half_to_all(gain))
    changes: Changes = {"persistent_workers": True}
    # A data set's __iter__ and its first read are run again in each pass.
    return Fix(
        loader_call(rank, changes), changes, replace(gain, least_ms=LEAST_STARTUP_SHARE * gain.ms)
    )


def _sampling(rank: RankFacts, waits: LoaderWaits, wait_ms: float) -> Explanation:
    spot = waits.sampling_spot
    batch_ms = waits.waits_ms["sampling"] / waits.batches_per_step
    gain = _gain_until_workers_limit(rank, waits, wait_ms)
    return Explanation(
        f"{place(spot, 'Choosing samples')} takes {milliseconds(batch_ms)} a batch in the trainer "
        "itself, where workers cannot help.",
        (Fix(CHEAPER_SAMPLER, gain=half_to_all(gain)),),
        "preprocessing",
        line_of(spot) or waits.loader.line,
        gain,
    )


def _gain_until_workers_limit(rank: RankFacts, waits: LoaderWaits, saved_ms: float) -> Gain:
    """Cap a gain in the trainer at the workers' pace, since they lose the time that it saves."""
    room_ms = max(rank.step.ms - waits.step_ms, 0)
    return Gain(min(saved_ms + cold_start_ms(rank, saved_ms), room_ms), frees_the_loader=True)


def _handoff(rank: RankFacts, waits: LoaderWaits, wait_ms: float) -> Explanation:
    loader = waits.loader
    batch_ms = waits.waits_ms["handoff"] / waits.batches_per_step
    if not loader.workers:
        doing = "Pinning"
    elif loader.pins:
        doing = "Receiving and pinning"
    else:
        doing = "Receiving"
    evidence = (
        f"{doing} a finished batch takes {milliseconds(batch_ms)}; "
        f"making it takes {milliseconds(waits.cost.ms)}."
    )
    usual_ms = worker_forecast.USUAL_HANDOFF_MS
    texts = [FEWER_OBJECTS]
    saved_ms = wait_ms
    if loader.workers:
        unusual_ms = waits.batches_per_step * (batch_ms - usual_ms)
        saved_ms = max(min(wait_ms, unusual_ms), 0) + _freeing_ms(rank, waits)
    if loader.workers and batch_ms < 2 * usual_ms:
        without_workers_ms = wait_ms - waits.batches_per_step * waits.cost.ms
        if rank.step.matters(without_workers_ms, NO_WORKERS_SHARE):
            gain = Gain(without_workers_ms, frees_the_loader=True)
            return Explanation(evidence, (_no_workers(rank, gain),), "handoff", loader.line, gain)
        texts.insert(0, "Even a tiny batch costs about that much, so use ones twice as large.")
        saved_ms = wait_ms / 2
    gain = _gain_until_workers_limit(rank, waits, saved_ms)
    fix = Fix(" ".join(texts), gain=half_to_all(gain))
    return Explanation(evidence, (fix,), "handoff", loader.line, gain)


def _no_workers(rank: RankFacts, gain: Gain) -> Fix:
    changes: Changes = {"num_workers": 0}
    text = f"{loader_call(rank, changes)}, or use larger batches."
    return Fix(text, changes, replace(gain, least_ms=gain.ms / worker_forecast.WORST_STEP_RATIO))


def _freeing_ms(rank: RankFacts, waits: LoaderWaits) -> float:
    """Return the time that the loop's own line takes to unmap the last batch."""
    on_the_line = (w for w in rank.host_work if w.spot and w.spot.where == waits.loader.where)
    return sum(work.ms for work in on_the_line if work.cause != "gc")


def _making(rank: RankFacts, waits: LoaderWaits, wait_ms: float) -> Explanation:
    cost = waits.cost
    stage = max(cost.stages_ms, key=cost.stages_ms.__getitem__)
    where = line_of(cost.spots[stage]) or waits.loader.line
    more_shards = idle_workers.more_shards(rank, waits)
    if more_shards:
        evidence = f"{idle_workers.evidence(waits)} {_hottest_line(waits, stage)}"
        evidence += f" It is {NATURES[stage]}."
        return Explanation(evidence, (more_shards,), "idle_workers", where, more_shards.gain)
    plan = workers.plan_workers(rank, waits)
    gain = _making_gain(rank, waits, stage, plan, wait_ms)
    limit: Limit | None = None
    if not plan.workers and not workers.keep_up_on_average(rank, waits):
        limit = "storage"
        if cost.is_mostly_cpu:
            limit = "cores"
    return Explanation(
        _making_evidence(rank, waits, stage),
        _making_fixes(rank, waits, stage, plan, gain),
        stage,
        where,
        gain,
        limit,
    )


def _making_gain(
    rank: RankFacts, waits: LoaderWaits, stage: str, plan: workers.WorkerPlan, wait_ms: float
) -> Gain:
    """Return the gain of the better of two cures: dropping this stage's work, or more workers."""
    step_ms = rank.step.ms
    cost = waits.cost
    stage_ms = cost.stages_ms[stage]
    producers = waits.busy_workers or int(rank.stats.fed_by_a_thread)
    most_ms = None
    if producers:
        without_stage_ms = waits.batches_per_step * (cost.ms - stage_ms) / producers
    else:
        host_ms = waits.batches_per_step * stage_ms * (1 + cost.queue_ms / max(cost.ms, 1e-6))
        without_stage_ms = step_ms - host_ms - cold_start_ms(rank, host_ms)
        most_ms = most_gain_ms(rank, rank.host_input_ms)
    least_ms = None
    if plan.workers:
        least_ms = step_ms - plan.step_ms
    fed_ms = workers.fed_step_ms(rank, waits) + waits.waits_ms["making"] - wait_ms
    if plan.workers:  # They are persistent too.
        fed_ms -= workers.demand_of(rank, waits).saved_startup_ms
    best_step_ms = max(min(without_stage_ms, plan.step_ms), fed_ms)
    return Gain(step_ms - best_step_ms, least_ms, most_ms, frees_the_loader=True)


def _hottest_line(waits: LoaderWaits, stage: str) -> str:
    cost = waits.cost
    spot = cost.spots[stage]
    stage_ms = cost.stages_ms[stage]
    named_ms = stage_ms
    subject = place(spot, _STAGE_NAMES[stage])
    if spot and spot.share < 0.5:
        subject = f"{_STAGE_NAMES[stage]}, led by {subject},"
    elif spot:
        named_ms *= spot.share
        if spot.called_from:
            subject += f", called from {spot.called_from},"
    return f"{subject} takes {number(named_ms)} of the {milliseconds(cost.ms)} that a batch costs."


def _making_evidence(rank: RankFacts, waits: LoaderWaits, stage: str) -> str:
    spot = waits.cost.spots[stage]
    stage_ms = waits.cost.stages_ms[stage]
    evidence = (
        f"{_hottest_line(waits, stage)} It is {NATURES[stage]}, and "
        f"{_workers_and_cores(rank, waits, stage)}."
    )
    if spot and spot.where and spot.line_share < 0.6 * spot.share:
        evidence += f" That line alone takes {milliseconds(stage_ms * spot.line_share)}."
    return evidence


def _workers_and_cores(rank: RankFacts, waits: LoaderWaits, stage: str) -> str:
    worker_count = waits.loader.workers
    if not worker_count:
        return f"{loader_name(rank)} has no workers"
    if rank.cores is None or stage == "storage":
        return f"{loader_name(rank)} has {count(worker_count, 'worker')}"
    cores = cores_text(rank.cores.per_rank)
    if worker_count == 1:
        return f"1 worker shares {cores} with the trainer"
    return f"{count(worker_count, 'worker')} share {cores} with the trainer"


def deeper_prefetch(rank: RankFacts, waits: LoaderWaits) -> Changes | None:
    """Return a larger prefetch_factor, if the workers only fall behind now and then."""
    if workers.keep_up_on_average(rank, waits) and (waits.loader.prefetch or 2) < DEEP_PREFETCH:
        return {"prefetch_factor": DEEP_PREFETCH}
    return None


def _making_fixes(
    rank: RankFacts, waits: LoaderWaits, stage: str, plan: workers.WorkerPlan, gain: Gain
) -> tuple[Fix, ...]:
    less_work = LESS_WORK[stage]
    if plan.workers:
        more_workers = _within(gain, workers.more_workers(rank, waits, plan.workers))
        if plan.keeps_up:
            return (more_workers,)
        more_workers = replace(more_workers, text=f"{more_workers.text}.")
        return more_workers, Fix(f"For more, {less_work}.")
    if workers.keep_up_on_average(rank, waits):
        return (_for_stalls(rank, waits, less_work, gain),)
    text = sentence(less_work)
    if workers.most_useful_workers(rank, waits) > waits.loader.workers and stage == "storage":
        text += " More workers would gain little."
    elif worker_limit.most_for_the_memory(rank) <= waits.loader.workers:
        text = f"There is no memory for more workers, so {less_work}."
    elif stage != "storage":
        text = f"The cores are full, so {less_work}."
    return (Fix(text, gain=half_to_all(gain)),)


def _within(whole: Gain, fix: Fix) -> Fix:
    """Keep a fix from claiming time that an earlier finding explains."""
    if fix.gain is None:
        return fix
    return replace(fix, gain=replace(fix.gain, ms=min(fix.gain.ms, whole.ms)))


def _for_stalls(rank: RankFacts, waits: LoaderWaits, less_work: str, gain: Gain) -> Fix:
    """Return the advice for workers that keep up on average."""
    first_batch_ms = workers.demand_of(rank, waits).first_batch_ms
    if first_batch_ms > waits.waits_ms["making"] / 2:
        text = "The workers keep up, but each pass waits for its first batch. Make passes longer"
        return Fix(f"{text}, or {less_work}.", gain=half_to_all(gain))
    text = (
        "The workers keep up on average, but not after a slow sample. Raise "
        f"{option_name(rank, 'prefetch_factor')}, or {less_work}."
    )
    saved = Gain(gain.ms - first_batch_ms, least_ms=0, frees_the_loader=True)
    return Fix(text, deeper_prefetch(rank, waits), saved)
