"""Tune the faults whose fix is a setting, and time each tool's patch against the hand-made fix."""

import argparse
import json
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import tools
from cases import Case, all_cases
from run import row

# Each one's own fix is a change that `tune` can make.
TUNABLE = (
    *("anomaly_detection", "gc_automatic", "gc_explicit", "sim_copy_blocking", "sim_empty_cache"),
    *("startup_init", "startup_lazy_index", "storage_stream", "too_many_threads"),
)
LEAST_SHARE, LONGEST_S = 0.9, 180


@dataclass
class Tuned:
    said: str
    time_s: float
    script: Path | None  # With the tool's patch, if it claimed a gain.


def copy_of(case: Case, folder: Path) -> Path:
    folder.mkdir()
    return Path(shutil.copy(case.path, folder))


def by_whyidle(script: Path) -> Tuned:
    began_s = time.monotonic()
    tune = sys.executable, "-m", "whyidle", "tune", "--json"
    result = tools.call(script.parent, *tune, "--", sys.executable, script.name)
    time_s = time.monotonic() - began_s
    if result.returncode:
        sys.exit(f"{script.name} failed:\n{result.stderr}")
    best = json.loads(result.stdout)["best"]
    if best is None:
        return Tuned("nothing", time_s, None)
    subprocess.run(["git", "apply"], input=best["diff"], cwd=script.parent, text=True, check=True)
    changes = ", ".join(f"{name}={value}" for name, value in best["changes"].items())
    return Tuned(f"{changes}: {best['speedup']:.2f}x", time_s, script)


def by_train_doctor(script: Path, peers: Path) -> Tuned:
    began_s, before = time.monotonic(), script.read_text()
    fix = peers / "train-doctor", "fix", "--keep", "--no-card", "--quiet"
    try:
        result = tools.call(script.parent, *fix, "--", peers / "python", script.name)
    except subprocess.TimeoutExpired:
        return Tuned("timed out", time.monotonic() - began_s, None)
    is_patched = script.read_text() != before
    said = "a patch" if is_patched else "failed" if result.returncode > 1 else "nothing"
    return Tuned(said, time.monotonic() - began_s, script if is_patched else None)


def quickest_ms(case: Case, commands: dict[str, tuple], rounds: int) -> dict[str, float]:
    """Bare, in turns, by the job's own stopwatch."""
    times_ms = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            with tools.empty_folder() as folder:
                result = tools.call(folder, sys.executable, *command)
            times_ms[name].append(tools.stopwatch_ms(case, result))
    return {name: min(its) for name, its in times_ms.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the jobs whose names start so")
    parser.add_argument("--rounds", type=int, default=3, help="of each timing (default: 3)")
    parser.add_argument("--peers", type=Path, metavar="BIN", help="holds train-doctor")
    options = parser.parse_args()
    tuners = {"whyidle": by_whyidle}
    if options.peers:
        tuners["train-doctor"] = lambda script: by_train_doctor(script, options.peers.absolute())

    is_met = True
    row("Job", "Hand-made", *(f"{tool}: {x}" for tool in tuners for x in ("said", "s", "share")))
    for case in sorted(all_cases(), key=lambda case: case.kind is None):
        is_wanted = case.name in TUNABLE or (case.kind is None and case.ranks == 1)
        if not is_wanted or not case.name.startswith(tuple(options.names or [""])):
            continue
        with tools.empty_folder() as folder:
            tuned = {tool: tune(copy_of(case, folder / tool)) for tool, tune in tuners.items()}
            shares, speedup = dict.fromkeys(tuned), None
            if case.kind:
                commands = {"slow": (case.path,), "fixed": (case.path, "--fixed")}
                commands |= {tool: (its.script,) for tool, its in tuned.items() if its.script}
                ms = quickest_ms(case, commands, options.rounds)
                speedup, saved_ms = ms["slow"] / ms["fixed"], ms["slow"] - ms["fixed"]
                shares = {t: (ms["slow"] - ms.get(t, ms["slow"])) / saved_ms for t in tuned}
        cells = (
            (its.said, f"{its.time_s:.0f}", f"{shares[tool]:.0%}" if case.kind else "")
            for tool, its in tuned.items()
        )
        row(case.name, f"{speedup:.2f}x" if speedup else "", *(x for its in cells for x in its))
        ours = tuned["whyidle"]
        is_met &= ours.time_s <= LONGEST_S
        is_met &= shares["whyidle"] >= LEAST_SHARE if case.kind else ours.script is None
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
