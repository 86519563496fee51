"""Every step and phase of a process, as stretches of time for a trace viewer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from whyidle.analysis.steps.phases import INPUT, RESIDUAL
from whyidle.analysis.steps.step_stats import StepStats, step_table_of, trainer_of
from whyidle.model.arrays import Floats, Ints
from whyidle.model.charts import Slice
from whyidle.model.summary import PHASES

# A policy: so many more steps are read, since the device's times are filled in from those nearby.
SPARE_STEPS = 200


def slices_of(stats: StepStats, most_steps: int) -> Iterator[Slice]:
    """Yield the slices of the first steps. Of a long run, few others are read in full."""
    process = replace(stats.process.unpacked(with_causes=False))
    excerpt = trainer_of(process)[0].excerpt
    if excerpt and len(excerpt.edges_us) > most_steps + SPARE_STEPS:
        process.read_every_mark(until_us=excerpt.edges_us[most_steps + SPARE_STEPS])
    else:
        process.read_every_mark()
    table = step_table_of(process)
    if table is None:
        return
    edges = table.steps.edges[: most_steps + 1]
    origin_us = round(1e6 * process.clock_origin_unix_s)
    host_us = table.timeline.host_us
    for step, (start_us, end_us) in enumerate(pairwise(host_us[edges].tolist())):
        name = f"step {step + 1}"
        if step < stats.warmup_count:
            name += " (warm-up)"
        yield Slice("steps", name, origin_us + start_us, end_us - start_us)

    phase_changes = edges[0] + np.flatnonzero(np.diff(table.phase[edges[0] : edges[-1]])) + 1
    cuts = np.union1d(edges, phase_changes)
    clocks_us: dict[str, Floats | Ints] = {"host": host_us}
    if table.device:
        clocks_us["device"] = table.clock_us
    for track, clock_us in clocks_us.items():
        times_us = (origin_us + clock_us[cuts].round().astype(np.int64)).tolist()
        for mark, (start_us, end_us) in zip(cuts[:-1].tolist(), pairwise(times_us), strict=True):
            phase = table.phase[mark]
            name = PHASES[phase]
            if table.validation[mark]:
                name = "validation"
            elif track == "device" and phase in (INPUT, RESIDUAL):
                continue  # The device idles.
            if end_us != start_us:
                yield Slice(track, name, start_us, end_us - start_us)
