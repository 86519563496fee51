"""Says whether a change helped, and whether it passes a gate."""

from __future__ import annotations

from collections.abc import Iterator

from whyidle.analysis.confidence import speedup_of
from whyidle.compare.loss_curves import faults, losses_agree, was_interrupted
from whyidle.compare.serving import lengths_could_explain, unequal_loads
from whyidle.compare.sides import changes_between, separate_changes, side_of
from whyidle.compare.work import lacks_throughput, timings, unit_of
from whyidle.model.comparison import Comparison, Gate, Unit, Verdict
from whyidle.model.gaps import GapId
from whyidle.model.summary import Report
from whyidle.report.throughput import rank_count

# A change that is surely under the first is none. One that is under the second is not worth a name.
EQUIVALENT_RATIO, NOTABLE_RATIO = 1.05, 1.02
# Two runs of the same code on a shared machine can differ by this, which one a side cannot show.
UNSEEN_NOISE_RATIO = 1.15


def compare(before: list[Report], after: list[Report], limit_pct: float | None) -> Comparison:
    unit = unit_of([*before, *after])
    by_request, serves = lacks_throughput([*before, *after]), bool(before[0]["serving"])
    timed = timings(before, unit, by_request), timings(after, unit, by_request)
    speedup, interval = speedup_of(*timed) if all(timed) else (None, None)
    has_repeats = sum(map(len, timed)) > 2
    agree, about_losses = losses_agree(before, after)
    changes = changes_between(before, after)
    ranks = rank_count(before[0]), rank_count(after[0])

    work = "requests" if serves else "steps"
    doubts = [f"A run before {fault}." for fault in faults(before)]
    failures = [f"A run after {fault}." for fault in faults(after)]
    doubts += [about_losses] if about_losses and agree is False else []
    doubts += [] if speedup else [f"A side has no timed {work}, so its speed is unknown."]
    if speedup and sum(map(len, timed)) < len(before) + len(after):
        doubts.append(f"A run has no timed {work}. Leave it out.")
    doubts += _of_unequal_work(before, after, unit, ranks)
    if speedup and lengths_could_explain(before, after, speedup):
        doubts.append("The change in lengths could explain all of this. Send the same requests.")
    stops = {
        name: f"A run {name} was stopped with Ctrl+C, so only its first {work} count."
        for name, side in (("before", before), ("after", after))
        if any(map(was_interrupted, side))
    }
    warnings = [*failures, *doubts, *stops.values(), *unequal_loads(before, after)]
    if speedup and by_request:
        warnings.append(
            "Throughput is unknown or set by the load, so this is the speed of one request."
        )
    if speedup and not has_repeats:
        warnings.append("With one run a side, run-to-run noise is unknown. Give several.")
    if len(separate := separate_changes(changes)) > 1:
        warnings.append(f"{len(separate)} conditions differ, so no one of them gets the credit.")
    warnings += [about_losses] if about_losses and agree is None and not serves else []
    warnings += _of_the_sources([*before, *after], unit)

    is_sound = speedup and not doubts and not failures
    verdict = _verdict(speedup, interval, has_repeats) if speedup and is_sound else "INCONCLUSIVE"
    scales = speedup and ranks[0] != ranks[1] and unit != "step"
    comparison = Comparison(
        verdict=verdict,
        speedup=speedup,
        speedup_interval=interval,
        per=unit,
        scaling_efficiency=speedup * ranks[0] / ranks[1] if speedup and scales else None,
        losses_agree=agree,
        before=side_of(before),
        after=side_of(after),
        changes=changes,
        gate=None,
        warnings=warnings,
    )
    if limit_pct is not None:
        if "after" in stops:  # A gate vouches for the whole run.
            failures.append(stops["after"])
        comparison["gate"] = _gate(comparison, limit_pct, failures, [*doubts, *stops.values()])
    return comparison


def _verdict(speedup: float, interval: list[float] | None, has_repeats: bool) -> Verdict:
    low, high = interval or (speedup, speedup)
    least = NOTABLE_RATIO if has_repeats else UNSEEN_NOISE_RATIO
    if low > 1 and speedup >= least:
        return "IMPROVEMENT"
    if high < 1 and speedup <= 1 / least:
        return "REGRESSION"
    is_narrow = low >= 1 / EQUIVALENT_RATIO and high <= EQUIVALENT_RATIO
    return "EQUIVALENT" if is_narrow else "INCONCLUSIVE"


def _gate(found: Comparison, limit_pct: float, failures: list[str], doubts: list[str]) -> Gate:
    speedup = found["speedup"]
    if failures:
        return Gate(limit_pct=limit_pct, result="failed", why=failures[0])
    if doubts or not speedup:
        return Gate(limit_pct=limit_pct, result="inconclusive", why=doubts[0])
    slower_pct = 100 * (1 / speedup - 1)
    most_pct = 100 * (1 / (found["speedup_interval"] or [speedup])[0] - 1)
    why = f"Time for a {found['per']} changed by {slower_pct:+.1f}%"
    why += f", and at most {most_pct:+.1f}%." if found["speedup_interval"] else "."
    if found["verdict"] == "REGRESSION" and slower_pct > limit_pct:
        return Gate(limit_pct=limit_pct, result="failed", why=why)
    if most_pct <= limit_pct:
        return Gate(limit_pct=limit_pct, result="passed", why=why)
    return Gate(limit_pct=limit_pct, result="inconclusive", why=f"{why} More runs would settle it.")


def _is_foreign(report: Report) -> bool:
    return any(gap["id"] == GapId.TIME_BETWEEN_STEPS for gap in report["not_measured"])


def _of_unequal_work(
    before: list[Report], after: list[Report], unit: Unit, ranks: tuple[int, int]
) -> Iterator[str]:
    if unit == "step" and ranks[0] != ranks[1]:
        yield "The number of ranks differs and the batch size is unknown, so work may not match."
    if len({bool(each["serving"]) for each in (*before, *after)}) > 1:
        yield "Only one side is of generated requests, so the two do not do the same work."
    if len({_is_foreign(each) for each in (*before, *after)}) > 1:
        yield "Only one side is TraceML's, and the two tools do not time the same thing."


def _of_the_sources(reports: list[Report], unit: Unit) -> Iterator[str]:
    gaps = (gap for report in reports for gap in report["not_measured"])
    yield from {gap["why"] for gap in gaps if gap["id"] == GapId.TIME_BETWEEN_STEPS}
    if any(each["status"] == "running" for each in reports):
        yield "A run is still going."
    if unit == "step" and all(each["steps"]["time_ms"]["mean"] for each in reports):
        yield "The batch size is unknown, so steps are taken to hold equal work."
