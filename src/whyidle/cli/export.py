"""whyidle export"""

from __future__ import annotations

import sys
from pathlib import Path

from whyidle.cli.output import Parser, say, show, would_be_lost, write
from whyidle.errors import WhyidleError
from whyidle.export import formats
from whyidle.model.summary import SUMMARY_JSON
from whyidle.save_report import save_whole

FILES = {"perfetto": "timeline.json", "prometheus": "metrics.prom", "bundle": "bundle.zip"}


def main(words: list[str]) -> int:
    parser = Parser(prog="whyidle export", description="Give a run to other tools.")
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder")
    parser.add_argument("--to", required=True, choices=FILES)
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="default: stdout for Prometheus text, and else a file in the run folder",
    )
    parser.add_argument(
        "--keep-names", action="store_true", help="leave paths, hosts and source in a bundle"
    )
    options = parser.parse_args(words)
    out, name, contents = options.out, FILES[options.to], ""
    try:
        if options.to == "bundle":
            data, contents = formats.bundle(options.run, options.keep_names)
        else:
            data = getattr(formats, options.to)(options.run)
        if str(out) == "-" or (out is None and options.to == "prometheus"):
            sys.stdout.buffer.write(data) if contents else write(data.decode())
            return 0
        out = out or options.run / name
        if out.is_symlink() or (out.exists() and not out.is_file()):  # Such as /dev/stdout.
            out.write_bytes(data)
        elif out.name == SUMMARY_JSON and out.exists():
            raise WhyidleError(f"{out} is a run's summary; choose another --out")
        elif would_be_lost(out, (Path(name).suffix,)):
            raise WhyidleError(
                f"{out} exists and is no {Path(name).suffix} file; choose another --out"
            )
        else:
            save_whole(data, out)
    except OSError as error:
        raise WhyidleError(f"{out or error.filename}: {error.strerror}") from None
    say(f"wrote {out}")
    show(contents)
    return 0
