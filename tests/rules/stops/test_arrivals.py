"""Who never arrived, where the host runs past its collectives as under NCCL. From made-up ranks."""

import signal

import pytest
from support.endings import ABORTED, KILLED, STEP, STOPPED, mark, rank, said, stops

from whyidle.journal import marks
from whyidle.model.process import Collective, Failure, ProcessGroup

TO_THE_GRADIENTS = STEP[:6]
FORWARD = STEP[:3]
CALL, WAIT = 11, 12


def call(key=CALL):
    return [mark(marks.COLLECTIVE, key=key), mark(marks.COLLECTIVE, marks.END, key)]


def held(number, reached, queued=(), at="item", for_s=600, calls=(), busy=True, **fields):
    """Its device has got as far as `reached`, and its host has gone on through `queued`."""
    process = rank(number, [*reached, *queued], at, for_s, **fields)
    last_us = int(process.timelines[0].host_us[-1])
    note = {"last_mark_us": last_us, "marks_behind": len(queued), "is_busy": busy}
    notes = [{**note, "at_us": last_us + 1_000_000}]
    process.notes = lambda name: notes if name == "device_position" else []
    process.collectives.update(calls)
    return process


def in_ddp(number, steps_ahead=0, **fields):
    return held(number, TO_THE_GRADIENTS, STEP[6:] + STEP * steps_ahead, **fields)


def in_a_call(number, collective, **fields):
    return held(number, call()[:1], call()[1:] + FORWARD, calls={CALL: collective}, **fields)


def reading(number, **fields):
    return held(number, STEP[:1], at=fields.pop("at", "read"), busy=False, **fields)


def of_a_job(*processes, size=None):
    for process in processes:
        process.world_size = size or len(processes)
    return processes


def verdict(*processes, size=None, **fields):
    (found,) = stops(*of_a_job(*processes, size=size), **fields)
    return found


def blamed(found):
    return found["kind"], found["cause"], found["rank"], found["where"]


def among(*ranks, operation="all_reduce", line=50):
    group = ProcessGroup(tuple(range(number, number + 1) for number in ranks))
    return Collective(operation, f"train.py:{line}", group)


@pytest.mark.parametrize("failures", [(ABORTED, STOPPED, STOPPED), (None, None, None)])
def test_hosts_that_ran_unequally_far_ahead_have_all_arrived(failures):
    found = verdict(*(in_ddp(n, steps_ahead=2 * n, failure=failures[n]) for n in range(3)))
    assert blamed(found) == ("HANG", "network", None, "train.py:28")
    assert found["headline"].endswith("since step 20.")


@pytest.mark.parametrize("first", [ABORTED, Failure(-signal.SIGTERM, 0)])
@pytest.mark.parametrize(("at", "where"), [("read", "data.py:9"), ("save", "train.py:30")])
def test_a_time_out_names_the_absent_rank_however_short_it_is(first, at, where):
    waiter = in_ddp(0, steps_ahead=3, for_s=7, failure=first)
    absent = reading(1, at=at, for_s=7, failure=STOPPED)
    found = verdict(waiter, absent, in_ddp(2, for_s=7, failure=STOPPED))
    assert blamed(found) == ("HANG", None, 1, where)
    assert "Ranks 0, 2 waited for it in DDP's gradient all-reduce" in found["evidence"]


@pytest.mark.parametrize("fields", [{"status": "killed", "signal": "SIGABRT"}, {"exit_code": 250}])
def test_an_abort_that_only_the_launcher_saw(fields):
    found = verdict(in_ddp(0), reading(1, at="save", for_s=601), **fields)
    assert blamed(found) == ("HANG", None, 1, "train.py:30")


def test_a_job_that_is_cancelled_during_a_checkpoint_has_no_finding():
    assert said(in_ddp(0), reading(1, at="save"), status="killed", signal="SIGTERM") == []


