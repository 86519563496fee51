"""Run public programs unedited, apply the first fix advised, and compare forecast and real gain."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from catalogue import PROGRAMS, Program
from checkout import check_out
from fixes import Fix, find_fix

STOPWATCH = Path(__file__).with_name("stopwatch.py").absolute()
NO_TELEMETRY = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
NO_FIX = Fix("", "")
MAX_DURATION = "2m"
MAX_ERROR = 0.25
TARGET_SHARE = 0.9
# A report shows no range whose ends are under 10% apart, so a bare figure stands for that much.
IMPLIED_MARGIN = 1.05


@dataclass(frozen=True)
class Result:
    """What whyidle said of one program, and what its fix gained."""

    program: Program
    verdict: dict
    fix_label: str = ""
    real_speedup: float | None = None

    @property
    def advises_a_fix(self) -> bool:
        return self.verdict["severity"] != "info"

    @property
    def error(self) -> float | None:
        if self.real_speedup is None or self.verdict["fix_speedup"] is None:
            return None
        return self.verdict["fix_speedup"] / self.real_speedup - 1

    @property
    def is_close(self) -> bool:
        return self.error is not None and abs(self.error) <= MAX_ERROR

    @property
    def is_in_range(self) -> bool:
        if self.error is None:
            return False
        forecast = self.verdict["fix_speedup"]
        implied = (forecast / IMPLIED_MARGIN, forecast * IMPLIED_MARGIN)
        least, most = self.verdict["fix_speedup_range"] or implied
        return least <= self.real_speedup <= most


def run_in(tree: Path, program: Program, command: list, log: Path, variables: dict) -> None:
    search_path = os.pathsep.join(filter(None, (str(tree), os.environ.get("PYTHONPATH"))))
    environment = os.environ | NO_TELEMETRY | variables | {"PYTHONPATH": search_path}
    with log.open("w") as output:
        done = subprocess.run(
            command, cwd=tree / program.folder, env=environment, stdout=output, stderr=output
        )
    if done.returncode:
        sys.exit(f"{program.name} failed:\n{log.read_text()[-2000:]}")


def diagnose(program: Program, tree: Path) -> dict:
    out = tree.with_name("run")
    whyidle = [sys.executable, "-m", "whyidle", "run", "--out", out, f"--steps={program.steps[1]}"]
    whyidle.append(f"--duration={MAX_DURATION}")
    run_in(tree, program, [*whyidle, *program.command.split()], tree.with_name("run.log"), {})
    return json.loads((out / "final_summary.json").read_text())["verdict"]


def bare_step_ms(program: Program, tree: Path, fix: Fix = NO_FIX) -> float:
    result = tree.with_name("step_ms")
    result.unlink(missing_ok=True)
    steps = program.stopwatch_steps or program.steps
    stopwatch = [sys.executable, STOPWATCH, result, program.counts, *map(str, steps)]
    command = [*stopwatch, *program.command.split(), *fix.arguments.split()]
    run_in(tree, program, command, tree.with_name("bare.log"), fix.environment)
    return float(result.read_text())


def measure(program: Program, repositories: Path, work: Path, rounds: int) -> Result:
    tree = work / program.name / "unedited"
    check_out(program, repositories, tree)
    verdict = diagnose(program, tree)
    fix = find_fix(program.name, verdict["fix"])
    if fix is None or not rounds:
        return Result(program, verdict)
    fixed_tree = shutil.copytree(tree, tree.with_name("fixed"))
    fix.apply(fixed_tree / program.folder)
    before_ms = []
    after_ms = []
    for _ in range(rounds):
        before_ms.append(bare_step_ms(program, tree))
        after_ms.append(bare_step_ms(program, fixed_tree, fix))
    # Other load only ever slows a run, so each side's quickest is its least disturbed.
    return Result(program, verdict, fix.label, min(before_ms) / min(after_ms))


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_result(result: Result) -> None:
    verdict = result.verdict
    label = result.fix_label
    if result.advises_a_fix and not label:
        label = "Not applied"
    forecast = ""
    if verdict["fix_speedup"]:
        forecast = f"{verdict['fix_speedup']:.2f}"
    if verdict["fix_speedup_range"]:
        forecast += " ({:.2f} to {:.2f})".format(*verdict["fix_speedup_range"])
    print_row(
        f"`{result.program.name}`",
        result.program.field,
        " ".join(f"`{name}`" for name in (verdict["kind"], verdict["cause"]) if name),
        verdict["where"] or "",
        label,
        forecast,
        f"{result.real_speedup:.2f}" if result.real_speedup else "",
        "" if result.error is None else f"{result.error:+.0%}",
    )


def print_scores(results: list[Result]) -> bool:
    """Print each set's score, and return whether all programs together meet the targets."""
    advised = [result for result in results if result.advises_a_fix]
    print()
    print_row("Set", "Fixes advised", "Within 25%", "Range holds the truth")
    for name, is_held_out in (("Used in development", False), ("Held out", True)):
        own = [result for result in advised if result.program.is_held_out == is_held_out]
        close = sum(result.is_close for result in own)
        print_row(name, len(own), close, sum(result.is_in_range for result in own))
    counts = (sum(each.is_close for each in advised), sum(each.is_in_range for each in advised))
    return min(counts) >= TARGET_SHARE * len(advised)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these programs")
    parser.add_argument("--rounds", type=int, default=3, help="before and after (default: 3)")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder for runs and logs")
    parser.add_argument(
        "--repositories",
        type=Path,
        default=Path(sys.prefix, "repositories"),
        metavar="DIR",
        help="holds clones as OWNER/NAME; those that are missing are fetched",
    )
    options = parser.parse_args()
    unknown = set(options.names) - {program.name for program in PROGRAMS}
    if unknown:
        parser.error(f"no such program: {', '.join(sorted(unknown))}")
    results = []
    print_row("Program", "Field", "Verdict", "Line", "Fix", "Forecast", "Real", "Error")
    with tempfile.TemporaryDirectory() as scratch:
        work = (options.keep or Path(scratch)).absolute()
        for program in PROGRAMS:
            if not options.names or program.name in options.names:
                results.append(measure(program, options.repositories, work, options.rounds))
                print_result(results[-1])
    return 0 if print_scores(results) else 1


if __name__ == "__main__":
    sys.exit(main())
