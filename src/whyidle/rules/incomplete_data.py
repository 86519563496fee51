"""INCOMPLETE_DATA: too little to judge. Each case says what is missing, and how to get it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from whyidle.analysis.facts import Facts
from whyidle.analysis.machine.log_facts import LogFacts
from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.ranks.group import RankGroup
from whyidle.analysis.series import FEWEST_SAMPLES
from whyidle.analysis.stages.bubble import PipelineTimes
from whyidle.analysis.steps.step_stats import StepStats
from whyidle.analysis.traces.totals import DeviceTotals, HostTotals, TraceTotals
from whyidle.analysis.traces.trace_facts import Defect
from whyidle.model.claims import Claim, Fix, Source
from whyidle.model.kinds import INCOMPLETE_DATA, WAITING_FOR_REQUESTS, Role
from whyidle.model.run import Run
from whyidle.rules.earlier import Earlier
from whyidle.rules.machine.monitors import advice_on
from whyidle.rules.wording import LOG_FOR_LONGER, PROFILE_AGAIN, WHY_UNRECORDED, of_the_step
from whyidle.units import count, microseconds, ranks

# With this much of the step in collectives that cannot be split, "healthy" would be a guess.
MIN_UNJUDGED_SHARE = 0.20

_RECORD_ALL = "Copy or record all of it."
_RECORD_CPU_AND_CUDA = (
    "Pass activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], and see that the profiler does "
    "not warn of CUPTI. Or use `whyidle run --profile`."
)
_RECORD_STEPS = (
    "Use `whyidle run --profile`. With torch.profiler, record ProfilerActivity.CPU and CUDA, and "
    "call step() until the schedule is active. With nsys, pass `-t cuda,nvtx`, and capture the "
    "process that trains while it takes steps."
)


def _incomplete(headline: str, evidence: str, fix: str) -> Claim:
    return Claim(INCOMPLETE_DATA, headline, evidence, (Fix(fix),))


def in_the_run(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise INCOMPLETE_DATA for a run whose steps are too few, or cannot be judged."""
    if facts.run is None or facts.serving or facts.attached:
        return
    if facts.stats is None:
        yield _no_step(facts.run)
    elif facts.has_too_few_steps:
        yield _too_few_steps(facts.stats)
    elif facts.rank is None:
        yield _incomplete(
            "several threads take steps.",
            "Only the busiest one is timed, so the others' work looks like its own host work.",
            "Run the steps on one thread, or one process each, to get a verdict.",
        )
    elif earlier.has_a_cause_in_the_run or earlier.has(WAITING_FOR_REQUESTS):
        return
    elif not facts.rank.steady.model_ms:
        yield _incomplete(
            "the model's work was not seen.",
            "The steps hold no module call, backward pass or weight update.",
            'Wrap the model\'s work in whyidle.span("forward").',
        )
    elif facts.selection.pipeline:
        yield from _unexplained_waits(facts, facts.rank, facts.selection.pipeline.times)
    elif facts.group:
        yield from _unsplit_collectives(facts.rank, facts.group)


def _no_step(run: Run) -> Claim:
    if run.attached_to:
        return _incomplete(
            "no samples were saved.",
            "`whyidle attach` saves them as it ends. It is still at work, or was killed.",
            "Wait for it, or attach again.",
        )
    if run.status == "running":
        return _incomplete(
            "no step yet.", "The job is still starting up.", "Ask again once it is training."
        )
    if run.status != "complete":
        return _incomplete(
            "the job ended before its first step.",
            "No weight update, batch or model call was seen to finish.",
            "See the job's own output for why it ended, then run it again.",
        )
    if run.processes:
        return _incomplete(
            "no step was found.",
            "The job imported torch, but no weight update, batch or model call was seen.",
            "Call whyidle.step() once in each turn of the loop.",
        )
    return _incomplete(
        "no process reported.",
        "The job may not have imported torch. Or its Python missed the probe: it is older than "
        "3.10, ran with -I, -E or -S, had PYTHONPATH replaced, or is in a container or on "
        "another machine.",
        "Put `whyidle run` right in front of the Python that trains, or call whyidle.start() "
        "in the job.",
    )


def _too_few_steps(stats: StepStats) -> Claim:
    timed_count = 0
    if stats.steady:
        timed_count = len(stats.steady.step_ms)
    return _incomplete(
        "too few steps to judge.",
        f"The job took {count(stats.count, 'step')}; {timed_count} could be timed after warm-up.",
        "Let it run for 10 steps or more. If it did, mark each with whyidle.step().",
    )


