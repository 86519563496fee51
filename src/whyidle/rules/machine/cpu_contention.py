"""CPU_CONTENTION: the job itself has more threads ready to run than it has cores."""

from __future__ import annotations

from collections.abc import Iterator

from whyidle.analysis.attached.rank import AttachedRank
from whyidle.analysis.facts import Facts
from whyidle.analysis.loader.waits import LoaderWaits
from whyidle.analysis.machine.cores import Cores
from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.series import during, mean_of
from whyidle.changes import Changes
from whyidle.model.claims import Basis, Bucket, Claim, Fix, Gain, Source
from whyidle.model.kinds import CPU_CONTENTION
from whyidle.rules.earlier import Earlier
from whyidle.rules.explanation import share_of
from whyidle.rules.input.loader_terms import loader_call
from whyidle.rules.machine.utilization import gpu_lacks_work
from whyidle.rules.wording import of_the_step, place, sentence
from whyidle.units import cores_text, count

# The job's own threads must want this many times its cores, so that a neighbour's load on the
# machine is not put down to the job.
OVERSUBSCRIBED_RATIO = 1.25
MIN_CONTENTION_SHARE = 0.20
# With this many workers to a core, fewer would do as well, whatever else is wrong.
MAX_WORKERS_PER_CORE = 2
# Workers that mostly sleep, in a job that runs on less of its cores, wait for a neighbour.
OWN_CORES_SHARE = 0.75
# In a vmstat log, which knows nothing of threads.
FULL_CPU_PCT = 85

_Rank = RankFacts | AttachedRank


