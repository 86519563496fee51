"""Types of command-line values."""

from __future__ import annotations

import argparse


def positive(text: str) -> int:
    if text.isdecimal() and 1 <= int(text[:12]) < 10**9:
        return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")
