"""Compares two sides of inference by the token, and says where their loads differ."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import fmean
from typing import cast

from whyidle.model.summary import Report, Serving

# Mean lengths and concurrency that differ by less are the same load.
ALIKE_RATIO = 1.1
_LOAD = {
    "output_length": "Answer lengths differ",
    "prompt_length": "Prompt lengths differ",
    "concurrency": "Concurrency differs",
}


def figures_of(serving: Serving) -> dict[str, float | None]:
    plain = cast(dict[str, float | None], serving)
    return {
        "queue_mean_ms": serving["queue_ms"]["mean"],
        "ttft_median_ms": serving["ttft_ms"]["median"],
        "ttft_p99_ms": serving["ttft_ms"]["p99"],
        "e2e_median_ms": serving["e2e_ms"]["median"],
        "e2e_p99_ms": serving["e2e_ms"]["p99"],
        **{name: plain[name] for name in ("decode_tokens_per_s", "kv_cache_pct", *_LOAD)},
    }


def _known(reports: list[Report], name: str) -> list[float]:
    servings = filter(None, (report["serving"] for report in reports))
    return list(filter(None, (figures_of(serving)[name] for serving in servings)))


def _differing_means(
    before: list[Report], after: list[Report]
) -> Iterator[tuple[str, float, float]]:
    """Yield each part of the load that differs, with its mean before and after."""
    for name in _LOAD:
        sides = [_known(before, name), _known(after, name)]
        if all(sides):
            first, second = map(fmean, sides)
            if max(first, second) > ALIKE_RATIO * min(first, second):
                yield name, first, second


def unequal_loads(before: list[Report], after: list[Report]) -> Iterator[str]:
    for name, first, second in _differing_means(before, after):
        means = f"{first:,.4g} before, {second:,.4g} after"
        yield f"{_LOAD[name]}: {means}. That alone moves a token's cost."
    servings = filter(None, (report["serving"] for report in (*before, *after)))
    if not all(serving["output_length"] for serving in servings):
        yield "The lengths of prompts and answers are unknown, so they are taken to be alike."


def lengths_could_explain(before: list[Report], after: list[Report], speedup: float) -> bool:
    """Return whether lengths alone could give this. A token's cost is at most linear in each."""
    largest_ratio = 1.0
    for name, first, second in _differing_means(before, after):
        if name != "concurrency":
            largest_ratio *= max(first, second) / min(first, second)
    return largest_ratio > 1 and 1 / largest_ratio <= speedup <= largest_ratio
