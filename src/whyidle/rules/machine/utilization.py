"""Low utilization, which is a symptom and never a cause, and GPU_UNUSED."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from whyidle.analysis.facts import Facts
from whyidle.analysis.machine import readings
from whyidle.analysis.machine.gpu_health import BUSY_PCT, IDLE_PCT, GpuHealth
from whyidle.analysis.machine.log_facts import LogFacts
from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.series import during, mean_of
from whyidle.analysis.traces.totals import DeviceTotals
from whyidle.model import kinds
from whyidle.model.claims import Basis, Bucket, Claim, Fix, Gain, Source
from whyidle.model.kinds import Role
from whyidle.rules.earlier import Earlier
from whyidle.rules.explanation import Explanation, loss_claim
from whyidle.rules.machine import idle_ends
from whyidle.rules.machine.monitors import advice_on
from whyidle.rules.wording import of_the_traced_step
from whyidle.units import count, first_few

# The same bands as TraceML's, whose users know them.
LOW_PCT = 30
MODERATE_PCT = 70
# A bursty GPU is idle, and busy, in this share of its readings each, and falls idle this often.
MIN_BURSTY_SHARE = 0.15
MIN_SWINGS = 3
# NVIDIA's driver averages over its period. Other tools read an instant, and a tracker one period in
# many, so a steady load gives 0 and 100 at random. The rarer then lasts two readings at most, on
# average; real stretches must last longer.
MIN_STRETCH_READINGS = 3
# A GPU that the job could have used is idle if nothing else keeps it busier than this.
IDLE_GPU_PCT = 10
MIN_TAKING_TURNS_SHARE = 0.25
MAX_NAMED_GPUS = 4

_USE_ALL_GPUS = Fix(
    "Train on all of them with torchrun and DistributedDataParallel, or rent fewer."
)
_RUN_WHYIDLE = Fix("`whyidle attach` or `whyidle run train.py` tells which, and names the line.")
_ON_THE_CPU = "the model runs on the CPU beside an idle GPU."
_CAUSES_WHEN_STEADY = (
    "a loader that cannot keep up; batches too small for the GPU; syncs such as .item(); other "
    "Python work in each step"
)
_CAUSES_WHEN_BURSTY = (
    "a loader that runs dry or restarts its workers; checkpoints or validation; slow storage; "
    "waiting for another rank"
)


def low_utilization(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise LOW or MODERATE utilization when a run's GPUs are 70% busy or less."""
    rank = facts.judged_rank
    if rank is None or (earlier.has(kinds.WAITING_FOR_REQUESTS) and not earlier.has_a_cause):
        return
    util_pct = readings.steady_util_pct(rank.gpus)
    if util_pct is None or util_pct > MODERATE_PCT:
        return
    evidence = "Utilization is the share of time in which any kernel runs."
    if rank.gpus[0]["used_by_job"] is False:
        evidence = "The model ran on the CPU."
        fix = "If it should use the GPU, check torch.cuda.is_available() and model.to(device)."
    elif earlier.has_a_cause:
        fix = "Fix the cause above first; utilization will follow."
    else:
        evidence += " No wait for data or copies explains it."
        fix = (
            "Give the GPU more to do at once with a larger batch, and look for syncs in the model."
        )
    yield utilization_claim("the GPU was", util_pct, evidence, Fix(fix), Source.RUN)


def utilization_claim(
    subject: str, util_pct: float, evidence: str, fix: Fix, source: Source
) -> Claim:
    headline = f"{subject} busy {util_pct:.0f}% of the time."
    if util_pct < LOW_PCT:
        return Claim(kinds.LOW_GPU_UTILIZATION, headline, evidence, (fix,), source=source)
    kind = kinds.MODERATE_GPU_UTILIZATION
    return Claim(kind, headline, evidence, (fix,), source=source, urgency="info")


def is_bursty(health: GpuHealth) -> bool:
    rarer_share = min(health.idle_share, health.busy_share)
    if rarer_share < MIN_BURSTY_SHARE or health.swings < MIN_SWINGS:
        return False
    stretch_readings = rarer_share * health.samples / health.swings
    return health.gpu.monitor == "nvidia" or stretch_readings >= MIN_STRETCH_READINGS


