"""Run one job under `whyidle run --profile`, and set what it found live beside the trace.

The live figures come from the journals alone, and the true ones from the trace alone. Kernels
take as long with the profiler as without, so the true idle time of an unprofiled step is that
step less the trace's busy time for each step.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
from catalogue import JOBS, PROFILED_STEPS, REHEARSED_STEPS
from PIL import Image
from results import ROW

from whyidle import journal
from whyidle.analysis.ranks.selection import select_ranks
from whyidle.analysis.steps.host_device_overlap import idle_between_kernels, measure_overlap
from whyidle.analysis.steps.optimizers import find_cpu_update
from whyidle.analysis.steps.step_stats import with_samples
from whyidle.model.run import Run
from whyidle.model.summary import Report
from whyidle.pipeline import diagnose_run, report_on
from whyidle.readers.run.folder import read_run

HEALTHY = {"COMPUTE_BOUND", "BALANCED"}
LARGEST_IDLE_ERROR = 0.15  # Of a step: the share at which a wait becomes a finding.


def write_photos(folder: Path, is_a_rehearsal: bool) -> None:
    """Of ImageNet's usual size. A CPU trains so slowly that a rehearsal needs a camera's."""
    count, size = (4, (4800, 3600)) if is_a_rehearsal else (256, (500, 375))
    folder.mkdir()
    generator = np.random.default_rng(0)
    for index in range(count):
        pattern = generator.integers(0, 256, (size[1] // 3, size[0] // 3, 3), dtype=np.uint8)
        Image.fromarray(pattern).resize(size).save(folder / f"{index}.jpg", quality=90)


def record(name: str, stage: Path, is_a_rehearsal: bool) -> int:
    job, photos = JOBS[name], stage / "photos"
    if name.startswith("resnet") and not photos.exists():
        write_photos(photos, is_a_rehearsal)
    steps = REHEARSED_STEPS if is_a_rehearsal else job.steps
    words = ["-m", "whyidle", "run", "--out", stage / name, "--profile-after", steps]
    if job.ranks > 1:
        words += ["--nproc-per-node", job.ranks]
    words += [Path(__file__).with_name(job.script), name, steps + PROFILED_STEPS, photos]
    if is_a_rehearsal:
        words.append("--rehearsal")
    return subprocess.run([sys.executable, *map(str, words)]).returncode


def live_idle_share(run: Run) -> float | None:
    """Return the estimate for the rank that sets the pace, or None on the host's clock."""
    stats = select_ranks(run).pace_setter
    sampled = stats and with_samples(stats).sampled
    overlap = sampled and measure_overlap(sampled)
    if not overlap:
        return None
    table, idle = sampled.table, sampled.idle
    idle_ms = idle_between_kernels(overlap.starved_ms, overlap.unclear_ms)
    if update := find_cpu_update(table, idle, sampled.samples, stats.process):
        idle_ms = max(idle_ms, update.idle_ms)
    idle_ms += table.mean(idle.estimate_us, ~idle.in_model) / 1000
    return idle_ms / table.per_step_ms(table.steady_us)


def true_idle_shares(traced: Report, step_ms: float) -> tuple[float | None, float | None]:
    """Return the idle share of an unprofiled step, and of the profiled ones."""
    trace, step_count = traced["trace"], traced["steps"]["timed_count"]
    if not trace or trace["judged_device"] is None or not step_count:
        return None, None
    device = trace["devices"][trace["judged_device"]]
    busy_ms = device["steady_busy_us"] / 1000 / step_count
    return max(1 - busy_ms / step_ms, 0), 1 - device["steady_busy_us"] / device["steady_us"]


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def compare(name: str, folder: Path, is_a_rehearsal: bool) -> tuple[list[str], list[str]]:
    """Return the job's cells in the table, and what is wrong."""
    job, run = JOBS[name], read_run(folder)
    live, traced = diagnose_run(run).report, report_on(folder / journal.TRACES)
    verdict, true_verdict = live["verdict"]["kind"], traced["verdict"]["kind"]
    step_ms = live["steps"]["time_ms"]["mean"] or float("nan")
    idle, (true_idle, profiled_idle) = live_idle_share(run), true_idle_shares(traced, step_ms)

    failed = [hook for process in run.processes for hook in process.failed_hooks]
    faults = [f"{hook} failed" for hook in failed if hook not in job.failing_hooks]
    steps = (REHEARSED_STEPS if is_a_rehearsal else job.steps) + PROFILED_STEPS
    if live["steps"]["count"] != steps:
        faults.append(f"{live['steps']['count']} steps, not {steps}")
    if job.holds_in_a_rehearsal or not is_a_rehearsal:
        right = job.verdicts or (HEALTHY if true_verdict in HEALTHY else {true_verdict})
        if verdict not in right:
            faults.append(f"not {' or '.join(sorted(right))}")
    if job.is_simulated or not is_a_rehearsal:
        if idle is None or true_idle is None:
            faults.append("no device time")
        elif abs(idle - true_idle) > LARGEST_IDLE_ERROR and not is_a_rehearsal:
            faults.append("idle time differs")
    shares = map(percent, (idle, true_idle, profiled_idle))
    return [f"{step_ms:.1f}", verdict, true_verdict, *shares], faults


def write_row(folder: Path, cells: list[str]) -> None:
    folder.mkdir(exist_ok=True)
    (folder / ROW).write_text(f"| {' | '.join(cells)} |\n")


def visible_cards() -> int:
    import torch  # It takes seconds, and only one job asks.

    return torch.cuda.device_count()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=JOBS)
    parser.add_argument("stage", type=Path, help="the folder that takes the run")
    parser.add_argument("--rehearsal", action="store_true")
    options = parser.parse_args()
    folder = options.stage / options.name
    cards = JOBS[options.name].cards
    if cards > 1 and not options.rehearsal and visible_cards() < cards:
        write_row(folder, [options.name, *"-" * 6, f"not run: it needs {cards} GPUs"])
        return 0
    write_row(folder, [options.name, *"-" * 6, "NO: it did not finish"])
    if status := record(options.name, options.stage, options.rehearsal):
        return status
    cells, faults = compare(options.name, folder, options.rehearsal)
    is_judged = JOBS[options.name].holds_in_a_rehearsal or not options.rehearsal
    agrees = "yes" if is_judged else "not judged"
    write_row(folder, [options.name, *cells, f"NO: {'; '.join(faults)}" if faults else agrees])
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
