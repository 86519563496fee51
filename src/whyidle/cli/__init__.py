"""The `whyidle` command. Each subcommand has a file, imported only when it is used."""

from __future__ import annotations

import argparse
import gc
import importlib
import os
import signal
import sys

import whyidle
from whyidle.cli.output import Parser, say
from whyidle.errors import DEBUG_VARIABLE, WhyidleError

COMMANDS = {
    "run": "run a job unedited, and say why it is slow",
    "attach": "diagnose a job that is already running",
    "report": "diagnose a recorded run, profiler traces or GPU logs",
    "compare": "say whether a change helped",
    "history": "sum the lost hours of many runs, and find what got slower",
    "tune": "try fixes in short trials, and prove those that work",
    "watch": "show a run, this machine or an inference server, live",
    "export": "give a run to Perfetto, Prometheus or a provider's support",
    "doctor": "check this machine before a job is run on it",
    "demo": "see whyidle tell a fast input path from a slow one",
}


def main(argv: list[str] | None = None) -> int:
    """Run a command, and return its exit code. An error is printed as one line."""
    owns_the_process = argv is None
    if argv is None:
        argv = sys.argv[1:]
    parser = _parser()
    if not argv:
        parser.print_help(sys.stderr)
        return 2
    if argv[0] not in COMMANDS and not argv[0].startswith("-"):
        parser.error(f"{argv[0]!r} is not a command; try `whyidle {_suggest_command(argv[0])}`")
    # The rest is not parsed here: argparse would swallow the `--` that `run` needs to see.
    command = parser.parse_args(argv[:1]).command
    if owns_the_process and command == "report":
        gc.set_threshold(100_000)  # Thousands of ranks are a million objects, and no garbage.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its threads would only spin.
    try:
        module = importlib.import_module(f"whyidle.cli.{command}")
        if owns_the_process:
            gc.freeze()  # Else each full collection, and the exit, walks all that was imported.
        exit_code: int = module.main(argv[1:])
        if owns_the_process and command == "report":
            gc.freeze()  # Else the exit walks and frees each rank's objects.
    except WhyidleError as error:
        say(str(error))
        return error.exit_code
    except MemoryError as error:
        error.__traceback__ = None  # Its frames hold the memory.
        say(f"there is not enough memory for `whyidle {command}`")
        return WhyidleError.exit_code
    except Exception as error:  # Such as a journal's note with a field of the wrong type.
        if os.environ.get(DEBUG_VARIABLE) == "1":
            raise
        say(
            f"`whyidle {command}` failed ({type(error).__name__}: {error})."
            f" Its input is damaged, or this is a bug; {DEBUG_VARIABLE}=1 shows where"
        )
        return WhyidleError.exit_code
    except KeyboardInterrupt:
        if not owns_the_process:
            raise
        from whyidle.launch.signals import exit_as

        return exit_as(-signal.SIGINT)  # A shell leaves its loop only if the command died of it.
    return exit_code


def _parser() -> Parser:
    listing = "\n".join(f"  {name:<9}{purpose}" for name, purpose in COMMANDS.items())
    parser = Parser(
        prog="whyidle",
        description=whyidle.__doc__,
        epilog=f"commands:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"whyidle {whyidle.__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="see below")
    return parser


def _suggest_command(word: str) -> str:
    import difflib

    if word.startswith(("python", "torchrun")) or word.endswith((".py", ".sh")):
        return "run train.py"
    matches = difflib.get_close_matches(word, COMMANDS)
    if matches:
        return matches[0]
    return "--help"
