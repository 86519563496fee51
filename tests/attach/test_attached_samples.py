"""The analysis of `whyidle attach`, on loops of known times that are sampled as py-spy does."""

import itertools
import time
from dataclasses import replace

import numpy as np
import pytest
from support.bare_jobs import said, warnings_in

from whyidle.attach.py_spy import Position, ThreadStacks, without_misread_stacks
from whyidle.attach.rates import spare_cores
from whyidle.attach.source_file import SourceFile
from whyidle.journal import marks
from whyidle.model.process import Attachment, Process
from whyidle.model.readings import Gpu, Series
from whyidle.model.run import Run
from whyidle.model.stack import Frame
from whyidle.model.timeline import Samples
from whyidle.pipeline import diagnose_run

SECONDS = 10


def line(number, *uses, function="<module>"):
    return Frame(function, file="train.py", line=number, uses=frozenset(uses))


def library(module, function):
    return Frame(function, module=module)


MODULE = library("torch.nn.modules.module", "Module._call_impl")
UPDATING = library("torch.optim.optimizer", "wrapper")
READ = (
    line(10),
    library("torch.utils.data.dataloader", "__next__"),
    library("torch.utils.data._utils.fetch", "fetch"),
    line(3, function="Files.__getitem__"),
)
FORWARD = line(11), MODULE
BACKWARD = line(12), library("torch._tensor", "Tensor.backward")
UPDATE, OTHER_UPDATE = (line(13), UPDATING), (line(14), UPDATING)
ITEM = (line(15, "loss", "item"),)
SAVE = line(16), library("torch.serialization", "save")
SLEEP = (line(17, "time", "sleep"),)
BARRIER = line(18), library("torch.distributed.distributed_c10d", "barrier")
ALL_REDUCE = line(19), library("torch.distributed.distributed_c10d", "all_reduce")
VALIDATE = line(20), MODULE
IMPORT = line(1), library("importlib._bootstrap", "_find_and_load")
ASLEEP = (SLEEP, BARRIER, ALL_REDUCE)
STEP = [(FORWARD, 15), (BACKWARD, 25), (UPDATE, 10)]


def process(loop, before=(), rate_hz=1000, rank=None, card=None, updating=(), is_stopped=False):
    """`loop` and `before` hold stacks, each with its milliseconds."""
    random = np.random.default_rng(rank or 0)
    stacks, ends_us = [], [0]
    for stack, time_ms in itertools.chain(before, itertools.cycle(loop)):
        if ends_us[-1] > SECONDS * 1e6:
            break
        stacks.append(stack)
        ends_us.append(ends_us[-1] + 1000 * time_ms * random.uniform(0.95, 1.05))
    at_us = np.sort(random.integers(0, SECONDS * 10**6, SECONDS * rate_hz))
    distinct = list(dict.fromkeys(stacks))
    keys = np.array(list(map(distinct.index, stacks)))[np.searchsorted(ends_us, at_us, "right") - 1]
    changes = np.flatnonzero(np.diff(keys, prepend=-1))
    at_us, keys = at_us[changes], keys[changes]
    is_asleep = np.array([stack in ASLEEP for stack in distinct])[keys]
    state = np.where(is_asleep, marks.BLOCKED, marks.IN_NATIVE_CODE)
    lengths_us = np.diff(at_us, append=SECONDS * 10**6)
    samples = Samples(at_us, keys * 0, keys, state, lengths_us, keys * 0, dict(enumerate(distinct)))
    attachment = Attachment(
        [samples], rate_hz, 0, False, None, 0, [], {}, frozenset(), [], set(updating), is_stopped
    )
    sampled = Process(100 + (rank or 0), "node", 0, 0, rank=rank, attachment=attachment)
    if card is not None:
        sampled.device, sampled.gpu_uuids = "gpu", [f"GPU-{card}"]
    return sampled


def report(*processes, utils_pct=()):
    times_s = np.linspace(0, SECONDS, 50)
    gpus = [
        Gpu(index, f"GPU-{index}", "H100", Series(times_s, {"util_pct": np.full(50, float(pct))}))
        for index, pct in enumerate(utils_pct)
    ]
    run = Run("train.py", status="complete", processes=list(processes), gpus=gpus)
    return diagnose_run(run).report


