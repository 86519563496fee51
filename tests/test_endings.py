"""Hangs and deaths that need GPUs or many nodes, from made-up timelines."""

import signal

import numpy as np
import pytest

from whyidle.journal import marks
from whyidle.model.run import Collective, DeviceMarks, Failure, Process, Run, Samples, Timeline
from whyidle.model.stack import Frame
from whyidle.pipeline import diagnose_run

GRADIENTS, STRAY, ITEM = 1, 2, 3
LOOP = Frame("<module>", file="train.py", line=30)
STACKS = {
    "item": (LOOP,),
    "read": (LOOP, Frame("read", file="data.py", line=9)),
    "save": (LOOP, Frame("save", "torch.serialization")),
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


def said(*processes, status="failed"):
    found = diagnose_run(Run(status=status, processes=list(processes))).report["findings"]
    stops = (each for each in found if each["kind"] in ("HANG", "RANK_DIED"))
    return [(each["kind"], each["rank"], each["where"]) for each in stops]


ABORTED, KILLED = Failure(-signal.SIGABRT, 0), Failure(-signal.SIGKILL, 0)


@pytest.mark.parametrize("skew_s", [0, -900, 900])
def test_the_rank_that_nccl_aborts_is_the_victim(skew_s):
    victim = rank(0, STEP, "item", 600, failure=ABORTED)
    stuck = rank(1, STEP[:1], "read", 640, host="b", start_s=skew_s)
    assert said(victim, stuck) == [("HANG", 1, "data.py:9")]


@pytest.mark.parametrize("skew_s", [0, -900, 900])
def test_a_rank_that_dies_leaves_the_rest_to_be_aborted(skew_s):
    dead = rank(1, STEP[:3], "item", 0, host="b", start_s=skew_s, failure=KILLED)
    assert said(rank(0, STEP, "item", 600, failure=ABORTED), dead) == [("RANK_DIED", 1, None)]


def test_ranks_that_are_all_blocked_behind_one_collective_blame_no_rank():
    assert said(*(rank(n, STEP, "item", 100) for n in (0, 1))) == [("HANG", None, "train.py:28")]


def test_a_stray_collective_is_blamed_though_the_host_ran_past_it():
    stray = rank(1, EXTRA, "item", 30)
    assert said(rank(0, STEP, "item", 30), stray) == [("HANG", 1, "train.py:33")]


@pytest.mark.parametrize(("for_s", "hangs"), [(900, False), (2000, True)])
def test_a_checkpoint_hangs_only_after_half_an_hour(for_s, hangs):
    assert bool(said(rank(0, [], "save", for_s), rank(1, STEP, "item", for_s))) == hangs


def test_a_final_upload_after_the_others_have_finished_is_no_hang():
    done = rank(1, [], "item", 0, ended_unix_s=1e9 + 3)
    assert said(rank(0, [], "read", 400), done, status="running") == []


@pytest.mark.parametrize("skew_s", [0, 100])
def test_a_slow_start_on_a_node_whose_clock_is_behind_is_no_hang(skew_s):
    waiting = rank(0, EXTRA[:1], "item", 60, steps=0, start_s=skew_s)
    assert said(waiting, rank(1, [mark(marks.INSTANT)], "read", 60, steps=0, host="b")) == []


def test_a_node_that_is_replaced_makes_a_new_attempt():
    before = rank(0, STEP, "item", 5, failure=ABORTED), rank(1, [], "read", 0, host="b")
    after = (rank(n, [], "item", 0, host=host, start_s=60) for n, host in enumerate("ac"))
    report = diagnose_run(Run(status="complete", processes=[*before, *after])).report
    assert [each["host"] for each in report["ranks"]] == ["a", "c"]
    assert [each["rank"] for each in report["findings"] if each["kind"] == "RANK_DIED"] == [1]
    assert report["distributed"]["restarts"] == 1


def test_ctrl_c_in_a_stuck_loader_still_shows_the_hang():
    stuck = rank(1, [STEP[0], mark(marks.INPUT, marks.END | marks.RAISED)], "read", 0)
    stuck.error = "KeyboardInterrupt"
    stuck.timelines[0].host_us[-1] += 40_000_000
    assert said(rank(0, STEP, "item", 40), stuck, status="killed") == [("HANG", 1, None)]
