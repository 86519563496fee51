"""The summary's `status`, `job` and `stages_s`: which run this is, and how it went."""

from __future__ import annotations

from datetime import datetime, timezone

from whyidle.analysis.facts import Facts
from whyidle.model.claims import Finding
from whyidle.model.kinds import HANG, RANK_DIED
from whyidle.model.process import Process
from whyidle.model.run import Run
from whyidle.model.summary import Job, Stages, Status

_NO_STAGES = Stages(
    total=None,
    startup=None,
    warmup=None,
    steady=None,
    shutdown=None,
    import_torch=None,
    compile=None,
)


def status(facts: Facts) -> Status:
    sources = facts.sources
    if sources.run:
        return sources.run.status
    if sources.traceml and sources.traceml.has_failed:
        return "failed"
    if facts.post_mortem and facts.post_mortem.has_failed:
        return "failed"
    return "complete"


def job(facts: Facts, verdict: Finding) -> Job:
    recorded = facts.sources.run or Run()
    run = facts.run or Run()  # A watched machine has an id, but no name or exit code.
    failed = _first_to_fail(run, verdict)
    return Job(
        id=recorded.id,
        name=run.name,
        started_at=_iso_time(recorded.started_unix_s),
        user=recorded.user,
        scheduler_id=recorded.scheduler_id,
        exit_code=run.exit_code,
        signal=run.signal,
        error=failed.error if failed else None,
        where=failed.error_where if failed else None,
    )


def _iso_time(unix_s: float | None) -> str | None:
    if unix_s is None:
        return None
    return datetime.fromtimestamp(unix_s, timezone.utc).isoformat(timespec="seconds")


def _first_to_fail(run: Run, verdict: Finding) -> Process | None:
    if run.status == "complete":
        return None
    failed = [process for process in run.processes if process.error]
    if verdict.kind is RANK_DIED:  # The others' errors only follow from its end.
        failed = [process for process in failed if process.rank == verdict.rank]
    elif verdict.kind is HANG:  # The stuck rank's error comes after the others gave up.
        failed = [process for process in failed if process.rank != verdict.rank] or failed
    return min(failed, key=lambda process: process.ended_unix_s or 0, default=None)


def stages_s(facts: Facts) -> Stages:
    sources = facts.sources
    if facts.attached and facts.run:
        steady_s = None
        if facts.attached_rank:
            steady_s = facts.attached_rank.judged_us / 1e6
        total_s = _between_s(facts.run.started_unix_s, facts.run.ended_unix_s)
        return {**_NO_STAGES, "total": total_s, "steady": steady_s}
    if facts.node:
        return _stages_of_a_run(facts, facts.node)
    if facts.trace and facts.trace.device and not facts.serving:
        device = facts.trace.device
        return {
            **_NO_STAGES,
            "total": (device.startup_us + device.window_us) / 1e6,
            "startup": device.startup_us / 1e6 or None,
            "steady": device.window_us / 1e6,
        }
    total_s = None
    if sources.watched_machine:
        machine = sources.watched_machine
        total_s = _between_s(machine.started_unix_s, machine.ended_unix_s)
    elif facts.serving:
        total_s = facts.serving.figures["duration_s"]
    elif facts.log:
        total_s = facts.log.duration_s
    elif facts.table and facts.table.judged.wall_us:
        total_s = facts.table.judged.wall_us / 1e6
    elif sources.traceml:
        total_s = sources.traceml.total_s
    return {**_NO_STAGES, "total": total_s}


def _stages_of_a_run(facts: Facts, node: Run) -> Stages:
    process = next(iter(node.processes), None)
    edges_unix_s: tuple[float | None, ...] = (None, None, None)
    if facts.stats:
        process = facts.stats.process
        edges_unix_s = facts.stats.edges_unix_s
    first_unix_s, warm_unix_s, last_unix_s = edges_unix_s
    started_unix_s = node.started_unix_s
    import_torch_s = None
    if process:
        started_unix_s = started_unix_s or process.started_unix_s
        import_torch_s = process.import_torch_s
    stages: Stages = {
        **_NO_STAGES,
        "total": _between_s(started_unix_s, node.ended_unix_s),
        "steady": _between_s(warm_unix_s, last_unix_s),
        "import_torch": import_torch_s,
    }
    if node.status != "running":
        stages["shutdown"] = _between_s(last_unix_s, node.ended_unix_s)
    if not facts.sources.is_partial:
        stages["startup"] = _between_s(started_unix_s, first_unix_s)
        stages["warmup"] = _between_s(first_unix_s, warm_unix_s)
        if process:
            stages["compile"] = sum(end - start for start, end in process.compiles_us) / 1e6 or None
    return stages


def _between_s(start_unix_s: float | None, end_unix_s: float | None) -> float | None:
    if start_unix_s is None or end_unix_s is None:
        return None
    return max(end_unix_s - start_unix_s, 0.0)
