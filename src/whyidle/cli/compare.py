"""whyidle compare"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from whyidle.cli.arguments import add_html, add_price, amount
from whyidle.cli.output import Parser, showing_progress, write, write_page
from whyidle.compare.verdict import compare
from whyidle.pipeline import report_on
from whyidle.read_sources import runs_in
from whyidle.render.comparison import render_comparison, render_comparison_as_markdown
from whyidle.render.data import render_json
from whyidle.render.html.pages import render_comparison_as_html
from whyidle.render.style import Style
from whyidle.report.charts import chart_sides
from whyidle.report.cost import priced

USAGE = """whyidle compare [OPTIONS] BEFORE AFTER
       whyidle compare [OPTIONS] BEFORE... --vs AFTER..."""

EXIT_CODES = {"passed": 0, "inconclusive": 3, "failed": 4}


def _parser() -> argparse.ArgumentParser:
    parser = Parser(prog="whyidle compare", usage=USAGE, description="Say whether a change helped.")
    parser.add_argument(
        "paths",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="anything that `report` reads, or a folder of runs",
    )
    parser.add_argument(
        "--vs", nargs="+", type=Path, metavar="AFTER", help="with this, each side has several runs"
    )
    parser.add_argument(
        "--max-step-time-regression-pct",
        type=amount,
        metavar="N",
        help="exit with 4 if equal work takes over N%% longer, and with 3 if that is unclear",
    )
    add_html(parser)
    add_price(parser)
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print the comparison as JSON")
    output.add_argument("--markdown", action="store_true", help="print it for a pull request")
    return parser


def main(words: list[str]) -> int:
    parser = _parser()
    options = parser.parse_intermixed_args(words)
    if not options.vs and len(options.paths) != 2:
        parser.error("give BEFORE and AFTER, or put --vs between the two sides' runs")
    sides = (options.paths, options.vs) if options.vs else ([path] for path in options.paths)
    with showing_progress() as progress:
        before, after = (
            [priced(report_on(run, progress=progress), options.price_per_hour) for run in runs]
            for runs in map(runs_in, sides)
        )
    found = compare(before, after, options.max_step_time_regression_pct)
    if options.html:
        write_page(options.html, render_comparison_as_html(found, chart_sides(before, after)))
    if options.json:
        write(render_json(found))
    elif options.markdown:
        write(render_comparison_as_markdown(found))
    else:
        write(render_comparison(found, Style.of(sys.stdout)))
    return EXIT_CODES[found["gate"]["result"]] if found["gate"] else 0
