"""whyidle watch"""

from __future__ import annotations

import argparse
import math
import os
import signal
import sys
import threading
import time
from pathlib import Path

from whyidle import reports
from whyidle.cli.arguments import add_price, time_span
from whyidle.cli.messages import say, write
from whyidle.launch.recording import Recording
from whyidle.launch.scraping import Endpoint, ScrapeError
from whyidle.model.charts import Charts
from whyidle.model.serving import Scrape
from whyidle.render.data import render_json
from whyidle.render.style import Style, printable
from whyidle.render.text import render_text
from whyidle.units import number

STATUS_EVERY_S = 5


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="whyidle watch",
        description="Record a running inference server until Ctrl+C, and say why it is slow.",
    )
    parser.add_argument(
        "--metrics",
        required=True,
        metavar="URL",
        help="of vLLM, SGLang or llama.cpp, such as http://localhost:8000/metrics",
    )
    parser.add_argument("--duration", type=time_span, metavar="TIME", help="stop after, say, 10m")
    parser.add_argument(
        "--interval",
        type=time_span,
        default=0.5,
        metavar="TIME",
        help="between scrapes (default: 0.5s)",
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="the run folder")
    add_price(parser)
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    return parser


def main(words: list[str]) -> int:
    options = _parser().parse_args(words)
    stopping = threading.Event()
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if each == signal.SIGINT or signal.getsignal(each) != signal.SIG_IGN:
            signal.signal(each, lambda *_: threading.Thread(target=stopping.set).start())
    try:
        endpoint = Endpoint(options.metrics)
        first = endpoint.scrape()
        recording = Recording(options.out, first.server)
        say(printable(f"recording {first.server} at {endpoint.name} to {recording.folder}"))
        recording.sample(os.getpid(), ["whyidle", "watch"])
        if not endpoint.is_local:
            why = "The server seems to be on another machine, and the readings are this one's."
            recording.note("gap", what="the server's own GPUs and host", why=why)
        _record(endpoint, first, recording, options, stopping)
        recording.finish(0)
        report = reports.report_on(recording.folder, charts=(charts := Charts()))
        report = reports.priced(report, options.price_per_hour)
        reports.save(report, charts, recording.folder)
    except ScrapeError as error:
        say(printable(str(error)))
        return 2
    except OSError as error:
        say(printable(f"cannot write to {error.filename or options.out} ({error.strerror})"))
        return 2
    write(render_json(report) if options.json else render_text(report, Style.of(sys.stdout)))
    say(printable(f"saved in {recording.folder}"))
    return 0


def _record(
    endpoint: Endpoint,
    first: Scrape,
    recording: Recording,
    options: argparse.Namespace,
    stopping: threading.Event,
) -> None:
    recording.note("scrape", **vars(first))
    last, shown, trouble = first, first, None
    ends_s = time.monotonic() + (options.duration or math.inf)
    while not stopping.is_set() and (left_s := ends_s - time.monotonic()) > 0:
        stopping.wait(min(options.interval, left_s))
        try:
            scrape = endpoint.scrape()
        except ScrapeError as error:
            recording.note("scrape_failed")
            if str(error) != trouble:
                say(printable(f"{error}; still trying"))
            trouble = str(error)
            continue
        if trouble:
            say("the server answers again")
        # Most values stand still, so only those that moved are stored. None is one that went.
        names = sorted(scrape.values.keys() | last.values.keys())
        moved = {
            n: scrape.values.get(n) for n in names if scrape.values.get(n) != last.values.get(n)
        }
        recording.note("scrape", **{**vars(scrape), "values": moved})
        last, trouble = scrape, None
        if (scrape.unix_s or 0) - (shown.unix_s or 0) >= STATUS_EVERY_S:
            say(_status(shown, scrape))
            shown = scrape


def _status(before: Scrape, now: Scrape) -> str:
    values, time_s = now.values, (now.unix_s or 0) - (before.unix_s or 0)
    facts = [f"{values[name]:.0f} {name}" for name in ("running", "waiting") if name in values]
    facts += [f"KV cache {values['kv_cache']:.0%}"] if "kv_cache" in values else []
    counts = [scrape.values.get("generated_tokens") for scrape in (before, now)]
    if counts[0] is not None and counts[1] is not None and counts[1] >= counts[0]:
        facts.append(f"{number((counts[1] - counts[0]) / time_s)} tokens/s")
    return f"{time.strftime('%H:%M:%S')} {', '.join(facts)}"
