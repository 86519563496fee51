"""How well a live run's boundary events agree with the kernels of real GPUs' traces."""

import sys
from dataclasses import astuple
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.corpus import CORPUS, entries
from support.replay import replay

from whyidle.model.log import Layout
from whyidle.pipeline import report_on
from whyidle.readers.formats import read_file


def main() -> int:
    with_steps = [entry for entry in entries("traces/") if entry["figures"]["profiler_steps"]]
    if not with_steps:
        sys.exit(f"no corpus in {CORPUS}; name its folder in WHYIDLE_CORPUS")
    print("| Trace | Steps | Input | Idle in the model | All idle | Unrecorded | Live | Trace |")
    for entry in with_steps:
        path = CORPUS / entry["file"]
        if entry["figures"]["kernels"]:
            result = replay(read_file(path, Layout(), None).traces[0])
            pairs = zip(astuple(result.live), astuple(result.truth), strict=True)
            cells = [
                entry["file"].removeprefix("traces/").removesuffix("/trace.json.gz"),
                str(result.step_count),
                *(f"{100 * live:.1f} / {100 * truth:.1f}" for live, truth in pairs),
                f"{100 * result.unrecorded:.0f}",
                result.verdict,
                report_on(path)["verdict"]["kind"],
            ]
            print("|", " | ".join(cells), "|")
    return 0


if __name__ == "__main__":
    sys.exit(main())
