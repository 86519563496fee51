"""`whyidle export`: converts a run for Perfetto, for Prometheus or into a support bundle."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from whyidle.cli.output import Parser, say, show, would_be_lost, write
from whyidle.errors import WhyidleError
from whyidle.export import formats
from whyidle.model.summary import SUMMARY_JSON
from whyidle.save_report import write_atomically

DEFAULT_NAMES = {"perfetto": "timeline.json", "prometheus": "metrics.prom", "bundle": "bundle.zip"}


def _parser() -> Parser:
    parser = Parser(prog="whyidle export", description="Give a run to other tools.")
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder")
    parser.add_argument("--to", required=True, choices=DEFAULT_NAMES)
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="default: stdout for Prometheus text, and else a file in the run folder",
    )
    parser.add_argument(
        "--keep-names", action="store_true", help="leave paths, hosts and source in a bundle"
    )
    return parser


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    out = options.out
    default_name = Path(DEFAULT_NAMES[options.to])
    try:
        data, listing = _convert(options)
        if str(out) == "-" or (out is None and options.to == "prometheus"):
            _print(data, is_binary=options.to == "bundle")
            return 0
        if out is None:
            out = options.run / default_name
        _save(data, out, default_name.suffix)
    except OSError as error:
        raise WhyidleError(f"{out or error.filename}: {error.strerror}") from None
    say(f"wrote {out}")
    show(listing)
    return 0


def _convert(options: argparse.Namespace) -> tuple[bytes, str]:
    """Return the exported data and, for a bundle, the text that lists its contents."""
    if options.to == "bundle":
        return formats.bundle(options.run, options.keep_names)
    if options.to == "perfetto":
        return formats.perfetto(options.run), ""
    return formats.prometheus(options.run), ""


def _print(data: bytes, is_binary: bool) -> None:
    if is_binary:
        sys.stdout.buffer.write(data)
    else:
        write(data.decode())


def _save(data: bytes, out: Path, suffix: str) -> None:
    if out.is_symlink() or (out.exists() and not out.is_file()):  # Such as /dev/stdout.
        out.write_bytes(data)
        return
    if out.name == SUMMARY_JSON and out.exists():
        raise WhyidleError(f"{out} is a run's summary; choose another --out")
    if would_be_lost(out, (suffix,)):
        raise WhyidleError(f"{out} exists and is no {suffix} file; choose another --out")
    write_atomically(data, out)
