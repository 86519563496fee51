"""whyidle report"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from whyidle.cli.messages import say
from whyidle.model.run import UnreadableError
from whyidle.render.data import render_json
from whyidle.render.style import Style, printable
from whyidle.render.text import render_text
from whyidle.reports import report_on


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="whyidle report",
        description="Show the verdict on a run that has finished, crashed or is still going.",
    )
    parser.add_argument(
        "paths",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="a run folder, the folders of one job's nodes, or a final_summary.json",
    )
    parser.add_argument("--json", action="store_true", help="print the whole summary as JSON")
    options = parser.parse_args(words)
    try:
        report = report_on(*options.paths)
    except UnreadableError as error:
        say(printable(str(error)))
        return 2
    text = render_json(report) if options.json else render_text(report, Style.of(sys.stdout))
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    except BrokenPipeError:  # As under `| head`. Python would complain again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
