"""`whyidle demo`: trains one model with a fast and a slow input path, and shows both."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path

from whyidle.cli.output import Parser, say
from whyidle.errors import WhyidleError
from whyidle.escaping import printable
from whyidle.launch.job import run_job
from whyidle.launch.recording import Recording
from whyidle.launch.run_folder import default_folder
from whyidle.launch.signals import SignalBlock, exit_as


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="whyidle demo",
        description="Train one small model twice, with a fast and a slow input path.",
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="where to keep the two runs")
    out = parser.parse_args(argv).out
    if importlib.util.find_spec("torch") is None:
        raise WhyidleError("the demo trains a model, so it needs PyTorch here: pip install torch")

    signal_block = SignalBlock()  # Before NumPy starts its threads.
    from whyidle.pipeline import diagnose_paths
    from whyidle.render.side_by_side import render_side_by_side
    from whyidle.render.style import Style
    from whyidle.save_report import save

    reports = {}
    try:
        out = out or default_folder("demo")
        for speed in ("fast", "slow"):
            say(f"training with a {speed} input path")
            recording = Recording(out / speed, "demo")
            command = [sys.executable, "-m", "whyidle.demo_job", speed]
            returncode = run_job(command, recording, signal_block)
            if returncode:
                return exit_as(returncode)
            diagnosis = diagnose_paths(recording.folder)
            reports[f"{speed} input"] = diagnosis.report
            save(diagnosis.report, diagnosis.charts(), recording.folder)
    except OSError as error:
        raise WhyidleError(
            f"cannot write to {error.filename or out} ({error.strerror}); try another --out"
        ) from None

    print("\n" + render_side_by_side(reports, Style.of(sys.stdout)))
    print("Same model both times. The slow run wastes 5 ms of CPU on each sample.")
    print(f"See its whole report: whyidle report {printable(str(recording.folder))}")
    print("Try your own job:     whyidle run train.py")
    return 0