def _unexplained_waits(facts: Facts, rank: RankFacts, times: PipelineTimes) -> Iterator[Claim]:
    """Abstain when a pipeline's step is much longer than its stages' work and its bubble."""
    unexplained_ms = times.unexplained_ms
    if facts.group and facts.group.comparison:
        unexplained_ms -= facts.group.comparison.communication_ms
    if rank.step.matters(unexplained_ms, MIN_UNJUDGED_SHARE):
        yield _incomplete(
            "the pipeline's stages wait for longer than their work explains.",
            f"Beyond that work and the bubble, they wait for {of_the_step(rank, unexplained_ms)}. "
            "Slow transfers, blocking sends and micro-batches of unequal cost all look like this.",
            "See which it is with `whyidle run --profile`.",
        )


def _unsplit_collectives(rank: RankFacts, group: RankGroup) -> Iterator[Claim]:
    """Abstain when much of the step is in collectives, and that may or may not be waiting."""
    collective_ms = rank.phase_ms("collective")
    if not rank.step.matters(collective_ms, MIN_UNJUDGED_SHARE):
        return
    evidence = f"Rank {rank.process.rank} spends {of_the_step(rank, collective_ms)} in collectives."
    if group.differs_by_design:
        yield _incomplete(
            "the ranks do different work.",
            f"{evidence} They may wait for each other by design, and no whole pipeline was seen.",
            "Record every rank, and compare their phases under `ranks` in the summary.",
        )
    elif group.unseen_ranks:
        yield _incomplete(
            f"the others may be waiting for {ranks(group.unseen_ranks)}.",
            f"{evidence} Without all ranks, waiting cannot be told from communication.",
            "Run whyidle on every node, and give `whyidle report` all their folders.",
        )
    elif group.comparison is None:
        yield _incomplete(
            "the ranks' steps do not line up.",
            evidence,
            "Let the job run for longer, or call whyidle.step() once a step on every rank.",
        )


