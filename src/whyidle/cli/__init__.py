"""The `whyidle` command. Each subcommand has a file, imported only when it is used."""

from __future__ import annotations

import argparse
import importlib
import sys

import whyidle
from whyidle.cli.output import Parser, say
from whyidle.errors import WhyidleError

COMMANDS = {
    "run": "run a job unedited, and say why it is slow",
    "report": "diagnose a recorded run, profiler traces or GPU logs",
    "compare": "say whether a change helped",
    "tune": "try fixes in short trials, and prove those that work",
    "watch": "show a run, this machine or an inference server, live",
    "export": "give a run to Perfetto, Prometheus or a provider's support",
    "doctor": "check this machine before a job is run on it",
    "demo": "see whyidle tell a fast input path from a slow one",
}


def _meant(word: str) -> str:
    import difflib

    if word.startswith(("python", "torchrun")) or word.endswith((".py", ".sh")):
        return "run train.py"
    return next(iter(difflib.get_close_matches(word, COMMANDS)), "--help")


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    parser = Parser(
        prog="whyidle",
        description=whyidle.__doc__,
        epilog="commands:\n" + "\n".join(f"  {name:<9}{job}" for name, job in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"whyidle {whyidle.__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="see below")
    if not words:
        parser.print_help(sys.stderr)
        return 2
    if words[0] not in COMMANDS and not words[0].startswith("-"):
        parser.error(f"{words[0]!r} is not a command; try `whyidle {_meant(words[0])}`")
    # The rest is not parsed here: argparse would swallow the `--` that `run` needs to see.
    command = parser.parse_args(words[:1]).command
    try:
        exit_code: int = importlib.import_module(f"whyidle.cli.{command}").main(words[1:])
    except WhyidleError as error:
        say(str(error))
        return error.exit_code
    return exit_code