def let_go(number, **fields):
    """It waits for ten minutes, and then takes one more step."""
    victim = held(number, TO_THE_GRADIENTS, STEP[6:] + STEP, for_s=0, **fields)
    timeline = victim.timelines[0]
    timeline.host_us[-len(STEP) :] += 600_000_000
    victim.last_seen_unix_s += 600
    stood_at_us = int(timeline.host_us[-len(STEP) - 1])
    victim.notes("device_position")[0].update(last_mark_us=stood_at_us, marks_behind=4)
    return victim


@pytest.mark.parametrize(
    "end", [{"failure": ABORTED}, {"failure": Failure(1, 0), "error": "DistBackendError"}]
)
def test_waiting_hosts_run_on_when_the_watchdog_ends_their_kernels(end):
    found = verdict(let_go(0, **end), reading(1), let_go(2))
    assert blamed(found) == ("HANG", None, 1, "data.py:9")


def test_a_crash_just_after_a_long_wait_is_no_time_out():
    crashed = let_go(0, failure=Failure(1, 0), error="OutOfMemoryError")
    elsewhere = in_ddp(2, host="b", for_s=1200, failure=ABORTED)
    found = verdict(crashed, let_go(1, failure=STOPPED), elsewhere)
    assert (found["kind"], found["rank"]) == ("RANK_DIED", 0)


@pytest.mark.parametrize("status", ["failed", "running"])
@pytest.mark.parametrize(
    "end", [{"failure": KILLED}, {"failure": Failure(1, 0), "error": "OutOfMemoryError"}]
)
def test_a_rank_that_died_first_is_the_cause_though_others_time_out(status, end):
    neighbour = rank(0, FORWARD, "item", 0, failure=STOPPED)
    dead = rank(1, FORWARD, "item", 0, **end)
    others = [in_ddp(2, host="b", failure=ABORTED), in_ddp(3, host="b", failure=STOPPED)]
    found = verdict(neighbour, dead, *others, status=status, ended_unix_s=1e9 + 600)
    assert (found["kind"], found["rank"]) == ("RANK_DIED", 1)


def test_a_rank_that_is_killed_as_it_saves_has_died():
    saver = reading(1, at="save", for_s=101, failure=KILLED)
    assert said(in_ddp(0, for_s=100, failure=STOPPED), saver) == [("RANK_DIED", 1, None)]


def test_an_abort_with_no_wait_before_it_is_a_crash():
    crashed = rank(1, STEP, "item", 1, failure=ABORTED)
    assert said(rank(0, FORWARD, "item", 0, failure=STOPPED), crashed) == [("RANK_DIED", 1, None)]


@pytest.mark.parametrize(("last_moved_s", "hangs"), [(595, False), (5, True)])
def test_a_long_queue_that_still_moves_is_no_hang(last_moved_s, hangs):
    busy = held(1, FORWARD, STEP[3:] + STEP * 5)
    notes = busy.notes("device_position")
    notes.append({**notes[0], "at_us": notes[0]["last_mark_us"] + last_moved_s * 1_000_000})
    assert bool(said(in_ddp(0), busy, status="killed")) == hangs


def test_a_rank_whose_gpu_is_stuck_never_arrived_though_its_host_did():
    stuck = held(1, FORWARD, STEP[3:] + STEP, failure=ABORTED)
    found = verdict(in_ddp(0, failure=STOPPED), stuck)
    assert blamed(found)[:3] == ("HANG", None, 1)
    assert "waits for its GPU" in found["evidence"]


GATHER = {CALL: Collective("all_gather", "model.py:7")}


@pytest.mark.parametrize(("at", "busy"), [("item", True), ("synchronize", False)])
def test_a_wait_for_a_side_stream(at, busy):
    def waiter(number):
        return held(number, call(), at=at, busy=busy, calls=GATHER)

    assert blamed(verdict(waiter(0), reading(1))) == ("HANG", None, 1, "data.py:9")
    assert blamed(verdict(waiter(0), waiter(1))) == ("HANG", None, None, "model.py:7")


