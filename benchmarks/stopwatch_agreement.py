"""Check whyidle's step count and mean step time against the examples' own stopwatches."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"
JOBS = (
    "hf_trainer.py",
    "lightning_classifier.py",
    "resnet_jpeg.py --workers 0",
    "resnet_jpeg.py --workers 2",
)
MOST_ERROR = 0.03


def agrees(job: str, scratch: Path) -> bool:
    script, *arguments = job.split()
    run, stopwatch = scratch / "run", scratch / "stopwatch.json"
    wrapper = [sys.executable, "-m", "whyidle", "run", "--out", run]
    result = subprocess.run(
        [*wrapper, EXAMPLES / script, *arguments, "--stopwatch", stopwatch],
        capture_output=True,
        text=True,
    )
    if result.returncode:
        sys.exit(result.stderr)
    summary = json.loads((run / "final_summary.json").read_text())
    steps, ends_s = summary["steps"], json.loads(stopwatch.read_text())
    mean_ms, warmup = steps["time_ms"]["mean"], steps["warmup_count"]
    true_ms = mean_after(ends_s, warmup)
    error = mean_ms / true_ms - 1
    print(
        f"| `{job}` | {steps['count']} of {len(ends_s)} | {warmup} | {true_ms:.1f} | {mean_ms:.1f} "
        f"| {error:+.1%} | {mean_ms / mean_after(ends_s, 1) - 1:+.1%} |",
        flush=True,
    )
    return steps["count"] == len(ends_s) and abs(error) <= MOST_ERROR


def mean_after(ends_s: list[float], skipped: int) -> float:
    return (ends_s[-1] - ends_s[skipped - 1]) / (len(ends_s) - skipped) * 1000


def main() -> int:
    print("| Job | Steps found | Warm-up | Stopwatch, ms | whyidle, ms | Error | With warm-up |")
    print("|---|---|---|---|---|---|---|")
    results = []
    for job in JOBS:
        with tempfile.TemporaryDirectory() as scratch:
            results.append(agrees(job, Path(scratch)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
