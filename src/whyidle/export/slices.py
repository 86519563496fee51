"""Every step and phase of a process, as stretches of time for a trace viewer."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from whyidle.analysis.steps.phases import INPUT, RESIDUAL
from whyidle.analysis.steps.step_stats import step_table_of
from whyidle.model.charts import Slice
from whyidle.model.run import Process
from whyidle.model.summary import PHASES


def slices_of(process: Process, most_steps: int) -> Iterator[Slice]:
    table = step_table_of(process)
    if table is None:
        return
    edges, origin_us = table.steps.edges[: most_steps + 1], 1e6 * process.clock_origin_unix_s
    changes = edges[0] + np.flatnonzero(np.diff(table.phase[edges[0] : edges[-1]])) + 1
    cuts = np.union1d(edges, changes)
    host_us = table.timeline.host_us
    for step, (start, stop) in enumerate(zip(host_us[edges[:-1]], host_us[edges[1:]], strict=True)):
        name = f"step {step + 1}" + " (warm-up)" * (step < table.warmup_count)
        yield Slice("steps", name, round(origin_us) + int(start), int(stop - start))
    for lane, clock_us in (("host", host_us), ("device", table.device and table.clock_us)):
        if clock_us is None:
            continue
        times_us = (round(origin_us) + clock_us[cuts].round().astype(np.int64)).tolist()
        for row, at in enumerate(cuts[:-1].tolist()):
            phase, validates = table.phase[at], table.validation[at]
            is_idle = lane == "device" and phase in (INPUT, RESIDUAL) and not validates
            if not is_idle and (length_us := times_us[row + 1] - times_us[row]):
                name = "validation" if validates else PHASES[phase]
                yield Slice(lane, name, times_us[row], length_us)
