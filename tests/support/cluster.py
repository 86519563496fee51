"""Writes the journals of a made-up DDP job on GPUs, through the real writer, with exact times."""

import functools
import math

import numpy as np

from support.sparse_events import device_rows
from whyidle import journal
from whyidle.journal import marks, readings, table
from whyidle.journal.writer import MERGE_BYTES
from whyidle.probe.stacks.periods import sample_period_s

USUAL_MS = {"input": 4, "h2d": 1, "forward": 28, "backward": 56, "optimizer": 5, "residual": 1}
FLUSH_US, SAMPLE_US = 400_000, 20_000
START_UNIX_S = 1.8e9
STACKS = 40  # Of a noisy job.

_LEARNING = marks.WEIGHTS | marks.GRAD
_GRADIENTS, _LOADER, _MODEL, _OPTIMIZER, _FRAME, _STACK = range(1, 7)


def _code(subject, flags=0, activity=None):
    if activity is None:
        activity = marks.OTHER if flags & marks.END else subject
    return activity | subject << marks.SUBJECT_SHIFT | flags


# A step's marks, with their keys.
_STEP = [
    (_code(marks.INPUT), _LOADER),
    (_code(marks.INPUT, marks.END), _LOADER),
    (_code(marks.H2D), 0),
    (_code(marks.H2D, marks.END), 0),
    (_code(marks.FORWARD, _LEARNING), _MODEL),
    (_code(marks.FORWARD, _LEARNING | marks.END), _MODEL),
    (_code(marks.BACKWARD, marks.GRAD), 0),
    (_code(marks.COLLECTIVE, activity=marks.BACKWARD), _GRADIENTS),
    (_code(marks.BACKWARD, marks.GRAD | marks.END), 0),
    (_code(marks.OPTIMIZER), _OPTIMIZER),
    (_code(marks.OPTIMIZER, marks.END), _OPTIMIZER),
]
_SEGMENTS = {"input": 0, "h2d": 2, "forward": 4, "backward": 6, "optimizer": 9, "residual": 10}
_WAIT = 7


