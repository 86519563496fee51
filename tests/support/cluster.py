"""Writes the journals of a made-up DDP job on GPUs, through the real writer, with exact times."""

import numpy as np

from whyidle import journal
from whyidle.journal import marks

USUAL_MS = {"input": 4, "h2d": 1, "forward": 28, "backward": 56, "optimizer": 5, "residual": 1}
FLUSH_US, SAMPLE_US = 400_000, 20_000
START_UNIX_S = 1.8e9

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

    def _write_rank(self, folder, header, rank, host_us):
        path, unix_s = folder / f"{rank}{journal.SUFFIX}", header["unix_s"]
        writer = journal.Writer(str(path), pid=1000 + rank, clock_us=0, **header)
        writer.append(
            journal.note("joined", unix_s=unix_s, rank=rank, ranks=self.ranks)
            + journal.note("identity", rank=rank, device="cuda:0", gpu_uuids=[f"card-{rank}"])
            + journal.note("collective", key=_GRADIENTS, title="ddp_gradients train.py:40")
            + journal.note("loader", key=_LOADER, where="train.py:38", workers=4, persistent=True)
            + journal.note("frame", key=_FRAME, function="<module>", file="train.py", line=39)
            + journal.note("stack", key=_STACK, frames=[_FRAME])
        )
        sizes = np.zeros((self.steps, len(_STEP)), dtype=np.int64)
        sizes[:, [1, 4]], sizes[:, 5], sizes[:, _WAIT] = (
            32,
            self.elements[rank],
            self.gradient_mib << 10,
        )
        index = np.arange(len(host_us))
        sampled_us = np.arange(host_us[0], host_us[-1], SAMPLE_US) + rank % 977
        sampled = np.searchsorted(host_us, sampled_us, "right") - 1
        same = np.broadcast_to([_STACK, marks.IN_NATIVE_CODE, SAMPLE_US, 0], (len(sampled), 4))
        if self.collects_garbage:
            same = same.copy()
            same[sampled % len(_STEP) == _SEGMENTS["residual"], -1] = SAMPLE_US
        tables = {
            journal.MARKS: (host_us, [host_us, np.tile(_STEP, (self.steps, 1)), sizes.ravel()]),
            journal.DEVICE_TIMES: (host_us, [index, host_us, index * 0]),
            journal.SAMPLES: (sampled_us, [sampled_us, sampled, same]),
        }
        flushes_us = np.arange(host_us[0], host_us[-1] + FLUSH_US + 1, FLUSH_US)
        flushes_us = np.append(flushes_us, flushes_us[-1:].repeat(journal.FLUSHES_PER_TABLE))
        blocks = [[] for _ in flushes_us[1:]]
        for kind, (at_us, columns) in tables.items():
            cells, width = np.column_stack(columns).ravel().tolist(), journal.COLUMNS[kind]
            every = 1 if kind == journal.MARKS else journal.FLUSHES_PER_TABLE
            cuts = np.searchsorted(at_us, flushes_us[::every]).tolist()
            for flush, start, stop in zip(blocks[every - 1 :: every], cuts, cuts[1:], strict=False):
                if start < stop:
                    first_row = start if kind == journal.MARKS else 0
                    flush.append(
                        journal.table(kind, 1, first_row, cells[start * width : stop * width])
                    )
        for at_us, flush in zip(np.unique(flushes_us).tolist(), blocks, strict=False):
            flush.append(journal.note("vitals", at_us=at_us, cpu_us=at_us, queue_us=0))
        writer.append(b"".join(block for flush in blocks for block in flush))
        writer.append(journal.note("exit", unix_s=unix_s + host_us[-1] / 1e6))
        writer.close()

    def _write_launcher(self, folder, header, ranks, length_s):
        path = folder / f"launcher-{header['host']}{journal.SUFFIX}"
        writer = journal.Writer(str(path), name="train.py", pid=999, cwd="/job", **header)
        notes = [
            journal.note("gpu_card", index=i, uuid=f"GPU-card-{rank}", title="H100", **self.card)
            for i, rank in enumerate(ranks)
        ]
        usual = {"util_pct": 99, "power_w": 600.0, "sm_clock_mhz": 1980, "clock_reasons": 0}
        for at_s in [*np.arange(0, min(length_s, 60), 0.2), *np.arange(60, length_s)]:
            stamp = {
                "unix_s": round(header["unix_s"] + at_s, 3),
                "period_s": 0.2 if at_s < 60 else 1,
            }
            notes.append(journal.note("host", **stamp, usable_cores=64, job_cores=9.0))
            for i, rank in enumerate(ranks):
                readings = usual | self.readings.get(rank, {})
                notes.append(journal.note("gpu", **stamp, index=i, **readings))
        notes.append(journal.note("exit", unix_s=header["unix_s"] + length_s + 1, returncode=0))
        writer.append(b"".join(notes))
        writer.close()


class Playback:
    """Copies a finished run piece by piece, so that it seems to go on, on other machines."""

    def __init__(self, cluster, folder):
        self.folder, self._copied = folder, {}
        whole = folder.with_name(".whole")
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
