"""Words the latest readings of a server, a GPU and the host, for the live screen and the page."""

from __future__ import annotations

from whyidle.model.live import LatestReadings
from whyidle.render.figures import Figure
from whyidle.units import memory_text, number

# The host's readings, with the most useful first: a format, and a factor to its unit.
_HOST_FORMATS = {
    "io_wait_pct": ("I/O wait {:.0f}%", 1),
    "disk_read_bytes_per_s": ("reads {:.0f} MB/s", 1e-6),
    "disk_write_bytes_per_s": ("writes {:.0f} MB/s", 1e-6),
    "runnable": ("{:.0f} runnable", 1),
    "blocked": ("{:.0f} blocked", 1),
}


def busy_text(pct: float | None) -> str:
    if pct is None:
        return "?"
    return f"{pct:.0f}%"


def server_figures(server: LatestReadings) -> list[Figure]:
    latest = server.latest
    figures = [
        Figure(f"requests {name}", f"{latest[name]:.0f}", f"{{}} {name}")
        for name in ("running", "waiting")
        if name in latest
    ]
    if "kv_cache" in latest:
        figures.append(Figure("KV cache", f"{latest['kv_cache']:.0%}", "KV cache {}"))
    if "tokens_per_s" in latest:
        figures.append(Figure("tokens/s", number(latest["tokens_per_s"]), "{} tokens/s"))
    return figures


def idlest_gpus(gpus: list[LatestReadings], most: int) -> list[LatestReadings]:
    """Return the idlest GPUs, in their own order."""
    rows = sorted(range(len(gpus)), key=lambda row: gpus[row].latest.get("util_pct", -1))
    return [gpus[row] for row in sorted(rows[:most])]


def gpu_details(gpu: LatestReadings) -> list[str]:
    """Return the same details for every GPU, the most useful first, padded to line up.

    One that is unknown is empty.
    """
    latest = gpu.latest

    def reading(name: str, template: str) -> str:
        if name not in latest:
            return ""
        return template.format(latest[name])

    memory = ""
    if "memory_used_bytes" in latest and "memory_total_bytes" in latest:
        memory = f"{memory_text(latest['memory_used_bytes'], latest['memory_total_bytes']):>12}"
    return [
        memory,
        reading("power_w", "{:>3.0f} W"),
        reading("temperature_c", "{:>2.0f} C"),
        ", ".join(gpu.programs)[:28],
        reading("sm_clock_mhz", "{:>4.0f} MHz"),
        (gpu.name or "").removeprefix("NVIDIA ")[:22],
    ]


def host_details(host: LatestReadings) -> list[str]:
    latest = host.latest
    details = []
    if "ram_used_bytes" in latest:
        details.append(f"RAM {memory_text(latest['ram_used_bytes'], latest['ram_total_bytes'])}")
    if latest.get("swap_in_bytes_per_s"):
        details.append(f"swapping {latest['swap_in_bytes_per_s'] / 1e6:.1f} MB/s")
    for name, (template, factor) in _HOST_FORMATS.items():
        if name in latest:
            details.append(template.format(latest[name] * factor))
    return details
