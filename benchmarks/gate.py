"""How often the gate fails identical code, and catches a 10% slowdown, on real repeated runs."""

import argparse
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import whyidle
from whyidle.compare.verdict import compare

RUNS_A_SIDE, LIMIT_PCT, DRAWS = 5, 5, 1000

# Like a job on a GPU, it mostly waits, so the host's noise is a small part of its step.
JOB = """
import sys, time, torch
torch.manual_seed(0)
torch.set_num_threads(1)
model = torch.nn.Linear(256, 256)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x in torch.utils.data.DataLoader(torch.randn(64 * 60, 256), 64):
    began_s = time.perf_counter()
    model(x).square().mean().backward()
    optimizer.step()
    time.sleep(0.015)
    time.sleep(float(sys.argv[1]) * (time.perf_counter() - began_s))
"""


def record(folder: Path, name: str, slowdown: float) -> dict:
    command = [sys.executable, "-m", "whyidle", "run", "--out", name, "job.py", str(slowdown)]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return whyidle.load(folder / name)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20, help="of each kind (default: 20)")
    parser.add_argument("--busy", action="store_true", help="compute on the CPU, and do not wait")
    options = parser.parse_args()
    runs, work = options.runs, "[x @ model.weight for _ in range(150)]"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job.py").write_text(
            JOB.replace("time.sleep(0.015)", work) if options.busy else JOB
        )
        pairs = [(record(folder, f"a{i}", 0), record(folder, f"b{i}", 0.1)) for i in range(runs)]
    same, slower = zip(*pairs, strict=True)
    draw, results = random.Random(0).sample, {"identical": Counter(), "slower": Counter()}
    for _ in range(DRAWS):
        chosen = draw(same, 2 * RUNS_A_SIDE)
        afters = {"identical": chosen[RUNS_A_SIDE:], "slower": draw(slower, RUNS_A_SIDE)}
        for case, after in afters.items():
            results[case][compare(chosen[:RUNS_A_SIDE], after, LIMIT_PCT)["gate"]["result"]] += 1
    print(f"The slower job's speed-up over all runs: {compare(same, slower, None)['speedup']:.3f}")
    print("| Code | Passed | Inconclusive | Failed |")
    for case, counts in results.items():
        shares = (f"{counts[name] / DRAWS:.1%}" for name in ("passed", "inconclusive", "failed"))
        print("|", " | ".join([case, *shares]), "|")
    wrong = results["identical"]["failed"], DRAWS - results["slower"]["failed"]
    return 0 if max(wrong) <= 0.05 * DRAWS else 1


if __name__ == "__main__":
    sys.exit(main())
