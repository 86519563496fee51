"""Picks the unit of work that all the runs share, or says why they may share none."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from whyidle.analysis.steps.cut_steps import BY_HAND
from whyidle.model.comparison import Unit
from whyidle.model.summary import Report, Work
from whyidle.report.throughput import rate_per_s, tokens_per_sample

# Sizes that differ by less are the same.
SIZE_SHARE = 0.01
# So are those that differ by chance: by this many standard errors, up to this share.
STANDARD_ERRORS = 3
MAX_CHANCE_SHARE = 0.25
# An agent's acting must change by this share to count, since runs end at different points in it.
ACTING_SHARE = 0.1

_DECLARE_TOKENS = "Give the model its attention_mask, or call whyidle.step(tokens=) in both runs."
_DECLARE_SAMPLES = "To say what counts, call whyidle.step(samples=) or (tokens=) in both runs."


class WorkUnit(NamedTuple):
    """The unit in which to compare some runs."""

    unit: Unit
    doubt: str | None = None  # Why that may be other work in each run. No ratio is then given.


def unit_of(reports: list[Report]) -> WorkUnit:
    """Return the finest unit of work that matters and that all the runs have counted."""
    if any(report["serving"] for report in reports):
        return WorkUnit("token")
    if all(map(_declares_tokens, reports)):
        return WorkUnit("token")
    works = [report["work"] for report in reports if report["work"]]
    has_samples = all(rate_per_s(report, "sample") for report in reports)
    if len(works) < len(reports):
        if has_samples:
            return _with_older_summaries(reports, works)
        return WorkUnit("step")
    if all(work["samples_from"] == BY_HAND for work in works) and not are_real_tokens(reports):
        return WorkUnit("sample")
    if all(work["tokens_from"] not in (None, BY_HAND) for work in works):
        return _by_counted_tokens(reports, works)
    if has_samples:
        return _by_samples(reports, works)
    return _by_steps(works)


def counts_padding(reports: list[Report], unit: Unit) -> bool:
    """Return whether tokens are compared by the shapes in summaries that know of no padding."""
    return unit == "token" and not any(
        report["work"] or report["serving"] or _declares_tokens(report) for report in reports
    )


def _declares_tokens(report: Report) -> bool:
    work = report["work"]
    if work is None:  # Older releases knew of no other tokens.
        return bool(rate_per_s(report, "token") and report["steps"]["tokens_per_s"])
    return work["tokens_from"] == BY_HAND


def are_real_tokens(reports: list[Report]) -> bool:
    """Return whether every run's tokens are known to be real ones: counted, or with no padding."""
    for report in reports:
        work = report["work"]
        if work is None or not rate_per_s(report, "token"):
            return False
        if work["tokens_from"] is None and work["is_padded"] is not False:
            return False
    return True


def _differ(sizes: Iterable[float | None], share: float = SIZE_SHARE) -> bool:
    known = list(filter(None, sizes))
    return bool(known) and max(known) > (1 + share) * min(known)


def _chance_share(errors: Iterable[float | None]) -> float:
    """Return by how much the means of two runs of the same code may differ."""
    error = max(filter(None, errors), default=0.0)
    return min(max(STANDARD_ERRORS * math.sqrt(2) * error, SIZE_SHARE), MAX_CHANCE_SHARE)


def _range(sizes: Iterable[float | None]) -> str:
    known = list(filter(None, sizes))
    return f"{min(known):,.0f} in one run and {max(known):,.0f} in another"


def _by_counted_tokens(reports: list[Report], works: list[Work]) -> WorkUnit:
    """Go by tokens, unless the runs drew longer and shorter samples just by chance."""
    steps = [report["steps"] for report in reports]
    if not all(each["samples_per_s"] for each in steps):
        return WorkUnit("token")
    lengths = [(each["tokens_per_s"] or 0) / (each["samples_per_s"] or 1) for each in steps]
    chance_share = _chance_share(work["tokens_error"] for work in works)
    if _differ(lengths) and not _differ(lengths, chance_share):
        return WorkUnit("sample")
    return WorkUnit("token")


def _by_samples(reports: list[Report], works: list[Work]) -> WorkUnit:
    sizes = [work["elements_per_sample"] for work in works]
    is_packed_in_some = {work["is_padded"] for work in works} >= {True, False}
    chance_share = _chance_share(work["elements_error"] for work in works)
    if not is_packed_in_some and not _differ(sizes, chance_share):
        return WorkUnit("sample", _doubt_about_acting(reports, works))
    if are_real_tokens(reports):
        return WorkUnit("token")
    if all(map(tokens_per_sample, reports)):
        return WorkUnit(
            "token",
            "The runs' samples differ in length or in padding, and their real tokens could not be "
            f"counted. {_DECLARE_TOKENS}",
        )
    return WorkUnit(
        "sample",
        f"A sample's size, in values, is {_range(sizes)}, so samples may not be equal work. "
        f"{_DECLARE_SAMPLES}",
    )


def _doubt_about_acting(reports: list[Report], works: list[Work]) -> str | None:
    """Return a doubt if an agent acts on more environments, and learns less from each step."""
    if all(work["samples_from"] == BY_HAND for work in works):
        return None
    batch_sizes = [work["acting_batch_size"] for work in works]
    acted_per_sample = []
    for report, work in zip(reports, works, strict=True):
        steps = report["steps"]
        samples = (steps["samples_per_s"] or 0) * (steps["time_ms"]["mean"] or 0) / 1000
        acted_per_sample.append(samples and (work["acting_samples_per_step"] or 0) / samples)
    if not (_differ(batch_sizes, ACTING_SHARE) and _differ(acted_per_sample, ACTING_SHARE)):
        return None
    return (
        f"The model's batch between updates is {_range(batch_sizes)}, as with more environments, "
        f"so a trained sample does not stand for equal work. {_DECLARE_SAMPLES}"
    )


def _by_steps(works: list[Work]) -> WorkUnit:
    sizes = [work["elements_per_step"] for work in works]
    if not _differ(sizes, _chance_share(work["elements_error"] for work in works)):
        return WorkUnit("step")
    return WorkUnit(
        "step",
        f"The batch size is unknown, and a step's input, in values, is {_range(sizes)}. "
        f"{_DECLARE_SAMPLES}",
    )


def _with_older_summaries(reports: list[Report], works: list[Work]) -> WorkUnit:
    """Go by shapes, which is all that older summaries hold. They took dimension 0 for the batch."""
    lengths = list(map(tokens_per_sample, reports))
    if all(lengths):
        differ = _differ(lengths, _chance_share(work["elements_error"] for work in works))
        if differ and not works:
            return WorkUnit("token")
    else:
        differ = len({report["conditions"].get("input") for report in reports} - {None}) > 1
    if differ or any(work["layout"] for work in works):
        return WorkUnit(
            "sample",
            "A summary of an older release does not show whether its samples are the same work as "
            "the others'. Record that run again.",
        )
    return WorkUnit("sample")
