"""Runs one trial, and works out what it showed."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from whyidle.analysis.rank_facts import RankFacts
from whyidle.changes import Changes
from whyidle.model.claims import Finding
from whyidle.model.summary import Report
from whyidle.pipeline import diagnose_run
from whyidle.readers.run.folder import read_run
from whyidle.tune.sandbox.scratch import (
    Bounds,
    CrashedError,
    Ended,
    Facts,
    FailedError,
    TooSlowError,
    trial,
)


@dataclass(frozen=True)
class Length:
    steps: int
    least_s: float  # Of stepping.
    most_s: float


@dataclass(frozen=True)
class Measured:
    changes: Changes
    step_ms: float
    report: Report
    findings: tuple[Finding, ...]
    rank: RankFacts
    facts: Facts
    batches: Facts  # What arrived from the loader that is tuned, in its first rank's first passes.
    loader_line: str | None  # With an absolute path, as in the facts.

    def told(self, name: str) -> Facts:
        return [fact for fact in self.facts if fact["fact"] == name]

    @property
    def has_passes(self) -> bool:
        """It went over its data more than once."""
        loaders = self.rank.stats.process.loaders.values()
        return sum(loader == self.rank.steady.loader for loader in loaders) > 1

    @property
    def sharded(self) -> list[str]:
        return sorted({fact["kind"] for fact in self.told("shards")})

    @property
    def indices(self) -> dict[str, object]:
        """What the sampler drew for those batches. Later trials ask for the same."""
        return {batch["place"]: batch["indices"] for batch in self.batches if "indices" in batch}


@dataclass(frozen=True)
class Job:
    command: list[str]
    bounds: Bounds

    def measure(
        self,
        changes: Changes,
        length: Length,
        first: Measured | None,
        may_go_on: Callable[[], bool],
    ) -> Measured:
        plan = {
            **vars(length),
            "changes": changes,
            "loader_line": first and first.loader_line,
            "indices": first.indices if first else {},
            "sharded": first.sharded if first else [],
            "steps": length.steps + (_head_start(first, changes) if first else 0),
        }
        with trial(self.command, plan, self.bounds, may_go_on) as ended:
            return _measured(ended, changes, first)


def _head_start(first: Measured, changes: Changes) -> int:
    """The steps that workers can prepare for during warm-up, which would flatter more of them."""
    loading = first.rank.loader_waits
    if loading is None or first.has_passes:
        return 0
    workers = changes.get("num_workers", loading.loader.workers)
    batches = workers * changes.get("prefetch_factor", loading.loader.prefetch or 2)
    return math.ceil(batches / loading.batches_per_step)


def _measured(ended: Ended, changes: Changes, first: Measured | None) -> Measured:
    if ended.returncode:
        raise CrashedError(ended.returncode, ended.output)
    run = read_run(ended.folder)
    diagnosis = diagnose_run(run)
    report = diagnosis.report
    rank = diagnosis.facts.rank
    failed = {hook: why for p in run.processes for hook, why in p.failed_hooks.items()}
    if why := next((why for hook, why in failed.items() if hook.startswith("the trial")), None):
        raise FailedError(f"the change could not be made ({why})")
    if ended.returncode is None and not any(fact["fact"] == "stopped" for fact in ended.facts):
        raise TooSlowError(ended.output)
    if rank is None:
        verdict = report["verdict"]
        raise FailedError(f"{verdict['headline']} {verdict['evidence']}".rstrip("."), ended.output)
    steps_ms, loader = rank.steady.step_ms, rank.steady.loader
    skipped = _head_start(first, changes) - rank.stats.warmup_count if first else 0
    line = loader and loader.built_at and ended.shadow.plain(loader.built_at)
    # Once its wait is hidden, a trial's own diagnosis names no loader, or another one.
    changed_line = first.loader_line if first else line
    return Measured(
        changes=changes,
        step_ms=float(steps_ms[min(max(skipped, 0), len(steps_ms) // 2) :].mean()),
        report=_without_the_shadow(report, ended.shadow.root),
        findings=diagnosis.findings,
        rank=rank,
        facts=ended.facts,
        batches=[batch for batch in ended.batches if batch["line"] == changed_line],
        loader_line=line or None,
    )


def _without_the_shadow(report: Any, root: str) -> Report:
    text = json.dumps(report)
    for prefix in (root + os.path.join(os.getcwd(), ""), root):
        text = text.replace(json.dumps(prefix)[1:-1], "")
    return cast(Report, json.loads(text))
