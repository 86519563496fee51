"""The options and value parsers that several commands share."""

from __future__ import annotations

import argparse
import contextlib
import re
from pathlib import Path

from whyidle.launch.command import is_script_missing

_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


def positive(text: str) -> int:
    if text.isdecimal() and 1 <= int(text[:12]) < 10**9:
        return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")


def port(text: str) -> int:
    if text.isdecimal() and int(text[:6]) < 1 << 16:
        return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a port, from 0 to 65535")


def amount(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < 1e12:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number, 0 or more")


def time_span(text: str) -> float:
    """Return the seconds in a time such as 90s, 30m or 2h."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d*)?) ?(s|m|min|h|)", text.strip().lower())
    if match and float(match[1]):
        return float(match[1]) * _SECONDS_PER_UNIT[match[2]]
    raise argparse.ArgumentTypeError(f"{text!r} is not a time, such as 90s, 30m or 2h")


def parse_options_and_job(
    parser: argparse.ArgumentParser, argv: list[str]
) -> tuple[argparse.Namespace, list[str]]:
    """Return whyidle's options, and the arguments after them, which are the job's."""
    job_start = _job_start_index(parser, argv)
    options = parser.parse_args(argv[:job_start])
    job_args = argv[job_start:]
    if job_args in ([], ["--"]):
        parser.error("name a script, a module or a command to run")
    if is_script_missing(job_args):
        cause = "no such file or command"
        if re.match(r"[A-Z_][A-Z\d_]*=", job_args[0]):
            cause = "put variables before `whyidle`"
        parser.exit(2, f"whyidle: {job_args[0]!r}: {cause}\n")
    return options, job_args


def _job_start_index(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    """Return the index of the first argument that is neither a long option nor its value."""
    switches = [
        name for action in parser._actions if action.nargs == 0 for name in action.option_strings
    ]
    index = 0
    while index < len(argv) and argv[index] != "--" and argv[index].startswith(("--", "-h")):
        if "=" in argv[index] or argv[index] in switches:
            index += 1
        else:
            index += 2
    return index


def add_html(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write it as one web page")


def add_price(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--price-per-hour", type=amount, metavar="P", help="of one GPU, in any currency"
    )