def micro_batches(count, update_ms):
    return [*STEP[:2] * count, (UPDATE, update_ms)]


@pytest.mark.parametrize(
    ("loop", "step_ms"),
    [
        (STEP, 50),
        (micro_batches(1, 0.5), 40.5),
        (micro_batches(4, 10), 170),
        (micro_batches(4, 1), 161),
        ([*STEP, *STEP[:2], (OTHER_UPDATE, 10)], 100),
        ([(READ, 20), (FORWARD, 30)], 50),
    ],
    ids=["plain", "quick update", "accumulation", "both", "two optimizers", "inference"],
)
def test_steps_are_counted_as_a_run_counts_them(loop, step_ms):
    steps = report(process(loop))["steps"]
    assert steps["time_ms"]["mean"] == pytest.approx(step_ms, rel=0.03)
    assert sum(filter(None, steps["phases_ms"].values())) == pytest.approx(steps["time_ms"]["mean"])


def test_updates_that_a_starved_sampler_misses_do_not_lengthen_the_step():
    missed = [STEP[0], (BACKWARD, 35)]
    summary = report(process([*STEP, *STEP, *missed, *STEP, *missed, *missed]))
    assert summary["steps"]["time_ms"]["mean"] == pytest.approx(50, rel=0.03)


@pytest.mark.parametrize("rate_hz", [30, 100, 300, 1000])
@pytest.mark.parametrize("scale", [0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 1, 3])
@pytest.mark.parametrize("count", [1, 4])
def test_a_step_time_is_right_or_absent_and_the_verdict_holds(rate_hz, scale, count):
    loop = [(stack, ms * scale) for stack, ms in [(READ, 40 * count), *micro_batches(count, 3)]]
    summary = report(process(loop, rate_hz=rate_hz))
    step_ms = summary["steps"]["time_ms"]["mean"]
    assert step_ms in (None, pytest.approx(sum(ms for _, ms in loop), rel=0.08))
    assert said(summary) == ("INPUT_BOUND", "preprocessing", "train.py:3")
    if step_ms is None:
        assert summary["verdict"]["lost_ms_per_step"] is None
        assert (
            " ms" not in summary["verdict"]["evidence"]
            and "step" not in summary["verdict"]["headline"]
        )


@pytest.mark.parametrize(
    ("before", "where"),
    [
        ([(IMPORT, 6000)], "train.py:1"),
        ([(READ, 6000)], "train.py:3"),
        ([*STEP * 20, (SAVE, 6000)], "train.py:16"),
        ([*STEP * 20, *[(VALIDATE, 15)] * 400], "train.py:20"),
        ([(SAVE, 20_000)], "train.py:16"),
        ([(SLEEP, 20_000)], "train.py:17"),
    ],
    ids=["imports", "first batch", "checkpoint", "validation", "only a checkpoint", "asleep"],
)
def test_what_is_seen_once_is_placed_and_not_blamed(before, where):
    summary = report(process(STEP, before))
    assert said(summary) == ("INCOMPLETE_DATA", None, where) and not warnings_in(summary)


@pytest.mark.parametrize(("pause", "cause"), [(SAVE, "checkpoint"), (VALIDATE, "validation")])
def test_what_recurs_is_blamed(pause, cause):
    summary = report(process([*STEP * 20, (pause, 1000)]))
    assert said(summary) == ("RESIDUAL_HEAVY", cause, pause[0].where)
    assert summary["verdict"]["speedup"] == pytest.approx(2, rel=0.1)
    assert summary["costs"][0]["every_steps"] == 20


@pytest.mark.parametrize("first", [1, 30, 55])
@pytest.mark.parametrize(("every", "pause_ms"), [(20, 1500), (60, 1000), (60, 3000), (120, 2500)])
def test_a_step_time_counts_its_pauses_or_is_absent(first, every, pause_ms):
    before = [*STEP * min(first, every)]
    summary = report(process([(SAVE, pause_ms), *STEP * every], before))
    step_ms = summary["steps"]["time_ms"]["mean"]
    if step_ms or pause_ms < 2000:
        assert step_ms == pytest.approx(50 + pause_ms / every, rel=0.04)