def test_a_wait_for_work_is_named_by_the_call_that_started_it():
    calls = {**GATHER, WAIT: Collective(marks.WAIT_FOR_WORK, "model.py:20", awaits="all_gather")}
    waiter = held(0, call() + call(WAIT)[:1], call(WAIT)[1:], calls=calls)
    at_a_sync = held(1, call(), at="synchronize", busy=False, calls=calls)
    assert blamed(verdict(waiter, at_a_sync)) == ("HANG", "network", None, "model.py:7")


def test_a_rank_that_is_silent_in_a_full_queue_is_not_blamed_for_one_that_is_stuck():
    silent = rank(0, STEP + FORWARD, "item", 0, failure=ABORTED)
    assert said(silent, reading(1, failure=STOPPED)) == [("HANG", 1, "data.py:9")]


def test_a_collective_that_ended_on_only_some_ranks_is_the_network_s():
    behind = in_a_call(1, among(0, 1))
    ahead = held(0, call() + TO_THE_GRADIENTS, STEP[6:], calls={CALL: among(0, 1)})
    assert blamed(verdict(ahead, behind)) == ("HANG", "network", None, "train.py:50")


def test_a_stray_call_is_found_however_far_the_hosts_ran():
    found = verdict(in_ddp(0, steps_ahead=2), in_a_call(1, among(0, 1, 2)), in_ddp(2))
    assert blamed(found) == ("HANG", "mismatch", 1, "train.py:50")


def test_a_barrier_in_each_branch_is_one_barrier():
    barriers = [in_a_call(n, among(0, 1, operation="barrier", line=50 + n)) for n in (0, 1)]
    assert verdict(*barriers)["cause"] == "network"


def test_tensors_of_another_size_are_no_fault_of_the_network():
    ranks = [in_a_call(number, among(0, 1, 2)) for number in range(3)]
    for process, size_kib in zip(ranks, (64, 48, 64), strict=True):
        process.timelines[0].size[-len(FORWARD) - 1] = size_kib
    found = verdict(*ranks)
    assert blamed(found) == ("HANG", "mismatch", 1, "train.py:50")
    assert "48 KiB" in found["evidence"]


def test_a_rank_that_was_not_recorded_leaves_the_cause_open():
    found = verdict(in_ddp(0, failure=ABORTED), in_ddp(1, failure=STOPPED), size=3)
    assert blamed(found) == ("HANG", None, None, "train.py:28")
    assert "Nothing is known here of rank 2." in found["evidence"]


def test_waits_are_followed_across_groups():
    rows = [in_a_call(0, among(0, 2, line=60)), in_a_call(1, among(1, 3, line=60))]
    found = verdict(*rows, in_a_call(2, among(2, 3)), reading(3))
    assert blamed(found) == ("HANG", None, 3, "data.py:9")
    found = verdict(*rows, in_a_call(2, among(2, 3)), in_a_call(3, among(2, 3)))
    assert blamed(found) == ("HANG", "network", None, "train.py:50")
    assert "(ranks 2-3)" in found["evidence"]


def test_a_group_that_is_whole_is_judged_though_another_lacks_a_rank():
    ranks = [in_a_call(0, among(0, 1)), in_a_call(1, among(0, 1))]
    assert verdict(*ranks, size=4)["cause"] == "network"


def test_a_pipeline_s_waits_lead_to_the_stage_that_is_stuck():
    def transfer(number, operation, peer):
        return in_a_call(number, Collective(operation, f"{operation}.py:1", peer=peer))

    last = transfer(2, "recv", 1)
    assert verdict(reading(0), transfer(1, "recv", 0), last)["rank"] == 0
    assert verdict(transfer(0, "send", 1), transfer(1, "recv", 0), last)["cause"] == "network"
    found = verdict(transfer(0, "recv", 1), transfer(1, "recv", 0), last)
    assert (found["cause"], found["rank"]) == ("mismatch", 0)
