"""A traced device's time, for drawing."""

from __future__ import annotations

import numpy as np

from whyidle.analysis.traces.totals import DeviceTotals
from whyidle.model.charts import MOST_CAUSES, Readings


def chart_device(device: DeviceTotals) -> list[Readings]:
    """The time that a trace was judged by, from its start. The smallest causes go together."""
    shares_pct = dict(device.shares_pct)
    if "busy" not in shares_pct:
        return []
    drawn = {"busy": shares_pct.pop("busy")}
    by_size = sorted(shares_pct, key=lambda name: -shares_pct[name].sum())
    drawn |= {name: shares_pct[name] for name in by_size[:MOST_CAUSES]}
    if rest := [shares_pct[name] for name in by_size[MOST_CAUSES:]]:
        drawn["other"] = np.sum(rest, axis=0)
    times_s = np.linspace(0, device.window_us / 1e6, len(drawn["busy"]) + 1).tolist()
    lines = {name: np.append(its, its[-1]).round(1).tolist() for name, its in drawn.items()}
    return [Readings("The GPU's time, %", times_s, lines, is_stacked=True)]
