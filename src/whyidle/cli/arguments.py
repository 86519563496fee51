"""Types of command-line values."""

from __future__ import annotations

import argparse
import contextlib
import re
from pathlib import Path

from whyidle.launch.command import lacks_its_script

_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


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
    """In seconds."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d*)?) ?(s|m|min|h|)", text.strip().lower())
    if found and float(found[1]):
        return float(found[1]) * _SECONDS[found[2]]
    raise argparse.ArgumentTypeError(f"{text!r} is not a time, such as 90s, 30m or 2h")


def own_and_the_jobs(
    parser: argparse.ArgumentParser, words: list[str]
) -> tuple[argparse.Namespace, list[str]]:
    """Long options are ours. The job's words start at the first that is not one."""
    switches = [name for its in parser._actions if its.nargs == 0 for name in its.option_strings]
    own = 0
    while own < len(words) and words[own] != "--" and words[own].startswith(("--", "-h")):
        own += 1 if "=" in words[own] or words[own] in switches else 2
    options, rest = parser.parse_args(words[:own]), words[own:]
    if rest in ([], ["--"]):
        parser.error("name a script, a module or a command to run")
    if lacks_its_script(rest):
        is_a_variable = re.match(r"[A-Z_][A-Z\d_]*=", rest[0])
        cause = "put variables before `whyidle`" if is_a_variable else "no such file or command"
        parser.exit(2, f"whyidle: {rest[0]!r}: {cause}\n")
    return options, rest


def add_html(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write it as one web page")


def add_price(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--price-per-hour", type=amount, metavar="P", help="of one GPU, in any currency"
    )
