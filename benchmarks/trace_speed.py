"""Times `whyidle report` on a large trace, beside Holistic Trace Analysis."""

import argparse
import gzip
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.corpus import CORPUS

TIMES_FASTER, TIMES_SMALLER = 25, 5
LARGE_BYTES, LARGE_PEAK_MB = 2e9, 1000
# A shared machine's speed drifts within the peer's one run, so ours are spread between those.
OWN_RUNS_PER_ROUND = 5
# Each copy's ids start this much higher.
ID_STEP = 10_000_000
IDS = ("correlation", "External id", "external id", "Python id", "Python parent id", "Ev Idx")

PEER = """
import sys
from hta.trace_analysis import TraceAnalysis
print(TraceAnalysis(trace_dir=sys.argv[1]).get_temporal_breakdown(visualize=False))
"""


def lay_end_to_end(source: Path, target: Path, size_bytes: float) -> int:
    """Write as many copies as come nearest to the size. Returns the number of kernels."""
    trace = json.loads(gzip.decompress(source.read_bytes()))
    events = trace.pop("traceEvents")
    timed = [event for event in events if event.get("ph") == "X"]
    period_us = max(e["ts"] + e["dur"] for e in timed) - min(e["ts"] for e in timed)
    steps = {e["name"] for e in timed if e["name"].startswith("ProfilerStep#")}
    with target.open("w") as file:
        file.write(
            json.dumps({"distributedInfo": {"rank": 0}, **trace})[:-1] + ', "traceEvents": [\n'
        )
        made = 0
        while not made or file.tell() * (1 + 0.5 / made) < size_bytes:
            moved = (shifted(event, made, period_us, len(steps)) for event in events)
            file.write(",\n" * bool(made) + ",\n".join(json.dumps(e, indent=1) for e in moved))
            made += 1
        file.write("\n]}\n")
    return made * sum(str(event.get("cat")).lower() == "kernel" for event in timed)


def shifted(event: dict, copy: int, period_us: float, step_count: int) -> dict:
    event = {**event, "ts": event.get("ts", 0) + copy * period_us}
    if "id" in event:
        event["id"] += copy * ID_STEP
    if args := event.get("args"):
        event["args"] = args | {id: args[id] + copy * ID_STEP for id in IDS if args.get(id)}
    if event.get("name", "").startswith("ProfilerStep#"):
        event["name"] = f"ProfilerStep#{int(event['name'][13:]) + copy * step_count}"
    return event


class Run(NamedTuple):
    """What one whole command cost, with the processes that it started."""

    time_s: float
    cpu_s: float
    peak_mb: float  # Of its largest process.


def measure(*command: object) -> tuple[Run, bytes]:
    with tempfile.TemporaryFile() as output:
        began_s = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        elapsed_s, process.returncode = time.perf_counter() - began_s, status
        if status:
            sys.exit(f"{command[0]} failed")
        output.seek(0)
        cpu_s = usage.ru_utime + usage.ru_stime
        return Run(elapsed_s, cpu_s, usage.ru_maxrss * 1024 / 1e6), output.read()


def ours(path: Path, kernels: int) -> Run:
    run, output = measure(sys.executable, "-m", "whyidle", "report", path, "--json")
    summary = json.loads(output)
    if summary["trace"]["kernels"] != kernels:
        sys.exit("whyidle miscounted the kernels")
    if not (summary["model"] or {}).get("flops_per_step"):
        sys.exit("whyidle did not analyse the model; use a trace that has shapes")
    return run


def row(tool: str, path: Path, runs: list[Run]) -> Run:
    times_s, cpus_s, peaks_mb = zip(*runs, strict=True)
    run = Run(statistics.median(times_s), statistics.median(cpus_s), max(peaks_mb))
    time_s = f"{run.time_s:.2f}"
    if len(runs) > 1:
        time_s += f" ({min(times_s):.2f} to {max(times_s):.2f})"
    size_mb = path.stat().st_size / 1e6
    print(f"| {tool} | {size_mb:,.0f} | {time_s} | {run.cpu_s:.1f} | {run.peak_mb:,.0f} |")
    return run


def made(source: Path, target: Path, size_bytes: float) -> int:
    # In a process of its own: a child's peak memory starts at its parent's.
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(lay_end_to_end, source, target, size_bytes).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, metavar="PYTHON", help="one that has HTA 0.5.0")
    parser.add_argument("--trace", default="ddp-eager-a100", help="a folder of the corpus")
    parser.add_argument("--mb", type=float, default=400, help="the trace's size, to within a copy")
    parser.add_argument("--rounds", type=int, default=3, help="turns of whyidle and the peer")
    parser.add_argument("--large", action="store_true", help="also read a trace of 2 GB")
    options = parser.parse_args()
    source, meets = CORPUS / "traces" / options.trace / "trace.json.gz", True
    if not source.exists():
        sys.exit(f"no {source}; name the corpus's folder in WHYIDLE_CORPUS")
    print("| Tool | Trace, MB | Time, s | CPU time, s | Peak memory, MB |")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        kernels = made(source, path, options.mb * 1e6)
        own_runs = []
        peers_runs = []
        for _ in range(options.rounds):
            own_runs += [ours(path, kernels) for _ in range(OWN_RUNS_PER_ROUND)]
            if options.peer:
                peers_runs.append(measure(options.peer, "-c", PEER, folder)[0])
        own = row("whyidle", path, own_runs)
        if options.peer:
            peer = row("Holistic Trace Analysis", path, peers_runs)
            faster = peer.time_s / own.time_s
            meets = faster >= TIMES_FASTER and peer.peak_mb >= TIMES_SMALLER * own.peak_mb
        if options.large:
            kernels = made(source, path, LARGE_BYTES)
            large = row("whyidle", path, [ours(path, kernels) for _ in range(options.rounds)])
            meets &= large.peak_mb < LARGE_PEAK_MB
    if options.peer:
        print(f"whyidle is {faster:.1f} times as fast; the target is {TIMES_FASTER}.")
    return 0 if meets else 1


if __name__ == "__main__":
    sys.exit(main())
