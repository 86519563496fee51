"""Makes up the ranks of a job on GPUs that has stopped."""

import signal

import numpy as np

from whyidle.journal import marks
from whyidle.model.process import Collective, Failure, Process
from whyidle.model.run import Run
from whyidle.model.stack import Frame
from whyidle.model.timeline import DeviceMarks, Samples, Timeline
from whyidle.pipeline import diagnose_run

GRADIENTS, STRAY, ITEM = 1, 2, 3
LOOP = Frame("<module>", file="train.py", line=30)
STACKS = {
    "item": (LOOP,),
    "read": (LOOP, Frame("read", file="data.py", line=9)),
    "save": (LOOP, Frame("save", "torch.serialization")),
    "synchronize": (LOOP, Frame("synchronize", "torch.cuda")),
}


def mark(subject, flags=0, key=0, inside=marks.OTHER):
    begins_an_activity = subject <= marks.CLIP and not flags & marks.END
    return (subject if begins_an_activity else inside) | subject << marks.SUBJECT_SHIFT | flags, key


LEARNING = marks.GRAD | marks.WEIGHTS
STEP = [
    mark(marks.INPUT),
    mark(marks.INPUT, marks.END),
    mark(marks.FORWARD, LEARNING),
    mark(marks.FORWARD, LEARNING | marks.END),
    mark(marks.BACKWARD, marks.GRAD),
    mark(marks.COLLECTIVE, key=GRADIENTS, inside=marks.BACKWARD),
    mark(marks.BACKWARD, marks.GRAD | marks.END),
    mark(marks.OPTIMIZER),
    mark(marks.OPTIMIZER, marks.END),
    mark(marks.SYNC, key=ITEM),
]
EXTRA = [mark(marks.COLLECTIVE, key=STRAY), mark(marks.COLLECTIVE, marks.END, STRAY), STEP[-1]]


def rank(number, then, at, for_s, steps=20, host="a", start_s=0, **fields):
    """It takes its steps, makes the marks `then`, and is seen `at` one place `for_s` more."""
    code, key = np.array(STEP * steps + then).T
    host_us = np.arange(len(code)) * 10_000
    stamped = np.arange(max(len(STEP) * steps, 1))
    sampled_us = host_us[-1] + np.arange(1, 10 * for_s + 1, dtype=int) * 100_000
    same = [np.full(len(sampled_us), value) for value in (len(code) - 1, 0, 0, 100_000, 0)]
    timeline = Timeline(
        host_us,
        code.astype(np.uint16),
        key,
        key * 0,
        DeviceMarks(stamped, host_us[stamped], stamped * 0),
        Samples(sampled_us, *same, {0: STACKS[at]}),
    )
    return Process(
        pid=number,
        host=host,
        clock_origin_unix_s=1e9 + start_s,
        started_unix_s=1e9 + start_s,
        joined_unix_s=1e9 + start_s,
        last_seen_unix_s=1e9 + start_s + host_us[-1] / 1e6 + for_s,
        rank=number,
        world_size=2,
        device="cuda",
        timelines=[timeline],
        lines={ITEM: LOOP.where},
        collectives={
            GRADIENTS: Collective(marks.DDP_GRADIENTS, "train.py:28"),
            STRAY: Collective("all_reduce", "train.py:33"),
        },
        **fields,
    )


def stops(*processes, status="failed", **fields):
    found = diagnose_run(Run(status=status, processes=list(processes), **fields)).report["findings"]
    return [each for each in found if each["kind"] in ("HANG", "RANK_DIED")]


def said(*processes, **fields):
    return [(each["kind"], each["rank"], each["where"]) for each in stops(*processes, **fields)]


ABORTED, KILLED = Failure(-signal.SIGABRT, 0), Failure(-signal.SIGKILL, 0)
STOPPED = Failure(-signal.SIGTERM, 1)
