"""whyidle watch"""

from __future__ import annotations

import argparse
import math
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from whyidle.cli.arguments import add_price, port, time_span
from whyidle.cli.output import Parser, say, write
from whyidle.errors import UnreadableError
from whyidle.launch.samplers.server import ScrapeError
from whyidle.render.data import render_json
from whyidle.render.style import Style
from whyidle.render.text import render_text
from whyidle.units import duration
from whyidle.watch.machine import ThisMachine
from whyidle.watch.screen import Lines, display_on
from whyidle.watch.targets import Subject, WatchedMachine, WatchedRun, WatchedServer
from whyidle.watch.web import USUAL_PORT, Website, open_website
from whyidle.watch.when_idle import Idleness

LOOK_EVERY_S, LINE_EVERY_S = 1, 5
MOST_TIME_SHARE = 0.1  # Of one core, however many ranks there are.


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="whyidle watch",
        description="Show a run, an inference server or, given neither, this machine, live.",
    )
    add = parser.add_argument
    add("run", nargs="?", type=Path, metavar="RUN", help="a run folder, or a folder of runs")
    add("--metrics", metavar="URL", help="of vLLM, SGLang or llama.cpp, which is then recorded")
    add("--duration", type=time_span, metavar="TIME", help="stop after, say, 10m")
    add("--interval", type=time_span, metavar="TIME", help="between updates, or between scrapes")
    add("--out", type=Path, metavar="DIR", help="record the machine or the server here")
    add_price(parser)
    add("--json", action="store_true", help="print the summary as JSON in the end")
    add = parser.add_argument_group("to act on an idle machine").add_argument
    add("--when-idle", type=time_span, metavar="TIME", help="once every GPU has idled this long,")
    add("--exec", metavar="COMMAND", help="stop, and run this in a shell")
    add = parser.add_argument_group("for a browser and for Prometheus").add_argument
    add("--web", action="store_true", help="serve a live page, and /metrics")
    add("--port", type=port, help=f"default: {USUAL_PORT}, or any free one")
    add("--host", metavar="ADDRESS", help="default: 127.0.0.1, which only this machine reaches")
    return parser


def _parse(words: list[str]) -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_args(words)
    if options.run and (options.metrics or options.out):
        parser.error("a run is recorded already, so it takes neither --metrics nor --out")
    if bool(options.when_idle) != bool(options.exec):
        parser.error("give --when-idle and --exec together")
    options.web |= bool(options.host) or options.port is not None
    return options


def main(words: list[str]) -> int:
    options = _parse(words)
    try:
        website = _website(options)
        return _watch(options, website) if website or not options.web else 2
    except (ScrapeError, UnreadableError) as error:
        say(str(error))
    except OSError as error:
        say(f"cannot write to {error.filename or options.out or 'stdout'} ({error.strerror})")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 2


def _website(options: argparse.Namespace) -> Website | None:
    host = options.host or "127.0.0.1"
    try:
        return open_website(host, options.port) if options.web else None
    except (OSError, UnicodeError, TypeError) as error:
        say(f"cannot listen on {host} ({getattr(error, 'strerror', None) or error})")
        return None


def _subject(options: argparse.Namespace) -> Subject:
    if options.run:
        return WatchedRun(options.run)
    if not options.metrics:
        return WatchedMachine(options.out)
    server = WatchedServer(options.metrics, options.out, options.interval)
    say(f"recording {server.name} to {server.recording and server.recording.folder}")
    return server


def _watch(options: argparse.Namespace, website: Website | None) -> int:
    idleness = ThisMachine(None).idleness if options.when_idle else None
    if idleness and idleness.no_gpu:
        say(f"--when-idle goes by this machine's GPUs. {idleness.no_gpu}")
        return 2
    # With a server or --json, stdout holds the report alone.
    stream = sys.stderr if options.json or options.metrics else sys.stdout
    line_every_s = LINE_EVERY_S if options.metrics else options.interval or LINE_EVERY_S
    display = display_on(stream, line_every_s)
    display.stop_on_signals()
    subject = _subject(options)
    if website:
        say(f"serving {website.url}")
    with display.shown():
        is_idle = _follow(subject, display, website, idleness, options)
    try:
        if subject.recording or options.json or not (display.is_stopped or is_idle):
            report = subject.finish(options.price_per_hour)
            write(
                render_json(report) if options.json else render_text(report, Style.of(sys.stdout))
            )
        if subject.recording:
            say(f"saved in {subject.recording.folder}")
    finally:  # A full disk must not keep a rented machine running.
        has_failed = is_idle and not display.is_stopped and _run_the_command(idleness, options)
    return 2 if has_failed else 0


def _follow(
    subject: Subject,
    display: Lines,
    website: Website | None,
    idleness: Idleness | None,
    options: argparse.Namespace,
) -> bool:
    """Returns whether it stopped because the GPUs had idled long enough."""
    ends_s = time.monotonic() + (options.duration or math.inf)
    every_s = LOOK_EVERY_S if options.metrics else options.interval or LOOK_EVERY_S
    view, cost_s = subject.look(), 0.0  # The first look also catches up, so its cost is no guide.
    while not display.is_stopped:
        if idleness:
            idleness.see_the_job(view.is_at_work)
        if _idle_left_s(idleness, options) <= 0:
            return True
        shown = replace(view, notices=view.notices + _of_idling(idleness, options))
        if website:
            shown.url, website.view = website.url, shown
        display.show(shown)
        outlasts_the_run = bool(website or idleness)
        is_over = view.report["status"] != "running" and not outlasts_the_run
        if is_over or time.monotonic() >= ends_s:
            break
        left_s = min(ends_s - time.monotonic(), _idle_left_s(idleness, options) + LOOK_EVERY_S)
        display.wait(min(max(every_s, cost_s / MOST_TIME_SHARE), left_s))
        began_s = time.thread_time()
        try:
            view = subject.look()
        except UnreadableError as error:
            if not outlasts_the_run:
                raise
            view = replace(view, gpus=[], notices=[f"This is out of date: {error}"])
        cost_s = time.thread_time() - began_s
    return False


def _idle_left_s(idleness: Idleness | None, options: argparse.Namespace) -> float:
    if idleness is None:
        return math.inf
    state = idleness.state()
    return float(options.when_idle - (0 if isinstance(state, str) else state))


def _of_idling(idleness: Idleness | None, options: argparse.Namespace) -> list[str]:
    if idleness is None:
        return []
    state = idleness.state()
    so_far = state if isinstance(state, str) else f"{duration(state)} so far"
    return [f"The command runs after {duration(options.when_idle)} of idling: {so_far}."]


def _run_the_command(idleness: Idleness | None, options: argparse.Namespace) -> bool:
    """Returns whether that failed."""
    if _idle_left_s(idleness, options) > 0:
        say("a GPU got work while the report was being saved, so the command was not run")
        return True
    say(f"every GPU has been idle for {duration(options.when_idle)}; running the command")
    output = sys.stderr if options.json else None
    if status := subprocess.call(options.exec, shell=True, stdout=output):
        say(f"the command ended with status {status}")
    return bool(status)
