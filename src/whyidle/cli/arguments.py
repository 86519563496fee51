"""Types of command-line values."""

from __future__ import annotations

import argparse
import contextlib


def positive(text: str) -> int:
    if text.isdecimal() and 1 <= int(text[:12]) < 10**9:
        return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")


def amount(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < 1e12:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number, 0 or more")


def add_price(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--price-per-hour", type=amount, metavar="P", help="of one GPU, in any currency"
    )
