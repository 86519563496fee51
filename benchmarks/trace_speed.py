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

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.corpus import CORPUS

TIMES_FASTER, TIMES_SMALLER = 10, 5
LARGE_BYTES, LARGE_PEAK_MB = 2e9, 1000
# Each copy's ids start this much higher.
ID_STEP = 10_000_000
IDS = ("correlation", "External id", "external id", "Python id", "Python parent id", "Ev Idx")

PEER = """
import sys
from hta.trace_analysis import TraceAnalysis
print(TraceAnalysis(trace_dir=sys.argv[1]).get_temporal_breakdown(visualize=False))
"""


def lay_end_to_end(source: Path, target: Path, copies: int | None) -> int:
    """So many copies, or else enough for a large file. Returns the number of kernels."""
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
        while made < copies if copies else file.tell() < LARGE_BYTES:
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


def measure(*command: object) -> tuple[float, float, bytes]:
    """Seconds and peak MB of the whole process, and its output."""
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
        return elapsed_s, usage.ru_maxrss * 1024 / 1e6, output.read()


def ours(path: Path, kernels: int) -> tuple[float, float]:
    time_s, peak_mb, output = measure(sys.executable, "-m", "whyidle", "report", path, "--json")
    if json.loads(output)["trace"]["kernels"] != kernels:
        sys.exit("whyidle miscounted the kernels")
    return time_s, peak_mb


def row(tool: str, path: Path, runs: list[tuple[float, float]]) -> tuple[float, float]:
    times_s, peaks_mb = zip(*runs, strict=True)
    time_s, peak_mb = statistics.median(times_s), max(peaks_mb)
    spread = f"{min(times_s):.1f} to {max(times_s):.1f}"
    print(
        f"| {tool} | {path.stat().st_size / 1e6:,.0f} | {time_s:.1f} ({spread}) | {peak_mb:,.0f} |"
    )
    return time_s, peak_mb


def made(source: Path, target: Path, copies: int | None) -> int:
    # In a process of its own: a child's peak memory starts at its parent's.
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(lay_end_to_end, source, target, copies).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, metavar="PYTHON", help="one that has HTA 0.5.0")
    parser.add_argument("--trace", default="ddp-eager-a100", help="a folder of the corpus")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    source, meets = CORPUS / "traces" / options.trace / "trace.json.gz", True
    if not source.exists():
        sys.exit(f"no {source}; name the corpus's folder in WHYIDLE_CORPUS")
    print("| Tool | Trace, MB | Time, s | Peak memory, MB |")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        kernels, own, peers = made(source, path, 10), [], []
        for _ in range(options.rounds):
            own.append(ours(path, kernels))
            peers += [measure(options.peer, "-c", PEER, folder)[:2]] if options.peer else []
        time_s, peak_mb = row("whyidle", path, own)
        if peers:
            peer_s, peer_mb = row("Holistic Trace Analysis", path, peers)
            meets = peer_s >= TIMES_FASTER * time_s and peer_mb >= TIMES_SMALLER * peak_mb
        kernels = made(source, path, None)
        _, peak_mb = row("whyidle", path, [ours(path, kernels) for _ in range(options.rounds)])
    return 0 if meets and peak_mb < LARGE_PEAK_MB else 1


if __name__ == "__main__":
    sys.exit(main())
