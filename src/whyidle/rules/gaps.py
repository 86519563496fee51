"""What a recorded run could not show, and why."""

from __future__ import annotations

from collections.abc import Iterator

from whyidle.analysis.facts import Facts
from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.series import known_at_s
from whyidle.analysis.steps.steady_state import SteadyState
from whyidle.analysis.steps.step_stats import StepStats
from whyidle.model.gaps import Gap, GapId, no_gpu_readings
from whyidle.model.kinds import Workload
from whyidle.model.run import Node, Run
from whyidle.model.summary import GpuReadings
from whyidle.rules.earlier import Earlier
from whyidle.units import count, duration, ranks

NOTABLE_WORK_S = 5
NOTABLE_SILENCE_S = 3
MIN_STACK_SAMPLES = 20
ENOUGH_SAMPLED_US = 2_000_000  # Unless samples have been thinned, this holds that many.

# generate() is timed by the request, which needs none of these.
_ONLY_FOR_STEPS = (GapId.INPUT_WAIT, GapId.STEP_TIME, GapId.OTHER_THREADS, GapId.SAMPLES_PER_S)


def in_the_recording(facts: Facts, earlier: Earlier) -> Iterator[Gap]:
    run = facts.run
    if run is None:
        return
    failed = {hook: why for process in run.processes for hook, why in process.failed_hooks.items()}
    for hook, why in failed.items():
        yield Gap(GapId.HOOK_FAILED, hook, f"Its hook failed and was switched off: {why}")
    for gap in run.gaps:
        if not (gap.id is GapId.GPU_READINGS and _has_gpu_logs(facts)):
            yield gap
    for reason in dict.fromkeys(process.why_not_profiled for process in run.processes):
        if reason:
            yield Gap(GapId.PROFILE, "the profile", reason)
    if any(process.profiled_from_us for process in run.processes):
        why = (
            "The profiler slows them, even after it has stopped, so they are timed only if no "
            "step came before."
        )
        yield Gap(GapId.PROFILED_STEPS, "steps from the profile on", why)


def _has_gpu_logs(facts: Facts) -> bool:
    return bool(facts.log and facts.log.gpus)


def in_the_gpu_readings(facts: Facts, earlier: Earlier) -> Iterator[Gap]:
    run = facts.run
    if run is None:
        return
    gpus = facts.gpus
    if not gpus:
        if _has_gpu_logs(facts):
            return
        if run.gpus or any(node.gpus for node in run.nodes.values()):
            yield no_gpu_readings("CUDA_VISIBLE_DEVICES hides every GPU from the job.")
        elif not any(gap.id is GapId.GPU_READINGS for gap in run.gaps):
            yield no_gpu_readings("The driver gave none before the job ended.")
        return
    if all(gpu["util_pct_mean"] is None for gpu in gpus):
        why = "The driver does not report it for this card."
        yield Gap(GapId.GPU_UTILIZATION, "GPU utilization", why)
    elif facts.stats and all(gpu["steady_util_pct_mean"] is None for gpu in gpus):
        why = "The steady state was too short to sample."
        yield Gap(GapId.STEADY_GPU_UTILIZATION, "steady GPU utilization", why)
    silence_s = _final_silence_s(run, gpus)
    if silence_s > NOTABLE_SILENCE_S:
        why = "The driver stopped answering. The GPU's figures are of the time before."
        yield Gap(GapId.LAST_GPU_READINGS, f"GPU readings of the last {duration(silence_s)}", why)
    if gpus[0]["used_by_job"] is None:
        why = "No process named a UUID that the driver knows, so all visible GPUs are listed."
        yield Gap(GapId.WHICH_GPU, "which GPU the job used", why)


def _final_silence_s(run: Run, gpus: list[GpuReadings]) -> float:
    """Return how long the host's readings go on after a GPU's have ended."""
    listed = {gpu["uuid"] for gpu in gpus}
    nodes: list[Node | Run] = [*run.nodes.values()] or [run]
    silence_s = 0.0
    for node in nodes:
        for gpu in node.gpus:
            read_unix_s = known_at_s(gpu.series, "util_pct")
            if node.host and gpu.uuid in listed and len(read_unix_s):
                silence_s = max(silence_s, float(node.host.unix_s[-1] - read_unix_s[-1]))
    return silence_s


def between_ranks(facts: Facts, earlier: Earlier) -> Iterator[Gap]:
    group = facts.group
    selection = facts.selection
    has_several = len(selection.rank_stats) > 1
    waits = "waits between ranks"
    if facts.run is None or group is None:
        if has_several:
            why = "The processes were not seen to form one process group, so each is timed alone."
            yield Gap(GapId.RANK_WAITS, waits, why)
        return
    missing = group.attempt.missing_ranks
    short = set(group.unseen_ranks) - set(missing)
    if missing:
        why = "No recording of them is in the folders that were read."
        yield Gap(GapId.MISSING_RANKS, ranks(missing), why)
    if selection.pipeline:
        why = "A stage's transfers are timed together with its waits for other stages."
        yield Gap(GapId.RANK_WAITS, "transfers between stages on their own", why)
    elif group.differs_by_design:
        why = "The ranks do different work, and are no pipeline's stages, so they are not compared."
        yield Gap(GapId.RANK_WAITS, f"{waits}, which differ by design", why)
    elif group.comparison is None and has_several and not selection.waits_are_unseen:
        why = "They have too few steps in common that hold a collective."
        yield Gap(GapId.RANK_WAITS, waits, why)
    elif group.comparison and short:
        why = "They recorded too few steps to compare with the others."
        yield Gap(GapId.SHORT_RANKS, ranks(short), why)
    if len(selection.attempts) > 1:
        why = "The ranks were started more than once. The times are those of one attempt."
        yield Gap(GapId.OTHER_ATTEMPTS, count(len(selection.attempts) - 1, "other attempt"), why)
    unsampled = sum(node.started_unix_s is None for node in facts.run.nodes.values())
    if unsampled:
        why = "No launcher ran there. Put srun in front of `whyidle run`, and not after it."
        yield Gap(GapId.UNSAMPLED_NODES, f"machine readings of {count(unsampled, 'node')}", why)


