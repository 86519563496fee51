"""Each side's figures, and the conditions in which the two differ."""

from __future__ import annotations

from collections import Counter
from statistics import fmean

from whyidle.compare.serving import figures_of
from whyidle.masking import are_one_command, shareable
from whyidle.model.comparison import Change, Side
from whyidle.model.serving import blank_serving
from whyidle.model.summary import PHASES, Report, working_util_pct
from whyidle.report.throughput import rate_per_s

# A change is made through these, so they are no change of their own beside another.
_MEANS = ("command", "revision")


def _figures(report: Report) -> dict[str, float | None]:
    steps, cost, gpus = report["steps"], report["cost"], report["gpus"]
    times_ms = steps["time_ms"]
    utils = list(map(working_util_pct, gpus))
    if not gpus and (trace := report["trace"]):
        utils = [
            100 * d["steady_busy_us"] / d["steady_us"] for d in trace["devices"] if d["steady_us"]
        ]
    memories = filter(None, (gpu["memory_used_bytes_max"] for gpu in gpus))
    return {
        "step_mean_ms": times_ms["mean"],
        "step_median_ms": times_ms["median"],
        "step_p99_ms": times_ms["p99"],
        **{f"{phase}_ms": steps["phases_ms"].get(phase) for phase in PHASES},
        **figures_of(report["serving"] or blank_serving("")),
        "samples_per_s": rate_per_s(report, "sample"),
        "tokens_per_s": rate_per_s(report, "token"),
        "gpu_util_pct": _mean(utils),
        "gpu_memory_bytes": max(memories, default=None),
        "ram_bytes": report["host"]["ram_used_bytes_max"] if report["host"] else None,
        "cost": cost["total"] if cost else None,
        "cost_per_million_samples": cost["per_million_samples"] if cost else None,
        "cost_per_million_tokens": cost["per_million_tokens"] if cost else None,
    }


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def side_of(reports: list[Report]) -> Side:
    each = list(map(_figures, reports))
    return Side(
        runs=len(reports),
        verdict=Counter(report["verdict"]["kind"] for report in reports).most_common(1)[0][0],
        figures={name: _mean([figures[name] for figures in each]) for name in each[0]},
    )


def _conditions(reports: list[Report]) -> dict[str, str]:
    each = [shareable(report.get("conditions") or {}) for report in reports]
    names = dict.fromkeys(name for its in each for name in its)
    return {name: " or ".join(sorted({its.get(name, "unset") for its in each})) for name in names}


def _have_one_command(reports: list[Report]) -> bool:
    first, *others = {(report.get("conditions") or {}).get("command", "") for report in reports}
    return all(are_one_command(first, other) for other in others)


def changes_between(before: list[Report], after: list[Report]) -> list[Change]:
    first, second = _conditions(before), _conditions(after)
    # What only one tool or release records is no change.
    are_alike = all("command" in its for its in (first, second))
    names = [name for name in {**first, **second} if are_alike or name in first.keys() & second]
    if are_alike and _have_one_command([*before, *after]):
        names.remove("command")
    return [
        Change(name=name, before=first.get(name), after=second.get(name))
        for name in names
        if first.get(name) != second.get(name)
    ]


def separate_changes(changes: list[Change]) -> list[str]:
    names = [change["name"] for change in changes if change["name"] not in _MEANS]
    return list(dict.fromkeys("gpu" if name == "gpu_memory" else name for name in names))