class Cluster:
    """Change `ms`, which is by phase, rank and step, or any other field, and then `write`."""

    def __init__(self, ranks, steps=60, per_node=8, jitter=0.02):
        random = np.random.default_rng(0)
        self.ranks, self.steps, self.per_node = ranks, steps, per_node
        self.ms = {
            phase: ms * (1 + jitter * random.standard_normal((ranks, steps)))
            for phase, ms in USUAL_MS.items()
        }
        self.elements = np.full((ranks, steps), 4096)
        self.communication_ms, self.gradient_mib = 5, 100
        self.skew_s = np.zeros(-(-ranks // per_node))
        self.card = {"nvlinks": 18, "pcie_generation": 5, "pcie_lanes": 16}
        self.collects_garbage = False  # For all of the residual.
        self.readings = {}  # By rank, for cards that differ from the rest.
        # Readings, stacks and the device's times vary as real ones do. Sizes on disk need this.
        self.is_noisy = False
        self.is_merged = True  # Otherwise every block stays as it was first written.

    def write(self, folder_of_node):
        times_us = self._times_us()
        for node, skew_s in enumerate(self.skew_s):
            folder = folder_of_node(node) / journal.FOLDER
            folder.mkdir(parents=True, exist_ok=True)
            ranks = range(self.ranks)[node * self.per_node :][: self.per_node]
            header = {"host": f"node{node}", "unix_s": START_UNIX_S + skew_s}
            self._write_launcher(folder, header, ranks, times_us.max() / 1e6)
            for rank in ranks:
                self._write_rank(folder, header, rank, times_us[rank])

    def _times_us(self):
        spans_us = np.zeros((self.ranks, self.steps, len(_STEP)), dtype=np.int64)
        for phase, segment in _SEGMENTS.items():
            spans_us[:, :, segment] = self.ms[phase] * 1000
        own_us = spans_us[:, :, :_WAIT].sum(axis=2)
        own_us[:, 1:] += spans_us[:, :-1, _WAIT:].sum(axis=2)
        spans_us[:, :, _WAIT] = own_us.max(axis=0) - own_us + self.communication_ms * 1000
        spans_us = spans_us.reshape(self.ranks, -1)
        return 1_000_000 + spans_us.cumsum(axis=1) - spans_us

    def _open(self, path, **header):
        writer = journal.Writer(str(path), **header)
        if not self.is_merged:
            writer.direct_bytes = math.inf
        return writer

    def _write_rank(self, folder, header, rank, host_us):
        unix_s = header["unix_s"]
        writer = self._open(
            folder / f"{rank}{journal.SUFFIX}", pid=1000 + rank, clock_us=0, **header
        )
        writer.append(
            journal.note("joined", unix_s=unix_s, rank=rank, ranks=self.ranks)
            + journal.note("identity", rank=rank, device="cuda:0", gpu_uuids=[f"card-{rank}"])
            + journal.note("collective", key=_GRADIENTS, title="ddp_gradients train.py:40")
            + journal.note("loader", key=_LOADER, where="train.py:38", workers=4, persistent=True)
            + journal.note("frame", key=_FRAME, function="<module>", file="train.py", line=39)
            + journal.note("stack", key=_STACK, frames=[_FRAME])
            + self._more_notes(folder, rank, host_us)
        )
        random = np.random.default_rng(rank)
        for key in range(_STACK + 1, _STACK + STACKS * self.is_noisy):
            writer.append(journal.note("stack", key=key, frames=[_FRAME]))
        tables = {
            journal.MARKS: (host_us, self._marks(rank, host_us)),
            journal.DEVICE_TIMES: self._device_times(host_us, random),
            journal.SAMPLES: self._samples(rank, host_us, random),
        }
        flushes_us = np.arange(host_us[0], host_us[-1] + FLUSH_US + 1, FLUSH_US)
        # Blocks that will be merged anyway are written many flushes at a time, which is quicker.
        at_once = int(np.clip(1000 * len(flushes_us) // len(host_us), 1, 150))
        written = dict.fromkeys(tables, 0)
        flush, last = 0, len(flushes_us) - 1
        while flush < last:
            before = flush
            is_seen = writer.direct_bytes or last - flush < 2 * at_once
            flush += 1 if is_seen else at_once
            blocks = [
                self._vitals(int(flushes_us[at]), random) for at in _due(flushes_us, before, flush)
            ]
            holds_back = is_seen and flush % journal.FLUSHES_PER_TABLE and flush < last
            for kind, (at_us, rows) in tables.items():
                start, stop = written[kind], int(at_us.searchsorted(flushes_us[flush]))
                if start < stop and (kind == journal.MARKS or not holds_back):
                    first_row = start if kind == journal.MARKS else 0
                    blocks.append(table(kind, 1, first_row, rows[start:stop].tobytes()))
                    written[kind] = stop
            writer.append(b"".join(blocks))
        _end(writer, unix_s=unix_s + host_us[-1] / 1e6)

    def _more_notes(self, folder, rank, host_us):
        return b""

    def _marks(self, rank, host_us):
        rows = np.zeros((self.steps, len(_STEP), 4), dtype=np.int64)
        rows[:, :, 0] = host_us.reshape(self.steps, -1)
        rows[:, :, 1:3] = _STEP
        rows[:, [1, 4], 3] = 32
        rows[:, 5, 3] = self.elements[rank]
        rows[:, _WAIT, 3] = self.gradient_mib << 10
        return rows.reshape(-1, 4)

    def _device_times(self, host_us, random):
        """Return each row's time on the host, and the rows."""
        index, reasons = device_rows([code for code, _ in _STEP], host_us)
        device_us = host_us = host_us[index]
        if self.is_noisy:
            device_us = np.maximum.accumulate(host_us + random.integers(5, 60, len(host_us)))
        return host_us, np.column_stack([index, device_us, reasons])

    def _samples(self, rank, host_us, random):
        at_us = _sample_times_us(int(host_us[-1] - host_us[0]), SAMPLE_US)
        elapsed_us = np.diff(at_us, prepend=-SAMPLE_US)
        stacks = np.full(len(at_us), _STACK)
        if self.is_noisy:
            elapsed_us = (elapsed_us * random.uniform(0.75, 1.25, len(at_us))).astype(np.int64)
            at_us = elapsed_us.cumsum() - elapsed_us[0]
            stacks += np.minimum(random.geometric(0.2, len(at_us)), STACKS) - 1
        at_us = at_us + host_us[0] + rank % 977
        mark = np.searchsorted(host_us, at_us, "right") - 1
        states = np.full(len(at_us), marks.IN_NATIVE_CODE)
        is_collecting = self.collects_garbage & (mark % len(_STEP) == _SEGMENTS["residual"])
        columns = [at_us, mark, stacks, states, elapsed_us, elapsed_us * is_collecting]
        return at_us, np.column_stack(columns)

    def _vitals(self, at_us, random):
        if not self.is_noisy:
            return journal.note("vitals", at_us=at_us, cpu_us=at_us, queue_us=0)
        late_us, cpu_us, queue_us, pages = random.integers(0, 20_000, 4).tolist()
        at_us += late_us
        usage = {"cpu_us": at_us - cpu_us, "queue_us": at_us // 1000 + queue_us // 1000}
        device = {"device_bytes": 20 << 30, "device_peak_bytes": 60 << 30, "allocator_retries": 0}
        limits = {"group_bytes": (90 << 30) + 4096 * pages, "allowed_cores": 64, "threads": 8}
        kinds = ({**usage, "memory_bytes": (6 << 30) + 4096 * (pages % 300)}, device, limits)
        return b"".join(journal.note("vitals", at_us=at_us, **fields) for fields in kinds)

    def _write_launcher(self, folder, header, ranks, length_s):
        path = folder / f"launcher-{header['host']}{journal.SUFFIX}"
        writer = self._open(path, name="train.py", pid=999, cwd="/job", **header)
        for i, rank in enumerate(ranks):
            card = {"uuid": f"GPU-card-{rank}", "title": "H100", **self.card}
            writer.append(journal.note("gpu_card", index=i, **card))
        random = np.random.default_rng(ranks[0])
        # In between, readings are written as the writer would have thinned them, which is quicker.
        thinned_s = range(readings.WHOLE_FOR_S + 60, int(length_s) - readings.NEWEST_S - 120, 60)
        is_thinned = self.is_merged and len(thinned_s)
        times_s = [*np.arange(0, min(length_s, 60), 0.2).tolist()]
        if is_thinned:
            times_s += range(60, thinned_s[0])
            times_s += [at_s + 59 for at_s in thinned_s]
            times_s += range(thinned_s[-1] + 60, math.ceil(length_s))
        else:
            times_s += range(60, math.ceil(length_s))
        notes, unmerged_bytes = [], 0
        for before_s, at_s in zip([-0.2, *times_s], times_s, strict=False):
            count = max(round(at_s - before_s), 1)
            stamp = {"unix_s": header["unix_s"] + at_s, "period_s": 0.2 if at_s < 60 else count}
            stamp["unix_s"] = round(stamp["unix_s"] + self.is_noisy * random.random() / 50, 3)
            if count > 1:
                stamp[readings.COUNT] = count
            new = [journal.note("host", **stamp, **self._host_reading(random))]
            for i, rank in enumerate(ranks):
                for reading in self._gpu_readings(stamp, at_s, random):
                    new.append(
                        journal.note("gpu", index=i, **reading | self.readings.get(rank, {}))
                    )
            notes += new
            unmerged_bytes += count * (len(new[0]) + len(ranks) * len(new[-1]))
            if writer.direct_bytes or unmerged_bytes > MERGE_BYTES:
                writer.append(b"".join(notes))
                notes = []
            if self.is_merged and unmerged_bytes > MERGE_BYTES:
                writer.merge()
                unmerged_bytes = 0
        writer.append(b"".join(notes))
        _end(writer, unix_s=header["unix_s"] + length_s + 1, returncode=0)

    def _host_reading(self, random):
        if not self.is_noisy:
            return {"usable_cores": 64, "job_cores": 9.0}
        cores, waiting, other, wait, memory, shm, read, write = random.random(8).tolist()
        return {
            "ram_used_bytes": (90 << 30) + 4096 * int(memory * 1e5),
            "ram_total_bytes": 1 << 40,
            "shm_used_bytes": 4096 * int(shm * 1e5),
            "shm_total_bytes": 1 << 39,
            "job_waiting_cores": round(waiting / 10, 2),
            "usable_cores": 64,
            "open_cores": 64,
            "job_cores": round(8.5 + cores, 2),
            "busy_cores": round(8.5 + cores + other / 5, 2),
            "stolen_cores": 0.0,
            "cpu_pct": round((8.5 + cores + other / 5) / 0.64, 2),
            "io_wait_pct": round(wait / 5, 2),
            "disk_read_bytes_per_s": round(read * 1e8, 2),
            "disk_write_bytes_per_s": round(write * 1e5, 2),
            "swap_in_bytes_per_s": 0.0,
        }

    def _gpu_readings(self, stamp, at_s, random):
        """A noisy card meets its power cap now and then, so a minute of it has two readings."""
        usual = {"util_pct": 99, "power_w": 600.0, "sm_clock_mhz": 1980, "clock_reasons": 0}
        if not self.is_noisy:
            return [stamp | usual]
        parts = [stamp | {"clock_reasons": 4 * (random.random() < 0.2)}]
        if readings.COUNT in stamp:
            capped = int(random.integers(5, 20))
            parts = [
                stamp | {"clock_reasons": reasons, "period_s": count, readings.COUNT: count}
                for reasons, count in ((4, capped), (0, stamp[readings.COUNT] - capped))
            ]
            parts[0]["unix_s"] -= 1
        return [part | _noisy_gpu_reading(part, at_s, random) for part in parts]


def _noisy_gpu_reading(stamp, at_s, random):
    util, power, heat, clock, energy, *active = random.random(9).tolist()
    digits = 2 if readings.COUNT in stamp else None  # Means are not whole.
    names = ("engine_active_pct", "sm_active_pct", "tensor_active_pct", "dram_active_pct")
    return {
        "util_pct": round(96 + 4 * util, digits),
        "memory_used_bytes": 64 << 30,
        "memory_total_bytes": 80 << 30,
        "power_w": round(520 + 170 * power, 3),
        "power_limit_w": 700.0,
        "temperature_c": round(60 + 6 * heat),
        "sm_clock_mhz": 1980 - 15 * round(3 * clock * stamp["clock_reasons"], digits),
        "memory_clock_mhz": 2619,
        "energy_j": round(605 * at_s + 100 * energy, 3),
        "pcie_generation": 5,
        "pcie_lanes": 16,
        **{
            name: round(usual + 10 * share, digits or 1)
            for name, usual, share in zip(names, (88, 80, 40, 25), active, strict=True)
        },
    }


@functools.lru_cache(1)
def _sample_times_us(length_us, shortest_us):
    times_us, at_us = [], 0
    while at_us < length_us:
        times_us.append(at_us)
        at_us += max(shortest_us, int(sample_period_s(at_us / 1e6) * 1e6))
    return np.array(times_us)


def _due(flushes_us, start, stop):
    """Return the flushes with a note of usage: all at first, and one in 30 s after 50 minutes."""
    every = next(n for n in (75, 15, 3, 1) if n * 100 <= start or n == 1)
    return range(start + -(start + int(flushes_us[0]) // FLUSH_US) % every, stop, every)


def _end(writer, **fields):
    """A run is left as if it were going on where `journal.note` is patched to give no exit."""
    note = journal.note("exit", **fields)
    writer.append(note)
    if note:
        writer.close()


class Playback:
    """Copies a finished run piece by piece, so that it seems to go on, on other machines."""

    def __init__(self, cluster, folder):
        self.folder, self._copied = folder, {}
        whole = folder.with_name(".whole")
        cluster.is_merged = False
        cluster.write(lambda node: whole)
        self._files = {path.name: path.read_bytes() for path in sorted(whole.glob("*/*"))}
        (folder / journal.FOLDER).mkdir(parents=True)

    def advance(self, share, lag=0.0):
        """Each file is behind the last by `lag`. Pieces end anywhere, as a reader finds them."""
        for row, (name, data) in enumerate(self._files.items()):
            start, stop = self._copied.get(name, 0), round((share - row * lag) * len(data))
            with (self.folder / journal.FOLDER / name).open("ab") as file:
                file.write(data[start:stop])
            self._copied[name] = stop
        return self
