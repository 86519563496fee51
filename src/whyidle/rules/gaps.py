"""What could not be seen, and why."""

from __future__ import annotations

from collections.abc import Iterator

from whyidle.analysis.arrays import known_at_s
from whyidle.analysis.ranks.selection import RankSelection
from whyidle.analysis.steps.step_stats import StepStats
from whyidle.model.run import Node, Run
from whyidle.model.summary import Gap, GpuReadings
from whyidle.rules.finding import Evidence
from whyidle.rules.healthy import supply_is_unclear
from whyidle.units import count, duration, ranks

NOTABLE_WORK_S, NOTABLE_SILENCE_S = 5, 3
FEWEST_STACK_SAMPLES = 20


def in_the_run(run: Run, found: RankSelection, gpus: list[GpuReadings]) -> Iterator[Gap]:
    has_cards = bool(run.gpus) or any(node.gpus for node in run.nodes.values())
    failed = {hook: why for p in run.processes for hook, why in p.failed_hooks.items()}
    for hook, why in failed.items():
        yield Gap(what=hook, why=f"Its hook failed and was switched off: {why}")
    yield from run.gaps
    for why in dict.fromkeys(p.why_not_profiled for p in run.processes if p.why_not_profiled):
        yield Gap(what="the profile", why=why)
    if any(process.profiled_from_us for process in run.processes):
        why = "The profiler slows them, even after it has stopped, so they are timed only if no "
        why += "step came before."
        yield Gap(what="steps from the profile on", why=why)
    if not has_cards and not any(gap["what"] == "GPU readings" for gap in run.gaps):
        yield Gap(what="GPU readings", why="The driver gave none before the job ended.")
    if has_cards and not gpus:
        yield Gap(what="GPU readings", why="CUDA_VISIBLE_DEVICES hides every GPU from the job.")
    if gpus and all(gpu["util_pct_mean"] is None for gpu in gpus):
        yield Gap(what="GPU utilization", why="The driver does not report it for this card.")
    elif gpus and found.rank_stats and all(gpu["steady_util_pct_mean"] is None for gpu in gpus):
        yield Gap(what="steady GPU utilization", why="The steady state was too short to sample.")
    if silent_s := _silent_at_the_end_s(run, gpus):
        why = "The driver stopped answering. The GPU's figures are of the time before."
        yield Gap(what=f"GPU readings of the last {duration(silent_s)}", why=why)
    if gpus and gpus[0]["used_by_job"] is None:
        yield Gap(
            what="which GPU the job used",
            why="No process named a UUID that the driver knows, so all visible GPUs are listed.",
        )
    yield from _between_ranks(run, found)


def _silent_at_the_end_s(run: Run, gpus: list[GpuReadings]) -> float | None:
    """Against the host's readings, which end too if the launcher does."""
    listed = {gpu["uuid"] for gpu in gpus}
    silences_s = [
        float(node.host.unix_s[-1] - known_s[-1])
        for node in list[Node | Run](run.nodes.values()) or [run]
        for gpu in node.gpus
        if node.host and gpu.uuid in listed and len(known_s := known_at_s(gpu.series, "util_pct"))
    ]
    return max((time_s for time_s in silences_s if time_s > NOTABLE_SILENCE_S), default=None)


def _between_ranks(run: Run, found: RankSelection) -> Iterator[Gap]:
    group, what = found.group, "waits between ranks"
    if group is None:
        if len(found.rank_stats) > 1:
            why = "The processes were not seen to form one process group, so each is timed alone."
            yield Gap(what=what, why=why)
        return
    missing = group.attempt.missing_ranks
    if missing:
        yield Gap(what=ranks(missing), why="No recording of them is in the folders that were read.")
    if group.differs_by_design:
        why = "The ranks do different work, as a pipeline's stages do, so they are not compared."
        yield Gap(what=f"{what}, which differ by design", why=why)
    elif group.comparison is None and len(found.rank_stats) > 1:
        yield Gap(what=what, why="They have too few steps in common that hold a collective.")
    elif group.comparison and (short := set(group.unseen_ranks) - set(missing)):
        yield Gap(what=ranks(short), why="They recorded too few steps to compare with the others.")
    if len(found.attempts) > 1:
        yield Gap(
            what=count(len(found.attempts) - 1, "other attempt"),
            why="The ranks were started more than once. The times are those of one attempt.",
        )
    if unsampled := [host for host, node in run.nodes.items() if node.started_unix_s is None]:
        yield Gap(
            what=f"machine readings of {count(len(unsampled), 'node')}",
            why="No launcher ran there. Put srun in front of `whyidle run`, and not after it.",
        )


def in_the_steps(stats: StepStats, seen: Evidence | None) -> Iterator[Gap]:
    steady, device = stats.steady, stats.process.device
    if steady is None:
        yield Gap(what="step time", why="No whole step followed the warm-up.")
        return
    if "input" not in steady.phases_ms:
        yield Gap(
            what="input wait",
            why="No DataLoader fed the steps, and no sampled line was seen to feed the model. "
            'Loading is residual unless whyidle.span("input") marks it.',
        )
    if device is None:
        yield Gap(what="copies", why="The model ran on the CPU.")
    elif not stats.on_device_clock:
        yield Gap(
            what="device time",
            why=f"No events were read from {device}. On the host's clock, time lands where the "
            "host waits, which may not be where the device works.",
        )
    if seen:
        yield from _in_the_causes(seen)
    if seen and seen.causes.overlap and seen.causes.overlap.unclear_ms and supply_is_unclear(seen):
        yield Gap(
            what="idle time inside the model",
            why="The GPU's lag behind the host is ambiguous: it neither vanishes nor builds up.",
        )
    if not stats.saw_modules and "forward" in steady.phases_ms:
        yield Gap(
            what="forward on its own",
            why="No module was called, so the time that leads up to backward counts as forward.",
        )
    if stats.fed_by_a_thread and not steady.phases_ms["input"]:
        yield Gap(
            what="some kinds of input wait",
            why="A thread drains the loader, and the trainer never blocked on it. A wait by "
            "polling, join() or SimpleQueue would be residual.",
        )
    if stats.late_compile_count:
        yield Gap(
            what="steps that compiled again",
            why=f"The step times leave out {count(stats.late_compile_count, 'such step')}.",
        )
    if stats.work_outside_steps_s > max(steady.step_ms.sum() / 1000, NOTABLE_WORK_S):
        yield Gap(
            what=f"{duration(stats.work_outside_steps_s)} of work outside the steps",
            why="Loading and model calls before the first step, or after the last, took longer "
            "than the steps did. The verdict is about the steps alone.",
        )
    if stats.steps_on_other_threads:
        yield Gap(
            what="steps on other threads",
            why=f"They took {count(stats.steps_on_other_threads, 'step')} more. Only the "
            "busiest thread is reported.",
        )
    if steady.samples_per_s is None:
        yield Gap(
            what="samples per second",
            why="No batch size was found. whyidle.step(samples=) gives one.",
        )


def _in_the_causes(seen: Evidence) -> Iterator[Gap]:
    if seen.causes.sample_count < FEWEST_STACK_SAMPLES:
        yield Gap(
            what="lines to blame",
            why=f"The steady state holds {count(seen.causes.sample_count, 'stack sample')}. A "
            "second of it gives enough.",
        )
    if seen.steady.loader and seen.causes.loading is None:
        yield Gap(
            what="the inside of the loader",
            why="No batch was seen being made. Workers that are spawned after whyidle.start() are "
            "not recorded; under `whyidle run` they are.",
        )