def in_the_steps(facts: Facts, earlier: Earlier) -> Iterator[Gap]:
    stats = facts.stats
    if stats is None:
        return
    if stats.steady is None:
        gaps = [Gap(GapId.STEP_TIME, "step time", "No whole step followed the warm-up.")]
    else:
        gaps = list(_in_the_phases(stats, stats.steady))
        pipeline = facts.selection.pipeline
        if pipeline and pipeline.stages[0].steady and pipeline.stages[0].steady.loader:
            gaps = [gap for gap in gaps if gap.id is not GapId.INPUT_WAIT]  # Later ones need none.
        if facts.rank:
            gaps += _in_the_causes(facts.rank)
        gaps += _in_the_step_count(stats, stats.steady)
    for gap in gaps:
        if facts.workload is not Workload.GENERATION or gap.id not in _ONLY_FOR_STEPS:
            yield gap


def _in_the_phases(stats: StepStats, steady: SteadyState) -> Iterator[Gap]:
    device = stats.process.device
    if "input" not in steady.phases_ms:
        why = (
            "No DataLoader fed the steps, and no sampled line was seen to feed the model. Loading "
            'counts as other host work unless whyidle.span("input") marks it.'
        )
        yield Gap(GapId.INPUT_WAIT, "input wait", why)
    if device is None:
        yield Gap(GapId.COPIES, "copies", "The model ran on the CPU.")
    elif not stats.on_device_clock:
        why = (
            f"No events were read from {device}. On the host's clock, time lands where the host "
            "waits, which may not be where the device works."
        )
        yield Gap(GapId.DEVICE_TIME, "device time", why)


def _in_the_causes(rank: RankFacts) -> Iterator[Gap]:
    sample_count = len(rank.sampled.samples.segment)
    if sample_count < MIN_STACK_SAMPLES:
        samples = count(sample_count, "stack sample")
        why = f"The steady state holds {samples}. A second of it gives enough."
        if rank.sampled.samples.own_us.sum() > ENOUGH_SAMPLED_US:
            why = f"These steps hold {samples}, since a long run is sampled less often."
        yield Gap(GapId.LINES, "lines to blame", why)
    if rank.steady.loader and rank.loader_waits is None:
        why = (
            "No batch was seen being made. Workers that are spawned after whyidle.start() are not "
            "recorded; under `whyidle run` they are."
        )
        yield Gap(GapId.LOADER_INSIDE, "the inside of the loader", why)
    if rank.overlap and rank.overlap.unclear_ms and rank.gpu_queue_is_unclear:
        why = (
            "The GPU's lag behind the host is ambiguous, or the host waits for something that has "
            "no events, such as another GPU."
        )
        yield Gap(GapId.IDLE_INSIDE_MODEL, "idle time inside the model", why)


def _in_the_step_count(stats: StepStats, steady: SteadyState) -> Iterator[Gap]:
    if not stats.saw_modules and "forward" in steady.phases_ms:
        why = "No module was called, so the time that leads up to backward counts as forward."
        yield Gap(GapId.FORWARD, "forward on its own", why)
    if stats.fed_by_a_thread and not steady.phases_ms["input"]:
        why = (
            "A thread drains the loader, and the trainer never blocked on it. A wait by polling, "
            "join() or SimpleQueue would count as other host work."
        )
        yield Gap(GapId.PREFETCH_THREAD_WAIT, "some kinds of input wait", why)
    if stats.skipped_count:
        why = (
            f"The run is long, so phases and waits between ranks are estimated from "
            f"{stats.count - stats.skipped_count:,} of its steps. Every step's length counts."
        )
        yield Gap(GapId.ESTIMATED_PHASES, "every step's phases", why)
    if stats.late_compile_count:
        why = f"The step times leave out {count(stats.late_compile_count, 'such step')}."
        yield Gap(GapId.RECOMPILED_STEPS, "steps that compiled again", why)
    if stats.work_outside_steps_s > max(steady.step_ms.sum() / 1000, NOTABLE_WORK_S):
        why = (
            "Loading and model calls before the first step, or after the last, took longer than "
            "the steps did. The verdict is about the steps alone."
        )
        what = f"{duration(stats.work_outside_steps_s)} of work outside the steps"
        yield Gap(GapId.WORK_OUTSIDE_STEPS, what, why)
    if stats.steps_on_other_threads:
        steps = count(stats.steps_on_other_threads, "step")
        why = f"They took {steps} more. Only the busiest thread is reported."
        yield Gap(GapId.OTHER_THREADS, "steps on other threads", why)
    if steady.samples_per_s is None:
        why = "No batch size was found. whyidle.step(samples=) gives one."
        yield Gap(GapId.SAMPLES_PER_S, "samples per second", why)
