"""How long a report on many ranks takes, and how much memory, as ranks and steps grow."""

import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.cluster import Cluster

SIZES = ((128, 1000), (128, 8000), (1024, 1000))
MOST_S, MOST_BYTES, SCREEN_LINES = 10, 1e9, 24
RUNS = 3


def report(folder: Path, *options: str) -> tuple[str, float, int]:
    """The text, the time, and the most that the command's processes held together."""
    began_s, peak_bytes = time.perf_counter(), 0
    command = [sys.executable, "-m", "whyidle", "report", *options, folder]
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(command, stdout=output)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = process, *process.children()
                peak_bytes = max(peak_bytes, sum(each.memory_info().rss for each in family))
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(0.1)
        output.seek(0)
        return output.read(), time.perf_counter() - began_s, peak_bytes


def write(folder: Path, ranks: int, steps: int) -> None:
    cluster = Cluster(ranks, steps)
    cluster.ms["input"][ranks - 3] += 25
    cluster.write(lambda node: folder)


def main() -> int:
    print("| Ranks | Steps | Journals, MB | Time, s | Peak memory, MB | Lines |")
    for ranks, steps in SIZES:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write(folder, ranks, steps)
            verdict = json.loads(report(folder, "--json")[0])["verdict"]
            if (verdict["kind"], verdict["rank"]) != ("INPUT_STRAGGLER", ranks - 3):
                sys.exit(f"wrong verdict: {verdict}")
            runs = sorted((report(folder) for _ in range(RUNS)), key=lambda run: run[1])
            size_bytes = sum(file.stat().st_size for file in folder.glob("*/*"))
        text, time_s, peak_bytes = runs[RUNS // 2]
        lines = len(text.splitlines())
        print(
            f"| {ranks:,} | {steps:,} | {size_bytes / 1e6:.0f} | {time_s:.1f} "
            f"({runs[0][1]:.1f} to {runs[-1][1]:.1f}) | {peak_bytes / 1e6:.0f} | {lines} |",
            flush=True,
        )
    return 0 if time_s <= MOST_S and peak_bytes <= MOST_BYTES and lines <= SCREEN_LINES else 1


if __name__ == "__main__":
    sys.exit(main())