def in_the_requests(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise INCOMPLETE_DATA for inference of which no rule had anything to say."""
    serving = facts.serving
    if serving is None:
        return
    applicable = (each for each in earlier.findings if facts.workload in each.kind.workloads)
    if any(finding.claim.source is serving.source for finding in applicable):
        return
    figures = serving.figures
    has_tokens = figures["generated_tokens"] or figures["output_tokens_per_s"]
    if serving.load and serving.load.is_logged and (has_tokens or figures["concurrency"]):
        claim = _incomplete(
            "the server had requests, but too few lines of its log show them.",
            "Each line shows one moment, and short requests come and go between two.",
            "Run `whyidle watch --metrics URL`, which counts them all.",
        )
    elif has_tokens or figures["requests"] or figures["concurrency"]:
        claim = _incomplete(
            "the server had requests, but their time cannot be split.",
            "Too few finished, or no time to a first token was recorded for them.",
            "Watch for longer, with requests that stream their answers.",
        )
    else:
        claim = _incomplete(
            "no request was finished.",
            "The server's counters did not move. An idle server has no fault to find.",
            "Watch it while it has a load.",
        )
    yield replace(claim, source=serving.source)


def in_the_trace(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise INCOMPLETE_DATA for a trace that is damaged, too short or without the GPU's work."""
    trace = facts.trace
    if trace is None:
        return
    if trace.device and trace.defect:
        claim = _defective(trace.judged, trace.device, trace.defect)
    elif trace.host and trace.defect:
        claim = _kernels_unrecorded(trace.judged, trace.host)
    elif trace.host and not earlier.has_role(Source.TRACE, Role.CAUSE):
        claim = _no_gpu_activity(trace.judged, trace.host)
    else:
        return
    yield replace(claim, source=Source.TRACE)


def _defective(trace: TraceTotals, device: DeviceTotals, defect: Defect) -> Claim:
    if defect is Defect.CUT_SHORT:
        return _incomplete(
            "the trace is cut short.",
            f"It holds the GPU's work for {microseconds(device.span_us)} of "
            f"{microseconds(trace.end_us - trace.origin_us)}, and no whole step.",
            _RECORD_ALL,
        )
    if defect is Defect.MOSTLY_UNRECORDED:
        share = device.idle_us["unrecorded"] / device.window_us
        return _incomplete(
            f"{share:.0%} of the trace is more likely missing data than idle time.",
            WHY_UNRECORDED,
            "Record again without CUDA graphs, or for fewer steps. `whyidle run` times graphs too.",
        )
    if defect is Defect.MOSTLY_STARTUP:
        return _incomplete(
            "the trace is nearly all start-up.",
            f"Set-up and the first use of kernels take {microseconds(device.startup_us)}. "
            f"Only {microseconds(device.window_us)} follows.",
            PROFILE_AGAIN,
        )
    if defect is Defect.ONLY_COPIES:
        return _nothing_recorded("The trace holds copies, but no kernel or operator.")
    evidence = "The GPU ran next to nothing while the profiler was on."
    return _incomplete("too little work to judge.", evidence, PROFILE_AGAIN)


def _nothing_recorded(evidence: str) -> Claim:
    why = "Either the profiler was not active while the model ran, or it could not record that."
    return _incomplete("the model's work was not recorded.", f"{evidence} {why}", _RECORD_STEPS)


def _kernels_unrecorded(trace: TraceTotals, host: HostTotals) -> Claim:
    evidence = f"It holds {host.launch_count:,} launches and none of their kernels."
    fix = "Record again, with no other profiler attached and with access to CUPTI."
    if trace.counts_only:
        evidence += " The profiler was reading hardware counters, which replaces kernel timing."
        fix = "Record again without profiler_metrics in the experimental config."
    elif trace.is_cut_short:
        evidence += " The file is cut short."
        fix = "Copy or record the whole trace."
    return _incomplete("the GPU's work was not recorded.", evidence, fix)


def _no_gpu_activity(trace: TraceTotals, host: HostTotals) -> Claim:
    headline = "the trace holds no GPU activity."
    if trace.is_cut_short:
        evidence = "The file is cut short, and the GPU's events come after the host's."
        return _incomplete(headline, evidence, _RECORD_ALL)
    if host.has_gpu_operators:
        evidence = "Its operators ran on a GPU, but it holds no launch or kernel."
        return _incomplete("the GPU's work was not recorded.", evidence, _RECORD_CPU_AND_CUDA)
    if not host.has_model_work:
        return _nothing_recorded("The trace holds no kernel, and none of a model's operators.")
    return _incomplete(
        headline,
        "The job ran on the CPU or another kind of device, or only the CPU was recorded.",
        "If it has a GPU, add ProfilerActivity.CUDA. `whyidle run` diagnoses a CPU job too.",
    )


def in_the_logs(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise INCOMPLETE_DATA for logs, or a watched machine, with too few GPU readings."""
    log = facts.log
    if log is None or (not log.lacks_utilization and log.reading_count >= FEWEST_SAMPLES):
        return
    if facts.sources.watched_machine:
        claim = _too_little_from_the_driver(log)
    else:
        claim = _too_little_in_a_log(log)
    yield replace(claim, source=Source.LOG)


def _too_little_from_the_driver(log: LogFacts) -> Claim:
    if not log.gpus:
        why = " ".join(gap.why for gap in log.gaps)
        return _incomplete("there are no GPU readings.", why, "`whyidle doctor` says more.")
    if log.lacks_utilization:
        return _incomplete("the driver gives no utilization.", "It does not under MIG.", "")
    return _incomplete("too few readings to judge.", "", "")


def _too_little_in_a_log(log: LogFacts) -> Claim:
    if not log.gpus:
        evidence = "These files say nothing of how busy a GPU was."
        if log.topology:
            evidence += f" They list {count(len(log.topology['cpu_affinity']), 'GPU')}"
            links = ", ".join(sorted(set(log.topology["links"].values())))
            if links:
                evidence += f", joined by {links}"
            evidence += "."
        return _incomplete("there are no GPU readings.", evidence, LOG_FOR_LONGER)
    advice = advice_on(log)
    if log.lacks_utilization:
        headline = "the log holds no utilization."
        return _incomplete(headline, advice.why_no_utilization, advice.get_utilization)
    readings = count(log.reading_count, "reading")
    evidence = f"The log holds {readings}, and each covers a second or less."
    if log.gpus[0].monitor == "tracker":  # Some versions average over half a minute.
        evidence = f"The export holds {readings}."
    return _incomplete("too few readings to judge.", evidence, advice.log_for_longer)
