"""Record a million real steps, and a tenth as many. Measure memory, disk and the report."""

import json
import operator
import subprocess
import sys
import tempfile
from pathlib import Path

from scale import RUNS, Cluster, report

STEPS = (100_000, 1_000_000)
MOST_GROWTH_MB, MOST_BYTES_A_STEP, MOST_S, MOST_MB, MOST_PAGE_MB = 5, 100, 5, 500, 2

JOB = """
import json, sys, psutil, torch
from torch.utils.data import DataLoader, TensorDataset

torch.set_num_threads(1)
model, steps, resident_mb = torch.nn.Linear(8, 1), int(sys.argv[1]), []
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
loader = DataLoader(TensorDataset(torch.randn(2 * steps // 20, 8)), batch_size=2)
for epoch in range(20):
    for (x,) in loader:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    resident_mb.append(psutil.Process().memory_info().rss / 1e6)
print(json.dumps(resident_mb))
"""


def record(folder: Path, steps: int) -> float:
    """How much the job's memory grew after the first tenth of its steps."""
    (script := folder.with_name("train.py")).write_text(JOB)
    command = [sys.executable, "-m", "whyidle", "run", "--out", folder, script, str(steps)]
    resident_mb = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return max(resident_mb[1:]) - resident_mb[1]


def make_up(folder: Path, steps: int) -> None:
    """5 ms steps on a device, which has a stamp for each mark."""
    cluster = Cluster(1, steps)
    cluster.ms = {phase: ms / 25 for phase, ms in cluster.ms.items()}
    cluster.communication_ms /= 25
    cluster.write(lambda node: folder)


def measure(folder: Path, steps: int, growth_mb: float | None) -> bool:
    found = json.loads(report(folder, "--json")[0])["steps"]["count"]
    each_bytes = sum(file.stat().st_size for file in folder.glob("recordings/*")) / steps
    page = folder.with_name("page.html")
    runs = sorted(report(folder, "--html", str(page))[1:] for _ in range(RUNS))
    time_s, peak_mb = runs[RUNS // 2][0], max(peak for _, peak in runs) / 1e6
    page_mb = page.stat().st_size / 1e6
    job, growth = ("Made up", "") if growth_mb is None else ("Real", f"{growth_mb:.1f}")
    print(
        f"| {job} | {steps:,} | {found:,} | {growth} | {each_bytes:.0f} | {time_s:.1f} "
        f"({runs[0][0]:.1f} to {runs[-1][0]:.1f}) | {peak_mb:.0f} | {page_mb:.2f} |",
        flush=True,
    )
    figures = growth_mb or 0, each_bytes, time_s, peak_mb, page_mb
    limits = MOST_GROWTH_MB, MOST_BYTES_A_STEP, MOST_S, MOST_MB, MOST_PAGE_MB
    return found == steps and all(map(operator.le, figures, limits))


def main() -> int:
    print("| Job | Steps | Found | Growth, MB | Bytes a step | Report, s | Its MB | Page, MB |")
    are_met = []
    for steps in STEPS:
        with tempfile.TemporaryDirectory() as name:
            real, made_up = Path(name) / "real", Path(name) / "made-up"
            are_met.append(measure(real, steps, record(real, steps)))
            make_up(made_up, steps)
            measure(made_up, steps, None)
    return not all(are_met)


if __name__ == "__main__":
    sys.exit(main())
