"""A report's time and memory on long runs, their size on disk, and what summary() costs.

Each run has a planted fault. With --real, a real job of a million steps is recorded too.
The rows for loader workers, generate() and rollouts are measured only if --only names them.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import summary
from scale import RUNS, Cluster, timed_report, watched_report
from support import loops

DAY_S = 86_400
MOST_MB = 300
REAL_STEPS, MOST_GROWTH_MB = 1_000_000, 5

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


def late_rank(cluster: Cluster) -> str:
    cluster.ms["input"][5] += 250
    return "rank 5"


def late_loader(cluster: Cluster) -> str:
    cluster.ms["input"][5] += 75
    return "rank 5"


def sudden_slowdown(cluster: Cluster) -> str:
    first = cluster.steps * 2 // 3
    cluster.ms["residual"][:, first:] += 600
    return f"step {first + 1:,}"


def one_stall(cluster: Cluster) -> str:
    cluster.ms["residual"][0, cluster.steps // 3] += 0.4 * 5 * cluster.steps
    return "train.py:39"


class Case(NamedTuple):
    """A made-up run, the fault in it, and its targets."""

    title: str
    ranks: int
    steps: int
    step_ms: float
    plant: Callable[[Cluster], str] | None  # It returns what the verdict must say.
    kind: str
    most_s: float
    most_disk_mb: float = float("inf")
    job: Callable[[int, int], Cluster] = Cluster


CASES = {
    "week": Case("A week on 8 GPUs", 8, 7 * DAY_S, 1000, sudden_slowdown, "SLOWING_DOWN", 15),
    "day": Case("A day on 8 GPUs", 8, DAY_S, 1000, late_rank, "INPUT_STRAGGLER", 3, 50),
    "million": Case("5 ms steps on a GPU", 1, 1_000_000, 5, one_stall, "RESIDUAL_HEAVY", 2),
}

_WORKERS = Case("", 8, 230_400, 300, late_loader, "INPUT_STRAGGLER", 15)
MORE_CASES = {
    "workers": _WORKERS._replace(
        title="A day on 8 GPUs, with 8 lasting workers each",
        job=partial(loops.ClusterWithWorkers, epoch_steps=5000, workers=8),
    ),
    "restarts": _WORKERS._replace(
        title="The same, with new workers every 500 steps",
        job=partial(loops.ClusterWithWorkers, epoch_steps=500, workers=8, is_persistent=False),
    ),
    "generate": Case("A day of generate()", 1, 9000, 0, None, "", 3),
    "grpo": Case("A day of GRPO", 1, 4500, 0, None, "ROLLOUT_BOUND", 3),
    "ppo": Case("Two hours of PPO", 1, 1350 * 320, 0, None, "ROLLOUT_BOUND", 3),
}
LOOPS = {
    "generate": partial(loops.requests, 9000, tokens=250, idle_s=2),
    "grpo": partial(loops.completions, 4500, tokens=500, reward_s=3),
    "ppo": partial(loops.rollouts, 1350, actions=2048, updates=320, environment_ms=1.5),
}


def write(case: Case, folder: Path) -> str:
    """Each phase varies by 2%, and readings, stacks and the device's times vary too."""
    if case.plant is None:
        if not folder.exists():
            loops.write_loop(folder, LOOPS[folder.name]())
        return ""
    cluster = case.job(case.ranks, case.steps)
    cluster.ms = {phase: ms * case.step_ms / 100 for phase, ms in cluster.ms.items()}
    cluster.communication_ms *= case.step_ms / 100
    cluster.is_noisy = True
    expected = case.plant(cluster)
    if not folder.exists():
        cluster.write(lambda node: folder)
    return expected


def measure(case: Case, folder: Path, expected: str) -> bool:
    """Print a row. The times are of reports that also write the web page."""
    page = folder.with_name("page.html")
    found, peak_bytes = watched_report(folder, "--html", page)
    times_s = sorted(timed_report(folder, "--html", page)[0] for _ in range(RUNS))
    time_s = times_s[RUNS // 2]
    verdict = found["verdict"]
    said = " ".join(map(str, [f"rank {verdict['rank']}", *verdict.values()]))
    is_right = found["steps"]["count"] == case.steps
    is_right &= not case.kind or (verdict["kind"] == case.kind and expected in said)
    disk_mb = sum(file.stat().st_size for file in folder.glob("recordings/*")) / 1e6
    peak_mb = peak_bytes / 1e6
    print(
        f"| {case.title} | {found['steps']['count']:,} | {disk_mb:.0f} | {time_s:.1f} "
        f"({times_s[0]:.1f} to {times_s[-1]:.1f}) | {peak_mb:.0f} | "
        f"{page.stat().st_size / 1e6:.2f} | {verdict['kind']}{'' if is_right else ', WRONG'} |",
        flush=True,
    )
    return (
        is_right and time_s <= case.most_s and peak_mb <= MOST_MB and disk_mb <= case.most_disk_mb
    )


def measure_a_real_job(folder: Path) -> bool:
    """Its memory's growth is counted after the first tenth of its steps."""
    (script := folder.with_name("train.py")).write_text(JOB)
    command = [sys.executable, "-m", "whyidle", "run", "--out", folder, script, str(REAL_STEPS)]
    resident_mb = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    growth_mb = max(resident_mb[1:]) - resident_mb[1]
    title = f"A real job on the CPU, which grew by {growth_mb:.1f} MB"
    case = CASES["million"]._replace(title=title, steps=REAL_STEPS, kind="")
    return measure(case, folder, "") and growth_mb <= MOST_GROWTH_MB


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    rows = [*CASES, "summary"]
    parser.add_argument("--only", nargs="+", choices=[*rows, *MORE_CASES], default=rows)
    parser.add_argument("--real", action="store_true")
    parser.add_argument("--keep", type=Path, help="keep the made-up runs here, and use them again")
    options = parser.parse_args()
    cases = {name: case for name, case in (CASES | MORE_CASES).items() if name in options.only}
    with tempfile.TemporaryDirectory() as temporary:
        folders = [(options.keep or Path(temporary)) / name for name in cases]
        with ProcessPoolExecutor(2) as pool:
            expected = list(pool.map(write, cases.values(), folders))
        print("| Run | Steps | Disk, MB | Report, s | Its memory, MB | Page, MB | Verdict |")
        are_met = list(map(measure, cases.values(), folders, expected))
        if options.real:
            are_met.append(measure_a_real_job(Path(temporary) / "real"))
    if "summary" in options.only:
        print()
        are_met.append(not summary.main(DAY_S))
    return not all(are_met)


if __name__ == "__main__":
    sys.exit(main())
