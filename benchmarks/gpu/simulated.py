"""The simulated device, with its kernels put into profiler traces, as CUPTI puts a real one's."""

import json
import time
from pathlib import Path

import torch
from support.simulator import DEVICE, Stream, stream, streams

__all__ = ["DEVICE", "trace"]

KERNEL_S, LAUNCH_US = 5e-6, 2

_export = torch.profiler.profile.export_chrome_trace
_kernels: list[tuple[int, float, float, float]] = []  # Card, launch, start and end.


def trace(card: Stream) -> None:
    """Put this card's kernels into the traces."""
    card.operator_s = KERNEL_S
    launch = card.launch

    def noting_the_launch(seconds: float) -> None:
        now_s, count = card.clock.now(), len(card.kernels)
        launch(seconds)
        _kernels.extend((streams.index(card), now_s, *times) for times in card.kernels[count:])

    card.launch = noting_the_launch


def _with_the_kernels(profiler: torch.profiler.profile, path: str) -> None:
    _export(profiler, path)
    saved = json.loads(Path(path).read_text())
    events = saved["traceEvents"]
    steps = [event for event in events if event.get("name", "").startswith("ProfilerStep")]
    begin_us, end_us = min(s["ts"] for s in steps), max(s["ts"] + s["dur"] for s in steps)
    origin_us = (time.time() - stream.clock.now()) * 1e6 - saved.get("baseTimeNanoseconds", 0) / 1e3
    host = {"ph": "X", "cat": "cuda_runtime", "pid": steps[0]["pid"], "tid": steps[0]["tid"]}
    for key, (card, launched_s, start_s, end_s) in enumerate(_kernels):
        if begin_us <= (launched_us := origin_us + launched_s * 1e6) < end_us:
            args = {"correlation": key + 1, "device": card}
            call = {"name": "cudaLaunchKernel", "ts": launched_us, "dur": LAUNCH_US, "args": args}
            kernel = {
                "name": "simulated",
                "ts": origin_us + start_s * 1e6,
                "dur": (end_s - start_s) * 1e6,
            }
            events.append({**host, **call})
            events.append(
                {"ph": "X", "cat": "kernel", "pid": card, "tid": 7, **kernel, "args": args}
            )
    Path(path).write_text(json.dumps(saved))


trace(stream)
torch.profiler.profile.export_chrome_trace = _with_the_kernels
