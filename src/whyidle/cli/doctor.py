"""`whyidle doctor`: checks this machine before a job is run on it."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from whyidle.cli.output import Parser, write
from whyidle.doctor.checks import checks_of
from whyidle.doctor.inventory import take_inventory
from whyidle.errors import WhyidleError
from whyidle.render.doctor import render_checks
from whyidle.render.style import Style


def main(argv: list[str]) -> int:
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
    options = parser.parse_args(argv)
    try:
        checks = checks_of(take_inventory(options.data))
    except OSError as error:
        raise WhyidleError(f"{error.filename}: {error.strerror}") from None
    if options.json:
        write(json.dumps({"checks": checks}, indent=2) + "\n")
    else:
        write(render_checks(checks, Style.of(sys.stdout)))
    return 0
