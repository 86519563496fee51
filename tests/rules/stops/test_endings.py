"""Hangs and deaths that need GPUs or many nodes, from made-up timelines."""

import pytest
from support.endings import ABORTED, EXTRA, KILLED, STEP, mark, rank, said

from whyidle.journal import marks
from whyidle.model.run import Run
from whyidle.pipeline import diagnose_run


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