@pytest.mark.parametrize("rate_hz", [30, 1000])
def test_frequent_validation_is_found_and_a_large_teacher_is_not(rate_hz):
    validating = process([*STEP * 4, (VALIDATE, 400)], rate_hz=rate_hz)
    assert said(report(validating))[:2] == ("RESIDUAL_HEAVY", "validation")
    distilling = process([(VALIDATE, 200), *STEP], rate_hz=rate_hz)
    assert said(report(distilling))[0] == "COMPUTE_BOUND"


def test_a_call_that_is_seen_below_the_next_line_does_not_make_that_line_the_models():
    drawing = Frame("<module>", file="train.py", line=21, feeds=frozenset({11, 12}))
    draw = drawing, line(5, function="draw")
    loop = [STEP[0], ((drawing, MODULE), 0.1), (draw, 50), *STEP[1:]]
    assert said(report(process(loop))) == ("INPUT_BOUND", "preprocessing", "train.py:5")


@pytest.mark.parametrize("util_pct", [99, 75, 55])
def test_a_wait_for_the_gpu_is_not_host_work(util_pct):
    summary = report(process([*STEP, (ITEM, 60)], card=0), utils_pct=[util_pct, 0])
    assert "RESIDUAL_HEAVY" not in [finding["kind"] for finding in summary["findings"]]


def test_input_is_blamed_for_no_more_than_the_gpu_idles():
    loop = [(READ, 50), *STEP]
    assert said(report(process(loop, card=0), utils_pct=[98, 0]))[0] == "COMPUTE_BOUND"
    assert said(report(process(loop, card=0)))[0] == "INCOMPLETE_DATA"
    verdict = report(process(loop, card=1), utils_pct=[98, 70])["verdict"]
    assert verdict["kind"] == "INPUT_BOUND" and verdict["speedup"] == pytest.approx(1 / 0.7)


def test_a_loss_of_one_rank_names_it_even_if_no_other_waits():
    loading = process([(READ, 55), *STEP], rank=1)
    verdict = report(process([(FORWARD, 52), *STEP, (ALL_REDUCE, 3)], rank=0), loading)["verdict"]
    assert (verdict["kind"], verdict["rank"]) == ("INPUT_BOUND", 1)
    assert report(process([(READ, 55), *STEP], rank=0), loading)["verdict"]["rank"] is None


def test_under_nccl_the_rank_that_waits_at_a_sync_is_not_the_straggler():
    waiting = process([*STEP, (ITEM, 50)], rank=0, card=0)
    late = process([(READ, 50), *STEP], rank=1, card=1)
    summary = report(waiting, late, utils_pct=[100, 50])
    assert said(summary) == ("INPUT_STRAGGLER", "preprocessing", "train.py:3")
    assert summary["verdict"]["ranks"] == [1] and warnings_in(summary) == ["INPUT_STRAGGLER"]


@pytest.mark.parametrize(
    ("places", "expected"),
    [
        ((BARRIER, SLEEP), ("HANG", "train.py:17", 1)),
        ((BARRIER, ALL_REDUCE), ("HANG", "train.py:18", None)),
        ((SAVE, BARRIER), ("INCOMPLETE_DATA", "train.py:16", None)),
        ((SLEEP, SLEEP), ("INCOMPLETE_DATA", "train.py:17", None)),
    ],
    ids=["one is stuck", "different calls", "one saves", "all sleep"],
)
def test_ranks_that_stand_still(places, expected):
    ranks = [process([(stack, 20_000)], rank=rank) for rank, stack in enumerate(places)]
    verdict = report(*ranks)["verdict"]
    assert (verdict["kind"], verdict["where"], verdict["rank"]) == expected


def test_a_stopped_job_or_rank_is_called_that():
    stopped = process([(FORWARD, 20_000)], rank=1, is_stopped=True)
    assert report(stopped)["verdict"]["headline"].endswith("the job is stopped.")
    verdict = report(process([(BARRIER, 20_000)], rank=0), stopped)["verdict"]
    assert (verdict["kind"], verdict["rank"]) == ("HANG", 1) and "kill -CONT 101" in verdict["fix"]


