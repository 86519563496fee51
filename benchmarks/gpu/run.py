"""Run every check that needs a GPU, in stages, the most telling first.

It needs no network and installs nothing. A stage that fails does not stop the next, and what is
known so far is saved after each, so that a run which is cut off keeps its results.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from xml.etree import ElementTree

import psutil
from results import Results
from stages import ON_REQUEST, ROOT, STAGES, Command, Options

BUDGET_S = 520  # With the start and the last saving, that is within 9 minutes.
SHORTEST_COMMAND_S = 5
# The CPU needs this many times as long as the limits, which are made for a GPU's machine.
REHEARSAL_SLOWNESS = 5


def environment() -> dict[str, str]:
    entries = str(ROOT / "src"), str(ROOT / "tests"), os.environ.get("PYTHONPATH")
    path = os.pathsep.join(filter(None, entries))
    return {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}


def failure_of(command: Command, limit_s: float, results: Results) -> str | None:
    """Run a command, and end all that it started. Return why it failed, if it did."""
    if limit_s < SHORTEST_COMMAND_S:
        return "no time was left"
    process = subprocess.Popen(
        [sys.executable, *map(str, command.words)],
        cwd=ROOT,
        env=environment(),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )
    copier = threading.Thread(target=results.copy_to_the_log, args=(process.stdout,), daemon=True)
    copier.start()
    try:
        status = process.wait(limit_s)
    except subprocess.TimeoutExpired:
        return f"stopped after {limit_s:.0f} s"
    finally:
        end_the_family(process)
        copier.join(1)
    if status:
        return f"exit status {status}"
    if command.test_report and not tests_that_ran(command.test_report):
        return "no test ran"
    return None


def end_the_family(process: subprocess.Popen[str]) -> None:
    """Ranks have sessions of their own, and one that was left would hold the GPU."""
    with contextlib.suppress(psutil.Error):
        for member in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                member.kill()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def tests_that_ran(report: Path) -> int:
    cases = ElementTree.parse(report).iter("testcase")
    return sum(case.find("skipped") is None for case in cases)


def run_stages(names: list[str], options: Options, results: Results, budget_s: float) -> list[str]:
    """Return a line for each stage that failed."""
    began_s, failed = time.monotonic(), []
    slowness = REHEARSAL_SLOWNESS if options.is_a_rehearsal else 1
    for name in names:
        folder = options.work / name
        folder.mkdir()
        commands = STAGES[name](folder, options)
        failures = [] if commands else ["it has nothing to run"]
        for command in commands:
            spent_s = time.monotonic() - began_s
            results.log(f"\n=== {name}, at {spent_s:.0f} s: {command.title}\n")
            limit_s = min(command.limit_s * slowness, budget_s * slowness - spent_s)
            if failure := failure_of(command, limit_s, results):
                results.log(f"=== FAILED: {failure}\n")
                failures.append(f"{command.title}: {failure}")
            results.save(folder)
        if failures:
            failed.append(f"{name} ({'; '.join(failures)})")
    results.log(f"\n=== {len(names)} stages in {time.monotonic() - began_s:.0f} s\n")
    return failed


def sees_a_gpu() -> bool:
    code = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", code]).returncode == 0


def chosen(variable: str) -> list[str]:
    return os.environ.get(variable, "").replace(",", " ").split()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearsal", action="store_true", help="at small sizes, with no GPU")
    is_a_rehearsal = parser.parse_args().rehearsal
    names = chosen("STAGES") or [name for name in STAGES if name not in ON_REQUEST]
    if unknown := set(names) - set(STAGES):
        parser.error(f"no stage is called {min(unknown)!r}; there are {', '.join(STAGES)}")
    if not is_a_rehearsal and not sees_a_gpu():
        parser.error("torch sees no GPU; `make gpu-rehearsal` needs none")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    work = Path(tempfile.mkdtemp(prefix="gpu-"))
    results = Results(Path(os.environ.get("RESULTS") or ROOT / "gpu-results"))
    try:
        options = Options(work, is_a_rehearsal, chosen("JOBS"))
        failed = run_stages(list(dict.fromkeys(names)), options, results, BUDGET_S)
        results.log("".join(f"FAILED: {line}\n" for line in failed) or "Every stage passed.\n")
        results.log(f"Saved in {results.folder}\n\n{results.table}")
    finally:
        shutil.rmtree(work, ignore_errors=True)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