def swings_evidence(health: GpuHealth) -> str:
    return (
        f"{health.busy_share:.0%} of its readings are {BUSY_PCT}% or more, and "
        f"{health.idle_share:.0%} are {IDLE_PCT}% or less. It falls idle {health.swings:,} times."
    )


def likewise(names: list[str]) -> str:
    """Return a sentence that names further GPUs with the same fault."""
    if not names:
        return ""
    return f" Likewise {first_few(names, MAX_NAMED_GPUS)}."


def _underused(log: LogFacts) -> list[GpuHealth]:
    """Return each GPU that is short of work. One among busy ones is not averaged away."""
    return [health for health in log.measured if (health.util_pct or 0) <= MODERATE_PCT]


def gpu_lacks_work(log: LogFacts) -> bool:
    return bool(_underused(log)) or any(map(is_bursty, log.used))


def low_utilization_in_logs(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise the symptoms that logs show, with their likely causes."""
    log = facts.log
    if log is None:
        return
    bursty = [health for health in log.used if is_bursty(health)]
    causes = _likely_causes(log, bool(bursty), earlier)
    if bursty:
        first, *others = bursty
        evidence = swings_evidence(first) + likewise([health.name for health in others])
        if idle_ends.briefly_active([first]):
            evidence = f"{idle_ends.idle_ends_evidence(first)} {evidence}"
        yield Claim(
            kinds.BURSTY_GPU,
            f"{first.name} swings between idle and busy.",
            evidence + causes,
            (_RUN_WHYIDLE,),
            gpus=tuple(health.name for health in bursty),
            source=Source.LOG,
        )
    underused = _underused(log)
    if underused:
        yield _underused_claim(underused, len(log.measured), causes)
    if log.unused:
        yield from _unused_in_a_log(log)


def _likely_causes(log: LogFacts, is_bursty: bool, earlier: Earlier) -> str:
    text = ""
    host_is_the_limit = earlier.has(kinds.HOST_PRESSURE) or earlier.has(kinds.CPU_CONTENTION)
    if log.host and not host_is_the_limit:
        cpu_pct = mean_of(log.host, "cpu_pct", during(log.host, log.window))
        if cpu_pct is not None:
            text = f" The CPU is {cpu_pct:.0f}% busy"
            if mean_of(log.host, "io_wait_pct") is not None:
                text += " and no local disk is waited for"
            text += ", so there is room for more loader workers."
    if is_bursty:
        return f"{text} Likely causes, in order: {_CAUSES_WHEN_BURSTY}."
    return f"{text} Likely causes, in order: {_CAUSES_WHEN_STEADY}."


def _underused_claim(underused: list[GpuHealth], gpu_count: int, causes: str) -> Claim:
    underused = sorted(underused, key=lambda health: health.util_pct or 0)
    lowest = underused[0]
    evidence = f"That is over {count(lowest.samples, 'reading')}, less any idle head and tail."
    brief = idle_ends.briefly_active(underused)
    if brief:
        evidence = idle_ends.idle_ends_evidence(brief[0])
    if gpu_count > 1:
        evidence += f" The lowest is {lowest.name}, at {lowest.util_pct:.0f}%."
    util_pct = fmean(health.util_pct or 0 for health in underused)
    subject = idle_ends.subject_of(len(underused), gpu_count)
    claim = utilization_claim(subject, util_pct, evidence + causes, _RUN_WHYIDLE, Source.LOG)
    if len(brief) == len(underused):
        claim = replace(claim, headline=idle_ends.mostly_idle_headline(brief, gpu_count))
    return replace(claim, gpus=tuple(health.name for health in underused))


def _unused_in_a_log(log: LogFacts) -> Iterator[Claim]:
    names = ", ".join(health.name for health in log.unused[:MAX_NAMED_GPUS])
    if len(log.unused) > MAX_NAMED_GPUS:
        names += " and more"
    cause = None
    fix = Fix(
        "If a job was running, check torch.cuda.is_available() and model.to(device). "
        "`whyidle doctor` checks the machine."
    )
    if log.used:
        cause = "spare_gpu"
        fix = _USE_ALL_GPUS
    yield Claim(
        kinds.GPU_UNUSED,
        f"{count(len(log.unused), 'GPU')} did no work.",
        f"{names} stayed idle throughout.",
        (fix,),
        cause=cause,
        gpus=tuple(health.name for health in log.unused),
        source=Source.LOG,
        role=Role.SYMPTOM,  # It is not why the other GPUs are short of work.
    )
    if not log.used:
        util_pct = fmean(mean_of(health.gpu.series, "util_pct") or 0 for health in log.unused)
        fix = Fix(advice_on(log).log_for_longer)
        yield utilization_claim("the GPU was", util_pct, "Next to nothing ran.", fix, Source.LOG)


def model_on_cpu(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise GPU_UNUSED when the model runs on the CPU, and the job can see an idle GPU."""
    trace = facts.trace
    if facts.rank:
        yield from _run_on_the_cpu(facts.rank)
    elif trace and trace.host and trace.defect is None:
        saw_a_gpu = trace.host.traced_cuda and trace.judged.cards
        is_on_the_cpu = trace.host.has_model_work and not trace.host.has_gpu_operators
        if saw_a_gpu and is_on_the_cpu and not trace.judged.is_cut_short:
            yield Claim(
                kinds.GPU_UNUSED,
                _ON_THE_CPU,
                "The profiler was recording CUDA, and the model's operators launched nothing.",
                (Fix("Move the model and batches with .to(device)."),),
                cause="model_on_cpu",
                source=Source.TRACE,
            )


def _run_on_the_cpu(rank: RankFacts) -> Iterator[Claim]:
    idle = [gpu for gpu in rank.gpus if (gpu["util_pct_mean"] or 0) <= IDLE_GPU_PCT]
    if rank.process.device is not None or not idle or not rank.steady.model_ms:
        return
    if rank.process.settings.gpu_build is False:
        cause = "cpu_build"
        why = "but this torch was built without CUDA"
        fix = "Install a CUDA build of torch."
    else:
        cause = "model_on_cpu"
        why = "and no tensor was on it"
        fix = "Check torch.cuda.is_available(), and move the model and batches with .to(device)."
    yield Claim(
        kinds.GPU_UNUSED,
        _ON_THE_CPU,
        f"GPU {idle[0]['index']} is visible to the job, {why}.",
        (Fix(fix),),
        cause=cause,
        gain=Gain(rank.steady.model_ms),
        basis=Basis.BOUNDED,
    )


def spare_gpus(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Suggest the GPUs that a job with no other fault can see and does not use."""
    rank = facts.rank
    if rank is None or rank.process.device is None or earlier.findings:
        return
    spare = readings.spare_gpus(rank.node, rank.gpus)
    if spare and rank.model_fills_the_step:
        yield Claim(
            kinds.GPU_UNUSED,
            f"the job leaves {count(len(spare), 'GPU')} idle.",
            f"It can see GPU {', '.join(map(str, spare))}, which nothing used.",
            (_USE_ALL_GPUS,),
            cause="spare_gpu",
            role=Role.TIP,
        )


def gpus_taking_turns(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise GPU_UNUSED when a GPU waits for another of the same process for 25% of the time."""
    for loss in earlier.unexplained(Bucket.OTHER_GPU, MIN_TAKING_TURNS_SHARE):
        device = loss.measured_on
        assert isinstance(device, DeviceTotals)  # Only a trace sees a process's other GPUs.
        fix = "Keep several micro-batches in flight, or split each layer by tensor parallelism."
        held_up = of_the_traced_step(device, device.idle_us["other_gpu"])
        explanation = Explanation(
            f"GPU {device.index} is held up for {held_up} while another works, as when a model's "
            "layers are spread over them.",
            (Fix(fix),),
            "taking_turns",
        )
        what = "waits for another GPU of the same process"
        yield loss_claim(kinds.GPU_UNUSED, loss, what, explanation)
