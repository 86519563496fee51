"""Puts the figures and findings on inference into a report."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from whyidle.analysis.serving.generate import measure_generation
from whyidle.analysis.serving.metrics import Scraped, knee_of, level, measure_scrapes
from whyidle.analysis.steps.step_stats import StepStats
from whyidle.model.run import UnreadableError
from whyidle.model.serving import Scrape, ServerFile
from whyidle.model.summary import Finding, Gap, Report, Serving
from whyidle.rules.blank import blank_report, plain, progress_of
from whyidle.rules.incomplete import model_unseen
from whyidle.rules.serving.findings import Seen, serving_findings
from whyidle.units import count

# Decoding syncs and launches small kernels by its nature, and its steps differ by their lengths.
_USUAL_IN_DECODING = (
    *("SYNC_BOUND", "LAUNCH_BOUND", "SMALL_BATCH", "SLOWING_DOWN", "COMPUTE_BOUND", "BALANCED"),
    *("INCOMPLETE_DATA", "WAITING_FOR_REQUESTS", "BURSTY_GPU", "BUSY_BUT_LIGHT"),
    *("LOW_GPU_UTILIZATION", "MODERATE_GPU_UTILIZATION"),
)
_STOPS = ("HANG", "RANK_DIED")


def _fill(report: Report, seen: Seen, token_ms: list[float], others: list[Finding]) -> None:
    findings = [*serving_findings(seen), *others]
    findings.sort(key=lambda found: (found["kind"] not in _STOPS, found["severity"] == "info"))
    report["serving"], report["findings"], report["verdict"] = seen.serving, findings, findings[0]
    report["hardware"] = None
    report["progress"] = progress_of(np.array(token_ms))
    known = {"server": seen.serving["source"], "model": seen.serving["model"]}
    report["conditions"] |= {name: value for name, value in known.items() if value}


def add_generation(report: Report, stats: StepStats) -> None:
    """Of a job that calls generate() and does not train."""
    process = stats.process.unpacked()
    generation = measure_generation(process, _idle_share(stats))
    if generation is None:
        return
    serving = generation.serving
    seen = Seen(serving, None, generation.where, generation.tokenizer_where)
    others = [
        found
        for found in report["findings"]
        if found["kind"] not in _USUAL_IN_DECODING and _is_outside_the_requests(found, seen)
    ]
    _fill(report, seen, generation.token_ms, others)
    report["conditions"].pop("input", None)  # The first prompt's length.
    stale = ("input wait", "step time", "steps on other threads", "samples per second")
    report["not_measured"] = [gap for gap in report["not_measured"] if gap["what"] not in stale]
    if not serving["warmup_requests"]:
        why = "The job made one request, so its times include the warm-up."
        report["not_measured"].append(Gap(what="a request after warm-up", why=why))


def _is_outside_the_requests(found: Finding, seen: Seen) -> bool:
    """Sampling and tokenizing lie between the model's calls, and are no residual."""
    if found["kind"] not in ("RESIDUAL_HEAVY", "INPUT_BOUND"):
        return True
    is_theirs = found["where"] and found["where"] in (seen.where, seen.tokenizer_where)
    return not is_theirs and seen.share("other") >= 0.1


def _idle_share(stats: StepStats) -> float | None:
    causes = stats.causes
    if causes is None or stats.steps_on_other_threads:
        return None
    return causes.idle_share


def add_scrapes(report: Report, scrapes: list[Scrape]) -> None:
    scraped = measure_scrapes(scrapes)
    others = [found for found in report["findings"] if found["kind"] not in _USUAL_IN_DECODING]
    _fill(report, Seen(scraped.serving, scraped.load), scraped.token_ms, others)
    report["not_measured"] += _gaps_of(scraped, len(scrapes))


def _gaps_of(scraped: Scraped, scrape_count: int) -> Iterator[Gap]:
    serving = scraped.serving
    if scrape_count == 1:
        why = "One scrape holds totals since the server started. Give two, or use `whyidle watch`."
        yield Gap(what="recent behaviour", why=why)
    elif serving["duration_s"] is None:
        yield Gap(what="throughput", why="The scrapes have no timestamps.")
    if restarts := scraped.load.restarts:
        why = "What it did between the last scrape and each restart is lost."
        yield Gap(what=f"requests just before {count(restarts, 'restart')}", why=why)
    if serving["source"] == "llama.cpp":
        why = "llama.cpp exports neither. The queue's share is from its length over time."
        yield Gap(what="requests' latencies and lengths", why=why)
    if not scraped.load.is_streamed:
        why = "Most requests do not stream, so the server's first-token time holds decoding too."
        yield Gap(what="prefill apart from decode", why=why)
    if serving["kv_cache_pct"] is None:
        yield Gap(what="the KV cache", why="The server does not export how full it is.")


def diagnose_served(files: list[ServerFile]) -> Report:
    scrapes = _in_order(files)
    benchmarks = [serving for file in files for serving in file.benchmarks]
    report = blank_report([model_unseen()])  # Until it is filled.
    if scrapes:
        add_scrapes(report, scrapes)
        if benchmarks:
            why = "The server's own metrics were given too, and only those are reported."
            report["not_measured"].append(Gap(what="the benchmark", why=why))
    else:
        _fill(report, Seen(_of_a_sweep(benchmarks)), [], [])
        why = "A load generator sees only its own requests. Give the server's metrics."
        report["not_measured"].append(Gap(what="queue time and the KV cache", why=why))
    report["stages_s"]["total"] = report["serving"]["duration_s"] if report["serving"] else None
    report["not_measured"] += [gap for file in files for gap in file.gaps]
    return plain(report)


def _in_order(files: list[ServerFile]) -> list[Scrape]:
    scrapes = [scrape for file in files for scrape in file.scrapes]
    for names in ({its.server for its in scrapes}, {its.model for its in scrapes if its.model}):
        if len(names) > 1:
            both = " and ".join(sorted(names)[:2])
            raise UnreadableError(f"the scrapes are of {both}; report on each alone, or compare")
    if all(scrape.unix_s for scrape in scrapes):
        return sorted(scrapes, key=lambda scrape: scrape.unix_s or 0)
    if all(len(file.scrapes) <= 1 for file in files):
        order = ("started_unix_s", "generated_tokens")
        return sorted(scrapes, key=lambda scrape: [scrape.values.get(name, 0) for name in order])
    return scrapes


def _of_a_sweep(runs: list[Serving]) -> Serving:
    """The run with the most clients, and the curve of those that are like it."""
    serving = max(reversed(runs), key=lambda run: run["concurrency"] or 0).copy()

    def is_alike(run: Serving) -> bool:
        pairs = [(run[n], serving[n]) for n in ("prompt_length", "output_length")]
        has_its_lengths = all(abs((a or 0) - (b or 0)) <= 0.25 * (b or 0) for a, b in pairs)
        return has_its_lengths and run["model"] == serving["model"]

    levels = {
        clients: level(clients, rate, run["e2e_ms"]["mean"] or run["e2e_ms"]["median"])
        for run in filter(is_alike, runs)
        if (clients := run["concurrency"]) and (rate := run["output_tokens_per_s"])
    }
    serving["by_concurrency"] = [levels[clients] for clients in sorted(levels)]
    serving["admission_limit"] = knee_of(serving["by_concurrency"])
    return serving
