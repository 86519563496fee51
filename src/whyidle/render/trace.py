"""The lines of the text report that are about a profiler trace."""

from __future__ import annotations

from whyidle.escaping import printable
from whyidle.model.summary import TracedDevice, TraceSummary
from whyidle.render.style import WIDTH, paragraph
from whyidle.units import count, microseconds, number, size

SHOWN_KERNELS = 3
SMALLEST_IDLE_SHARE = 0.01
FEWEST_BYTES_FOR_A_RATE = 1 << 20  # Smaller copies show their latency, not the link's speed.

_IDLE_CAUSE_LABELS = {
    "input": "loading data",
    "sync": "syncs",
    "copy": "blocking copies",
    "python": "other host work",
    "between_kernels": "between queued kernels",
    "other_gpu": "waiting for another GPU",
    "one_off": "first use of kernels",
    "lead_in": "before its first work",
    "unrecorded": "likely missing data",
}


def idle_cause_label(cause: str) -> str:
    return _IDLE_CAUSE_LABELS.get(cause, cause)


def judged_device(trace: TraceSummary | None) -> TracedDevice | None:
    """Return the device that the findings are about."""
    if trace is None:
        return None
    index = trace["judged_device"]
    if index is None or not 0 <= index < len(trace["devices"]):
        return None
    return trace["devices"][index]


def idle_lines(trace: TraceSummary, device: TracedDevice) -> list[str]:
    steady_us = device["steady_us"] or 1
    name = (device["name"] or f"GPU {device['index']}").removeprefix("NVIDIA ")
    text = f"{name} busy {_busy_share(device):.0%} of {microseconds(steady_us)}"
    if len(trace["devices"]) > 1:
        shares = list(map(_busy_share, trace["devices"]))
        text += f" ({len(shares)} GPUs: {min(shares):.0%} to {max(shares):.0%})"
    if device["startup_us"]:
        text += f", after {microseconds(device['startup_us'])} of start-up"
    if device["communication_us"]:
        text += f"; exposed communication {device['exposed_communication_us'] / steady_us:.0%}"
    causes = (
        f"{idle_cause_label(cause)} {time_us / steady_us:.0%}"
        for cause, time_us in device["idle_us"].items()
        if time_us >= SMALLEST_IDLE_SHARE * steady_us
    )
    return paragraph("Trace: ", text) + paragraph("Idle:  ", ", ".join(causes))


def _busy_share(device: TracedDevice) -> float:
    return device["steady_busy_us"] / (device["steady_us"] or 1)


def work_paragraphs(device: TracedDevice) -> list[list[str]]:
    """Return the lines on kernels and copies, in groups that can be dropped one by one."""
    paragraphs = [paragraph("Work:  ", _kernels_text(device))]
    busy_us = device["steady_busy_us"] or 1
    for kernel in device["top_kernels"][:SHOWN_KERNELS]:
        line = f"{kernel['time_us'] / busy_us:>11.0%} {printable(kernel['name'])}"
        paragraphs.append([line[:WIDTH]])
    paragraphs.append(paragraph("Copies: ", _slowest_copies_text(device)))
    return paragraphs


def _kernels_text(device: TracedDevice) -> str:
    facts = [count(device["steady_kernels"], "kernel")]
    if device["short_kernel_share"] is not None:
        facts.append(f"{device['short_kernel_share']:.0%} under 10 us")
    if device["tensor_core_share"] is not None:
        facts.append(f"{device['tensor_core_share']:.0%} of their time on tensor cores")
    return ", ".join(facts)


def _slowest_copies_text(device: TracedDevice) -> str:
    """Describe the kind of copy between the host and the GPU that took the most time."""
    with_host = [copies for copies in device["copies"] if copies["direction"] != "d2d"]
    if not with_host:
        return ""
    slowest = max(with_host, key=lambda copies: copies["time_us"])
    destination = "GPU" if slowest["direction"] == "h2d" else "host"
    text = f"{slowest['count']:,} to the {destination}"
    if slowest["pageable"]:
        text += ", pageable,"
    time_us = slowest["time_us"]
    text += f" in {microseconds(time_us)}"
    size_bytes = slowest["bytes"] or 0
    if size_bytes >= FEWEST_BYTES_FOR_A_RATE and time_us:
        text += f": {size(size_bytes)} at {number(size_bytes / time_us / 1000)} GB/s"
    return text
