"""A timeline in the Trace Event Format, which ui.perfetto.dev opens."""

from __future__ import annotations

import json

from whyidle.model.charts import Readings, Slice

_LANES = ("steps", "host", "device")


def render_perfetto(slices: dict[str, list[Slice]], readings: list[Readings]) -> str:
    """`slices` is by the name of a process."""
    starts_us = [its[0].start_unix_us for its in slices.values() if its]
    origin_us = min([*starts_us, *(round(1e6 * each.unix_s[0]) for each in readings)], default=0)
    events: list[dict[str, object]] = []

    def name(what: str, text: str, **ids: int) -> None:
        events.append({"ph": "M", "name": f"{what}_name", **ids, "args": {"name": text}})

    for pid, (process, own) in enumerate(slices.items(), 1):
        name("process", process, pid=pid)
        tids = {lane: 10 * pid + row for row, lane in enumerate(_LANES)}
        for lane in dict.fromkeys(each.lane for each in own):
            name("thread", lane, pid=pid, tid=tids[lane])
        for lane, text, start_us, length_us in own:
            times = {"ts": start_us - origin_us, "dur": length_us}
            events.append({"ph": "X", "name": text, "pid": pid, "tid": tids[lane], **times})
    pid = len(slices) + 1
    name("process", "machine", pid=pid)
    for chart in readings:
        for row, unix_s in enumerate(chart.unix_s):
            values = {n: line[row] for n, line in chart.lines.items() if line[row] is not None}
            at_us = round(1e6 * unix_s) - origin_us
            events.append({"ph": "C", "name": chart.title, "pid": pid, "ts": at_us, "args": values})
    return (
        json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}, separators=(",", ":")) + "\n"
    )