@pytest.mark.parametrize("forward_ms", [200, 10])
def test_long_steps_are_timed_at_the_lowest_rate_if_each_pass_updates_in_the_source(forward_ms):
    loop = [(FORWARD, forward_ms), (BACKWARD, 300), (UPDATE, 0.1), (SLEEP, 200 - forward_ms)]
    assert report(process(loop, rate_hz=30))["steps"]["time_ms"]["mean"] is None
    steps = report(process(loop, rate_hz=30, updating=["train.py:12"]))["steps"]
    assert steps["time_ms"]["mean"] == pytest.approx(500, rel=0.06)


@pytest.mark.parametrize(
    ("rest", "lines"),
    [
        ("clip(); self.optimizer.step()", [2]),
        ("scaler.step(opt)", [2]),
        ("if i % 4 == 0: opt.step()\n  scheduler.step()", []),
        ("if i % 4: continue\n  opt.step()", []),
        ("optimizer_schedule.lr.step(); options.step()", []),
    ],
)
def test_the_source_says_whether_each_pass_updates_unless_it_was_edited(rest, lines, tmp_path):
    path = tmp_path / "train.py"
    path.write_text(f"for i in steps:\n  loss.backward()\n  {rest}\n")
    assert list(SourceFile(str(path), time.time()).updating_lines()) == lines
    assert not SourceFile(str(path), time.time() - 60).was_read


def test_a_line_with_no_source_may_be_waiting_for_the_gpu():
    summary = report(process([*STEP, ((line(15),), 60)], card=0), utils_pct=[60, 0])
    assert "RESIDUAL_HEAVY" not in [finding["kind"] for finding in summary["findings"]]


def test_only_busy_python_is_said_to_be_garbage_collection_perhaps():
    for stack, may_collect in (((line(15, "append"),), True), (SLEEP, False)):
        verdict = report(process([*STEP, (stack, 60)]))["verdict"]
        assert verdict["cause"] == "user_code"
        assert ("garbage collection" in verdict["evidence"]) == may_collect


def test_a_string_that_was_misread_as_a_frame_is_not_kept():
    script = Position("/bin/train", "<module>", 3)
    stacks = [(script, Position("model.py", "forward", number)) for number in range(30)]
    misread = [(script, Position("hunter2", "f", 1)), (script, Position("a.py", "key=hunter2", 1))]
    thread = ThreadStacks(1, list(range(32)), [*stacks[:9], *misread, *stacks[9:]])
    assert without_misread_stacks(thread).stacks == stacks


@pytest.mark.parametrize(
    ("idle", "count", "job", "spare"),
    [(0.7, 2, [0.65, 0.65], 0), (1.0, 2, [0.9, 0.1], 1), (9.5, 16, [2.5, 4], 9), (0, 8, [1], 0)],
)
def test_cores_that_the_job_needs_in_bursts_are_not_spare(idle, count, job, spare):
    assert spare_cores(idle, count, job) == spare


@pytest.mark.parametrize(("resting_ms", "cause"), [(2, "collate"), (60, "handoff")])
def test_a_slow_handoff_is_the_fetch_s_fault_if_the_workers_never_rest(resting_ms, cause):
    receiving = (*READ[:2], library("multiprocessing.resource_sharer", "DupFd.detach"))
    collating = READ[2], library("whyidle", marks.COLLATE_BOUNDARY), line(5, function="pad")
    resting = (library("multiprocessing.queues", "Queue.get"),)
    trainer = process([(receiving, 50), *STEP])
    worker = process([(collating, 100 - resting_ms), (resting, resting_ms)])
    trainer.attachment = replace(trainer.attachment, worker_count=1)
    worker.attachment = replace(worker.attachment, worker_of=trainer.pid)
    worker.pid += 1
    verdict = report(trainer, worker)["verdict"]
    assert (verdict["kind"], verdict["cause"]) == ("INPUT_BOUND", cause)
