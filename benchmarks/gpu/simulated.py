"""The simulated device, with its kernels put into profiler traces, as CUPTI puts a real one's."""

import json
import time
from pathlib import Path

import torch
from support.simulator import DEVICE, stream

__all__ = ["DEVICE"]

KERNEL_S, LAUNCH_US = 5e-6, 2

stream.operator_s = KERNEL_S
_launch, _export = stream.launch, torch.profiler.profile.export_chrome_trace
_launched_s: list[float] = []  # For each of the stream's kernels.


def _noting_the_launch(seconds: float) -> None:
    now_s = stream.clock.now()
    _launch(seconds)
    _launched_s.extend([now_s] * (len(stream.kernels) - len(_launched_s)))


def _with_the_kernels(profiler: torch.profiler.profile, path: str) -> None:
    _export(profiler, path)
    trace = json.loads(Path(path).read_text())
    events = trace["traceEvents"]
    steps = [event for event in events if event.get("name", "").startswith("ProfilerStep")]
    begin_us, end_us = min(s["ts"] for s in steps), max(s["ts"] + s["dur"] for s in steps)
    origin_us = (time.time() - stream.clock.now()) * 1e6 - trace.get("baseTimeNanoseconds", 0) / 1e3
    host = {"ph": "X", "cat": "cuda_runtime", "pid": steps[0]["pid"], "tid": steps[0]["tid"]}
    for key, (launched_s, (start_s, _)) in enumerate(zip(_launched_s, stream.kernels, strict=True)):
        if begin_us <= (launched_us := origin_us + launched_s * 1e6) < end_us:
            args = {"correlation": key + 1, "device": 0}
            call = {"name": "cudaLaunchKernel", "ts": launched_us, "dur": LAUNCH_US, "args": args}
            kernel = {"name": "simulated", "ts": origin_us + start_s * 1e6, "dur": KERNEL_S * 1e6}
            events.append({**host, **call})
            events.append({"ph": "X", "cat": "kernel", "pid": 0, "tid": 7, **kernel, "args": args})
    Path(path).write_text(json.dumps(trace))


stream.launch = _noting_the_launch
torch.profiler.profile.export_chrome_trace = _with_the_kernels
