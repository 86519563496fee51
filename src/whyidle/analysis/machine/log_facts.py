"""What GPU and host logs show together: each GPU's health, and which GPUs were in use."""

from __future__ import annotations

import bisect
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from whyidle.analysis.machine.gpu_health import GpuHealth, active_stretch, busy_pct, measure_health
from whyidle.analysis.series import FEWEST_SAMPLES, Window, mean_of
from whyidle.model.arrays import Floats
from whyidle.model.gaps import Gap
from whyidle.model.log import FIRST_DATED_S, Log, with_clocks_not_put_back
from whyidle.model.readings import Gpu, Series
from whyidle.model.summary import Topology

# A card with a desktop on it reads this much, and holds this much memory, with no job.
UNUSED_PCT = 1
UNUSED_MEMORY_SHARE = 0.05
# A pause between two readings parts two sessions if it is this long, and this many times the usual.
SESSION_GAP_S = 300
SESSION_GAP_FACTOR = 20


@dataclass(frozen=True)
class LogFacts:
    """The logs of one job."""

    healths: list[GpuHealth]  # Of every GPU, over its active stretch.
    used: list[GpuHealth]
    unused: list[GpuHealth]
    window: Window  # In which the used GPUs were active.
    hosts: list[Series]  # Only the first is judged.
    host_is_logged_apart: bool  # By vmstat, and not by the tool that read the GPUs.
    topology: Topology | None
    gaps: list[Gap]

    @property
    def gpus(self) -> list[Gpu]:
        return [health.gpu for health in self.healths]

    @property
    def host(self) -> Series | None:
        return next(iter(self.hosts), None)

    @property
    def measured(self) -> list[GpuHealth]:
        """Return the used GPUs whose utilization is known."""
        return [
            health
            for health in self.used
            if health.util_pct is not None and not _is_a_snapshot(health.gpu)
        ]

    @property
    def lacks_utilization(self) -> bool:
        return all(health.util_pct is None for health in self.healths)

    @property
    def reading_count(self) -> int:
        """Return the most readings of one GPU's utilization."""
        known = (~np.isnan(busy_pct(gpu.series)) for gpu in self.gpus)
        return int(max(map(np.count_nonzero, known), default=0))

    @property
    def duration_s(self) -> float | None:
        return max(filter(None, map(_duration_s, self.gpus)), default=None)

    @property
    def session_count(self) -> int:
        """Return how many times the logging was started, with a long pause before each."""
        return max((len(_sessions_s(gpu)) for gpu in self.gpus), default=0)


def measure_logs(logs: list[Log]) -> LogFacts:
    healths = [measure_health(gpu, active_stretch(gpu.series)) for gpu in _join_gpus(logs)]
    judged = _without_desktop_graphics(healths)
    used = [health for health in judged if not _is_unused(health)]
    return LogFacts(
        healths=healths,
        used=used,
        unused=[
            health for health in judged if _is_unused(health) and not _is_a_snapshot(health.gpu)
        ],
        window=_active_window(used),
        hosts=[log.host for log in logs if log.host],
        host_is_logged_apart=not any(_has_its_host_s_readings(log) for log in logs),
        topology=next((log.topology for log in logs if log.topology), None),
        gaps=[gap for log in logs for gap in log.gaps],
    )


def _is_a_snapshot(gpu: Gpu) -> bool:
    """A table that is printed before or after a job says nothing of how busy the job kept it."""
    return len(gpu.series.unix_s) < FEWEST_SAMPLES


def _has_its_host_s_readings(log: Log) -> bool:
    return bool(log.host) and any(gpu.monitor in ("jetson", "tracker") for gpu in log.gpus)


def _join_gpus(logs: list[Log]) -> list[Gpu]:
    """Return one series for each card, though its snapshots or days may lie in a file each."""
    cards: dict[tuple[object, ...], list[_Card]] = {}  # Those that are named alike.
    for log in logs:
        uuid_counts = Counter(gpu.uuid for gpu in log.gpus)
        for gpu in log.gpus:
            key: tuple[object, ...] = (log.format, gpu.host, gpu.index, gpu.uuid, gpu.name)
            if gpu.uuid and uuid_counts[gpu.uuid] == 1:
                key = (log.format, gpu.host, gpu.uuid)  # Its index can change between two files.
            card = _Card(replace(gpu, host=gpu.host or log.name))
            alike = cards.setdefault(key, [])
            if not (card.joins_by and any(each.take(card) for each in alike)):
                alike.append(card)
    gpus = [
        replace(card.parts[0], series=_concatenate(card.parts))
        for alike in cards.values()
        for card in alike
    ]
    logged = {gpu.index for gpu in gpus if not _is_a_snapshot(gpu)}
    is_in_one_file = len(logs) == 1
    gpus = [
        gpu for gpu in gpus if is_in_one_file or gpu.index not in logged or not _is_a_snapshot(gpu)
    ]
    if len({gpu.index for gpu in gpus}) == len(gpus):  # The index alone tells them apart.
        return [replace(gpu, host=None) for gpu in gpus]
    return gpus


