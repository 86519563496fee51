"""The lines of the text report that are about traces and logs."""

from __future__ import annotations

from whyidle.escaping import printable
from whyidle.model.summary import Copies, Input, TracedDevice, TraceSummary
from whyidle.render.style import WIDTH, paragraph
from whyidle.units import count, microseconds, number, size

SHOWN_KERNELS = 3
CAUSES = {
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


def inputs_line(inputs: list[Input]) -> str:
    if len(inputs) == 1:
        return f"whyidle: {inputs[0]['name']} is {inputs[0]['format']}."
    names = ", ".join(each["name"] for each in inputs[:2])
    return f"whyidle: read {names}" + (f" and {len(inputs) - 2:,} more." if inputs[2:] else ".")


def judged(trace: TraceSummary) -> TracedDevice | None:
    at = trace["judged_device"]
    return trace["devices"][at] if at is not None and 0 <= at < len(trace["devices"]) else None


def idle_lines(trace: TraceSummary, device: TracedDevice) -> list[str]:
    whole_us = device["steady_us"] or 1
    name = (device["name"] or f"GPU {device['index']}").removeprefix("NVIDIA ")
    text = f"{name} busy {device['steady_busy_us'] / whole_us:.0%} of {microseconds(whole_us)}"
    if len(trace["devices"]) > 1:
        shares = [each["steady_busy_us"] / (each["steady_us"] or 1) for each in trace["devices"]]
        text += f" ({len(shares)} GPUs: {min(shares):.0%} to {max(shares):.0%})"
    if device["startup_us"]:
        text += f", after {microseconds(device['startup_us'])} of start-up"
    if device["communication_us"]:
        text += f"; exposed communication {device['exposed_communication_us'] / whole_us:.0%}"
    causes = (
        f"{CAUSES.get(cause, cause)} {time_us / whole_us:.0%}"
        for cause, time_us in device["idle_us"].items()
        if time_us >= 0.01 * whole_us
    )
    return paragraph("Trace: ", text) + paragraph("Idle:  ", ", ".join(causes))


def kernel_line(device: TracedDevice) -> list[str]:
    short, tensor = device["short_kernel_share"], device["tensor_core_share"]
    facts = [count(device["steady_kernels"], "kernel")]
    facts += [] if short is None else [f"{short:.0%} under 10 us"]
    facts += [] if tensor is None else [f"{tensor:.0%} of their time on tensor cores"]
    return paragraph("Work:  ", ", ".join(facts))


def top_kernels(device: TracedDevice) -> list[list[str]]:
    """A list for each, so that they can be left out one by one."""
    whole_us = device["steady_busy_us"] or 1
    return [
        [f"{kernel['time_us'] / whole_us:>11.0%} {printable(kernel['name'])}"[:WIDTH]]
        for kernel in device["top_kernels"][:SHOWN_KERNELS]
    ]


def copy_lines(device: TracedDevice) -> list[str]:
    crossing = [each for each in device["copies"] if each["direction"] != "d2d"]
    slowest = sorted(crossing, key=lambda each: -each["time_us"])[:1]
    return paragraph("Copies: ", "; ".join(map(_copies, slowest)))


def _copies(copies: Copies) -> str:
    text = f"{copies['count']:,} to the {'GPU' if copies['direction'] == 'h2d' else 'host'}"
    text += f"{', pageable,' if copies['pageable'] else ''} in {microseconds(copies['time_us'])}"
    size_bytes, time_us = copies["bytes"] or 0, copies["time_us"]
    if size_bytes >= 1 << 20 and time_us:
        text += f": {size(size_bytes)} at {number(size_bytes / time_us / 1000)} GB/s"
    return text