def cpu_contention(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise CPU_CONTENTION when the job's own threads keep the training thread off its core."""
    rank = facts.judged_rank
    if rank is None or rank.cores is None:
        return
    cores = rank.cores
    wanted = cores.wanted
    if wanted < OVERSUBSCRIBED_RATIO * cores.usable:
        return
    pool_is_too_large = (cores.threads or 1) > cores.per_rank + 0.5
    is_confined = cores.usable < min(cores.machine, wanted)
    if is_confined and not (pool_is_too_large and cores.per_rank >= 2):
        yield from _confined(rank, cores, earlier)
    elif pool_is_too_large:
        yield from _too_many_threads(rank, cores)
    elif isinstance(rank, AttachedRank):
        if not rank.attachment.worker_count and cores.per_rank >= 1:
            yield from _other_threads(rank, cores)
    elif rank.loader_waits and rank.loader_waits.loader.workers:
        yield from _too_many_workers(rank, cores, rank.loader_waits)
    # CPU ranks that share their cores would do the same work on them if they were fewer.
    elif cores.per_rank >= 1 or rank.process.device:
        yield from _other_threads(rank, cores)


def _demand(cores: Cores) -> str:
    return f"On average {cores.wanted:.1f} of the job's threads want to run"


def _waits_for_a_core(rank: _Rank, lost_ms: float) -> str:
    return f"{share_of(rank.step, lost_ms)} waits for a core"


def _exposed_ms(rank: _Rank, off_core_share: float) -> float:
    """Return what the training thread's time off its core costs. A device's queue hides some."""
    off_core_ms = off_core_share * rank.step.ms
    if isinstance(rank, AttachedRank):
        return min(off_core_ms, rank.idle_share * rank.step.ms)
    if rank.overlap is None:
        return off_core_ms
    idle_ms = rank.overlap.starved_ms + rank.overlap.unclear_ms / 2 + rank.phase_ms("residual")
    return min(off_core_ms, idle_ms)


def _confined(rank: _Rank, cores: Cores, earlier: Earlier) -> Iterator[Claim]:
    waits = None
    if isinstance(rank, RankFacts):
        waits = rank.loader_waits
    input_ms = 0.0
    if waits and waits.loader.workers:
        queue_share = waits.cost.queue_ms / max(waits.cost.ms + waits.cost.queue_ms, 1e-6)
        input_ms = min(waits.waits_ms["making"], queue_share * rank.step.ms)
    # The same CPU work, spread over as many cores as it wants and the machine has.
    most_ms = rank.step.ms * (1 - cores.usable / min(cores.wanted, cores.machine))
    lost_ms = min(_exposed_ms(rank, cores.queue_share) + input_ms, most_ms)
    if not rank.step.matters(lost_ms, MIN_CONTENTION_SHARE):
        return

    explains = {Bucket.INPUT: min(input_ms, lost_ms), Bucket.HOST_WORK: 0.0}
    for bucket, explained_ms in explains.items():
        left_ms = rank.phase_ms(bucket.value) - earlier.explained_ms(bucket) - explained_ms
        explains[bucket] += cores.queue_share * max(left_ms, 0)
    if cores.quota is not None and cores.quota <= cores.usable:
        cause = "quota"
        limit = "a cgroup quota"
        fix = "Raise the container's CPU limit, or cut workers and threads to fit it."
    else:
        cause = "affinity"
        limit = "CPU affinity"
        fix = "Lift the pinning (taskset, numactl, OMP_PROC_BIND), or ask for more CPUs per task."
    yield Claim(
        CPU_CONTENTION,
        f"{_waits_for_a_core(rank, lost_ms)}.",
        f"{_demand(cores)}, and {limit} allows {cores.usable:.3g} of the machine's "
        f"{cores.machine:.0f} cores.",
        (Fix(fix),),
        cause=cause,
        lost_ms=lost_ms,
        gain=Gain(lost_ms, least_ms=lost_ms / 2, frees_the_loader=True),
        explains=explains,
        limit="cores",
    )


def _too_many_threads(rank: _Rank, cores: Cores) -> Iterator[Claim]:
    # Time off the core also holds waits for data and ranks, which are not the pool's doing.
    other_waits_ms = rank.phase_ms("input") + rank.phase_ms("collective")
    most_ms = _exposed_ms(rank, cores.off_core_share or 0) - other_waits_ms
    if not rank.step.matters(most_ms, MIN_CONTENTION_SHARE):
        return
    threads = max(int(cores.per_rank), 1)
    text = f"Set OMP_NUM_THREADS={threads}, or call torch.set_num_threads() with that."
    yield Claim(
        CPU_CONTENTION,
        "more threads than cores take turns.",
        f"{_demand(cores)}, and torch's pool has {cores.threads} threads for {cores.per_rank:.3g} "
        f"cores. The training thread is off its core for {of_the_step(rank, most_ms)}.",
        (Fix(text, {"threads": threads}),),
        cause="threads",
        gain=Gain(most_ms),
        basis=Basis.BOUNDED,
    )


def _too_many_workers(rank: RankFacts, cores: Cores, waits: LoaderWaits) -> Iterator[Claim]:
    if not waits.cost.is_mostly_cpu and (cores.job_running or 0) < OWN_CORES_SHARE * cores.usable:
        return
    loader = waits.loader
    lost_ms = _exposed_ms(rank, cores.own_queue_share)
    has_a_surplus = loader.workers > MAX_WORKERS_PER_CORE * cores.per_rank
    # Where the trainer waits for the same workers, INPUT_BOUND already reports that time.
    beyond_input_ms = lost_ms - waits.waits_ms["making"]
    if not has_a_surplus and not rank.step.matters(beyond_input_ms, MIN_CONTENTION_SHARE):
        return
    yield Claim(
        CPU_CONTENTION,
        f"{_waits_for_a_core(rank, lost_ms)} that a worker has.",
        f"{_demand(cores)}, and {count(loader.workers, 'worker')} and the trainer share "
        f"{cores_text(cores.per_rank)}.",
        _fixes_for_workers(rank, cores, waits, lost_ms),
        cause="workers",
        where=loader.line,
        lost_ms=lost_ms,
        gain=Gain(lost_ms, least_ms=0, frees_the_loader=True),
        urgency="warning",
        limit="cores",
    )


def _fixes_for_workers(
    rank: RankFacts, cores: Cores, waits: LoaderWaits, lost_ms: float
) -> tuple[Fix, ...]:
    hottest = place(waits.cost.spots["preprocessing"], "the data set")
    less_work = f"do less work per sample, above all in {hottest}, or get more cores"
    if waits.loader.workers <= cores.per_rank:
        return (Fix(sentence(less_work)),)
    changes: Changes = {"num_workers": max(int(cores.per_rank) - 1, 1)}
    fewer = loader_call(rank, changes)
    # Fewer workers still make the same batches, on the same cores.
    work_ms = waits.batches_per_step * waits.cost.cpu_ms / cores.per_rank
    if work_ms > lost_ms / 2 and rank.step.matters(work_ms, MIN_CONTENTION_SHARE / 2):
        return Fix(sentence(less_work)), Fix(
            f"{fewer} would save memory, but little time.", changes
        )
    gain = Gain(max(lost_ms - work_ms, 0), least_ms=0, frees_the_loader=True)
    return Fix(f"{fewer}.", changes, gain), Fix(f"Then {less_work}.")


def _other_threads(rank: _Rank, cores: Cores) -> Iterator[Claim]:
    lost_ms = _exposed_ms(rank, cores.own_queue_share)
    if rank.step.matters(lost_ms, MIN_CONTENTION_SHARE):
        yield Claim(
            CPU_CONTENTION,
            f"{_waits_for_a_core(rank, lost_ms)}.",
            f"{_demand(cores)}, and there are {cores.usable:.3g} cores. No DataLoader's workers "
            "explain it.",
            (Fix("Start fewer threads and processes beside the trainer, or get more cores."),),
            cause="workers",
            lost_ms=lost_ms,
            gain=Gain(lost_ms),
            limit="cores",
        )


def full_cores(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise CPU_CONTENTION when a log shows full cores, and the GPU may lack work."""
    log = facts.log
    if log is None or log.host is None or (log.healths and not gpu_lacks_work(log)):
        return
    judged = during(log.host, log.window)
    cpu_pct = mean_of(log.host, "cpu_pct", judged) or 0
    runnable = mean_of(log.host, "runnable", judged)
    if cpu_pct >= FULL_CPU_PCT:
        evidence = f"The CPU is {cpu_pct:.0f}% busy"
        if runnable is not None:
            evidence += f", with {runnable:.1f} processes ready to run"
        fix = Fix(
            "Do less work per sample, or get more cores; more workers will not help. "
            "`whyidle run train.py` names the line."
        )
        yield Claim(
            CPU_CONTENTION,
            "the cores are full.",
            f"{evidence}. If that is a job's, the likely cause is preprocessing in the loader, and "
            "not storage.",
            (fix,),
            source=Source.LOG,
        )
