"""whyidle doctor"""

from __future__ import annotations

import json
import sys
from pathlib import Path

from whyidle.cli.output import Parser, write
from whyidle.doctor.checks import checks_of
from whyidle.doctor.inventory import take_inventory
from whyidle.errors import WhyidleError
from whyidle.render.checks import render_checks
from whyidle.render.style import Style


def main(words: list[str]) -> int:
    parser = Parser(
        prog="whyidle doctor", description="Check this machine before a job is run on it."
    )
    parser.add_argument(
        "--data",
        type=Path,
        action="append",
        default=[],
        metavar="PATH",
        help="say whether this is on a network mount; may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print the checks as JSON")
    options = parser.parse_args(words)
    try:
        checks = checks_of(take_inventory(options.data))
    except OSError as error:
        raise WhyidleError(f"{error.filename}: {error.strerror}") from None
    as_json = json.dumps({"checks": checks}, indent=2) + "\n"
    write(as_json if options.json else render_checks(checks, Style.of(sys.stdout)))
    return 0
