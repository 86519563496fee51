"""A report as Prometheus gauges, in base units. What was not measured has no series."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import cast

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from whyidle.escaping import printable
from whyidle.model.live import LatestReadings
from whyidle.model.summary import Report, working_util_pct

_HELP = {
    "finding_speedup": "A finding's forecast gain, or 1 if it has none",
    "running": "1 until the job ends",
    "steps": "Steps so far",
    "step_seconds": "Wall time of a step after warm-up",
    "phase_seconds": "Mean time of a step's phase",
    "samples_per_second": "Of one rank",
    "rank_waiting_seconds": "Mean time in a step that a rank waits for others",
    "gpu_utilization_ratio": "While the job was at work",
    "gpu_latest_utilization_ratio": "The latest reading",
    "gpu_power_watts": "Mean",
    "gpu_memory_bytes": "Peak",
    "request_seconds": "Latency of inference",
    "decode_tokens_per_second": "Of one request",
}

# A run folder that the user did not name ends in the script's name.
_NAMED_BY_DEFAULT = re.compile(r"^(\d{8}-\d{6}|slurm-[^-]+|job-[0-9a-f]{8})-.*", re.DOTALL)

# A name, its labels, a value, and the factor that turns that into base units.
Sample = tuple[str, dict[str, object], float | None, float]


def _samples(report: Report, dials: Sequence[LatestReadings]) -> Iterator[Sample]:
    yield "running", {}, report["status"] == "running", 1
    for found in reversed(report["findings"]):  # Of two with the same labels, the first stands.
        labels: dict[str, object] = {"kind": found["kind"], "cause": found["cause"]}
        labels |= {"severity": found["severity"], "where": found["where"], "rank": found["rank"]}
        yield "finding_speedup", labels, found["speedup"] or 1, 1
    steps = report["steps"]
    yield "steps", {}, steps["count"] or None, 1
    yield "samples_per_second", {}, steps["samples_per_s"], 1
    for statistic, time_ms in cast(dict[str, float | None], steps["time_ms"]).items():
        yield "step_seconds", {"statistic": statistic}, time_ms, 1e-3
    for phase, time_ms in steps["phases_ms"].items():
        yield "phase_seconds", {"phase": phase}, time_ms, 1e-3
    for rank in report["ranks"]:
        yield "rank_waiting_seconds", {"rank": rank["rank"]}, rank.get("waiting_ms"), 1e-3
    for gpu in report["gpus"]:
        labels = {"gpu": gpu["index"], "host": gpu.get("host")}
        yield "gpu_utilization_ratio", labels, working_util_pct(gpu), 1e-2
        yield "gpu_power_watts", labels, gpu["power_w_mean"], 1
        yield "gpu_memory_bytes", labels, gpu["memory_used_bytes_max"], 1
    for dial in dials:
        labels = {"gpu": dial.index, "host": dial.host}
        yield "gpu_latest_utilization_ratio", labels, dial.latest.get("util_pct"), 1e-2
    if serving := report["serving"]:
        yield "decode_tokens_per_second", {}, serving["decode_tokens_per_s"], 1
        parts = {"queue": serving["queue_ms"], "ttft": serving["ttft_ms"], "e2e": serving["e2e_ms"]}
        for part, latency in parts.items():
            times_ms = cast(dict[str, float | None], latency)
            for statistic in ("mean", "median", "p95", "p99"):
                labels = {"part": part, "statistic": statistic}
                yield "request_seconds", labels, times_ms[statistic], 1e-3


def render_prometheus(
    report: Report, run: str, dials: Sequence[LatestReadings] = (), names_files: bool = True
) -> str:
    """Without `names_files`, the labels hold no path, and nothing of the command."""
    if not names_files:
        run = _NAMED_BY_DEFAULT.sub(r"\1", run)
    registry, gauges = CollectorRegistry(), dict[str, Gauge]()
    for name, own, value, factor in _samples(report, dials):
        labels = {"run": run, "script": report["job"]["name"], **own}
        if not names_files:
            labels |= dict.fromkeys(labels.keys() & {"script", "where"})
        if value is not None:
            if name not in gauges:
                gauges[name] = Gauge(f"whyidle_{name}", _HELP[name], labels, registry=registry)
            texts = ("" if text is None else printable(str(text)) for text in labels.values())
            gauges[name].labels(*texts).set(value * factor)
    return generate_latest(registry).decode()
