"""The examples' own timer, against which whyidle's figures can be checked."""

import json
import time
from pathlib import Path


class Stopwatch:
    def __init__(self) -> None:
        self._step_ends_s: list[float] = []

    def step_done(self) -> None:
        self._step_ends_s.append(time.perf_counter())

    def finish(self, path: Path | None) -> None:
        ends_s = self._step_ends_s
        mean_ms = (ends_s[-1] - ends_s[0]) / max(len(ends_s) - 1, 1) * 1000
        print(f"{len(ends_s)} steps, {mean_ms:.1f} ms each after the first")
        if path:
            path.write_text(json.dumps(ends_s))