class _Card:
    """The parts of one card's readings. Only parts with the same `joins_by` may be of one card."""

    def __init__(self, gpu: Gpu) -> None:
        self.parts = [gpu]
        self.joins_by: tuple[object, ...] = ()
        self._spans_s: list[tuple[float, float]] = []  # In order, if it is joined by time.
        first_s, last_s = map(float, _span_s(gpu))
        if gpu.uuid or len(gpu.series.unix_s) == 1:
            self.joins_by = ("name",)
        elif gpu.monitor != "tracker" and not _is_a_snapshot(gpu) and first_s > FIRST_DATED_S:
            total_bytes = gpu.series.column("memory_total_bytes")[0]
            self.joins_by = ("time", float(np.nan_to_num(total_bytes)))
            self._spans_s = [(first_s, last_s)]

    def take(self, new: _Card) -> bool:
        """Add a part if it is of this card. The nodes of a job log at the same time."""
        if new.joins_by != self.joins_by:
            return False
        for span_s in new._spans_s:
            at = bisect.bisect(self._spans_s, span_s)
            if at and self._spans_s[at - 1][1] > span_s[0]:
                return False
            if at < len(self._spans_s) and self._spans_s[at][0] < span_s[1]:
                return False
            self._spans_s.insert(at, span_s)
        self.parts += new.parts
        return True


def _span_s(gpu: Gpu) -> tuple[float, float]:
    ends_s = gpu.series.unix_s[[0, -1]]
    return ends_s.min(), ends_s.max()


def _concatenate(parts: list[Gpu]) -> Series:
    if len(parts) == 1:
        return parts[0].series
    parts = sorted(parts, key=lambda gpu: np.nan_to_num(_span_s(gpu)[0]))
    names = dict.fromkeys(name for gpu in parts for name in gpu.series.columns)
    return Series(
        np.concatenate([gpu.series.unix_s for gpu in parts]),
        {name: np.concatenate([gpu.series.column(name) for gpu in parts]) for name in names},
    )


def _sessions_s(gpu: Gpu) -> list[Floats]:
    """Return the times of the readings, cut where the logging paused or its clock began again."""
    times_s = gpu.series.unix_s[~np.isnan(gpu.series.unix_s)]
    if len(times_s) < 2:
        return []
    if times_s.min() > FIRST_DATED_S or (np.diff(times_s) <= 0).all():
        times_s = np.sort(with_clocks_not_put_back(times_s))
    steps_s = np.diff(times_s)
    if not (steps_s > 0).any():
        return []
    usual_s = np.quantile(steps_s[steps_s > 0], 0.75, method="lower")
    is_a_gap = (steps_s < 0) | (steps_s > max(SESSION_GAP_S, SESSION_GAP_FACTOR * usual_s))
    return np.split(times_s, np.flatnonzero(is_a_gap) + 1)


def _duration_s(gpu: Gpu) -> float:
    """Return the time that the readings cover. Each stands for the time up to the next."""
    return sum(
        float(np.ptp(times_s) * len(times_s) / (len(times_s) - 1))
        for times_s in _sessions_s(gpu)
        if len(times_s) > 1
    )


def _without_desktop_graphics(healths: list[GpuHealth]) -> list[GpuHealth]:
    """Leave out a CPU's own graphics beside a card, unless it is ever busy. No job would use it."""
    if all(health.gpu.is_integrated for health in healths):
        return healths
    return [health for health in healths if not health.gpu.is_integrated or health.busy_share]


def _is_unused(health: GpuHealth) -> bool:
    if health.util_pct is None or health.idle_share < 1:
        return False
    if (health.memory_share or 0) > UNUSED_MEMORY_SHARE:
        return False
    overall_pct = mean_of(health.gpu.series, "util_pct")
    if overall_pct is None:  # Under MIG, the engine's activity stands in.
        overall_pct = health.util_pct
    return overall_pct <= UNUSED_PCT


def _active_window(used: list[GpuHealth]) -> Window:
    stretches_s = [health.gpu.series.unix_s[active_stretch(health.gpu.series)] for health in used]
    times_s = np.concatenate([[], *stretches_s])
    times_s = times_s[~np.isnan(times_s)]
    if not len(times_s):
        return None
    return float(times_s.min()), float(times_s.max())
