"""Each rule on a trace, against made-up traces whose truth is known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.traces import Job, input_bound

import whyidle
from whyidle.analysis.traces.intervals import Intervals
from whyidle.pipeline import report_on


@pytest.fixture
def report(tmp_path):
    def of(*jobs):
        summary = report_on(*(job.save(tmp_path / f"{i}.json") for i, job in enumerate(jobs)))
        for device in summary["trace"]["devices"]:
            assert min(device["idle_us"].values(), default=0) >= 0
        if mean_ms := summary["steps"]["time_ms"]["mean"]:
            assert sum(filter(None, summary["steps"]["phases_ms"].values())) == pytest.approx(
                mean_ms
            )
        return summary

    return of


def said(summary):
    verdict = summary["verdict"]
    return " ".join(filter(None, (verdict["kind"], verdict["cause"], verdict["where"])))


def idle_ms(summary):
    return {cause: us / 1000 for cause, us in summary["trace"]["devices"][0]["idle_us"].items()}


def test_the_loader_is_charged_what_the_queue_does_not_hide(report):
    exposed = report(input_bound())
    assert said(exposed) == "INPUT_BOUND"
    assert exposed["verdict"]["speedup"] == pytest.approx(50 / 30, rel=0.01)
    expected = {"input": 20, "forward": 9, "backward": 18, "optimizer": 3}
    assert {name: exposed["steps"]["phases_ms"][name] for name in expected} == pytest.approx(
        expected, abs=0.1
    )

    job = Job()
    for _ in job.steps(8):
        job.load(20_000)
        job.model(30)
    hidden = report(job)
    assert said(hidden) == "COMPUTE_BOUND"
    assert idle_ms(hidden)["input"] == pytest.approx(20)  # The first batch alone.


@pytest.mark.parametrize(
    ("frame", "expected"),
    [
        ("/home/ada/proj/data.py(88): warp", "preprocessing ~/proj/data.py:88"),
        ("data.py(12): pad_collate", "collate data.py:12"),
        ("torchvision/transforms/functional.py(3): resize", "preprocessing train.py:1"),
    ],
)
def test_stacks_give_the_cause_and_the_users_line(report, frame, expected):
    job = Job()
    with job.python("train.py(1): <module>"):
        for _ in job.steps(3):
            with job.python("torch/utils/data/dataloader.py(700): __next__"), job.python(frame):
                job.spend(40_000)
            job.model()
            job.sync()
    assert said(report(job)) == f"INPUT_BOUND {expected}"


def test_a_long_sync_is_free_and_many_short_ones_are_not(report):
    patient, hasty = Job(), Job()
    for _ in patient.steps(3):
        patient.model()
        patient.item()
    for _ in hasty.steps(3):
        for _ in range(50):
            hasty.kernels(1, 30, every_us=60)
            with hasty.python("metrics.py(7): update"):
                hasty.item()
    assert said(report(patient)) == "COMPUTE_BOUND"
    assert said(report(hasty)) == "SYNC_BOUND metrics.py:7"


@pytest.mark.parametrize(
    ("frame", "expected"),
    [
        ("torch/serialization.py(9): save", "checkpoint"),
        ("logging/__init__.py(9): info", "logging"),
        ("<built-in function collect>", "gc"),
        ("tqdm/std.py(9): __iter__", "user_code"),
        ("json/encoder.py(9): encode", "user_code"),
    ],
)
def test_other_python_is_named(report, frame, expected):
    job = Job()
    for _ in job.steps(3):
        job.model(10)
        with job.python("train.py(30): chores"), job.python(frame):
            job.spend(50_000)
    assert said(report(job)) == f"RESIDUAL_HEAVY {expected} train.py:30"


def test_tiny_kernels_are_launch_bound_unless_they_are_queued(report):
    eager, queued = Job(), Job()
    eager.kernels(500, 2)
    queued.kernels(1, 20_000)
    for _ in range(500):
        queued.free_us += 2
        queued.kernels(1, 4)
    summary = report(eager)
    assert said(summary) == "LAUNCH_BOUND"
    assert summary["trace"]["devices"][0]["short_kernel_share"] == 1
    assert said(report(queued)) == "COMPUTE_BOUND"


@pytest.mark.parametrize(
    ("memory", "blocks", "cause"),
    [("Pageable", True, "pageable"), ("Pinned", True, "blocking"), ("Pinned", False, "bandwidth")],
)
def test_copies(report, memory, blocks, cause):
    job = Job()
    for _ in job.steps(4):
        job.copy(f"HtoD ({memory} -> Device)", 20_000, 200e6, blocks)
        job.model()
    summary = report(job)
    assert said(summary) == f"H2D_BOUND {cause}"
    assert "10.0 GB/s" in summary["verdict"]["evidence"]
    assert summary["steps"]["phases_ms"]["h2d"] == pytest.approx(20, abs=0.1)


def test_start_up_is_kept_apart_but_a_stall_that_recurs_is_not(report):
    cold, stalling = Job(), Job()
    for step in cold.steps(6):
        cold.call("cuLibraryLoadData", 2_000_000 * (step == 0))
        cold.model()
    for _ in stalling.steps(6):
        with stalling.inside("aten::sort"):
            stalling.spend(90_000)
        stalling.model()
    summary = report(cold)
    assert (said(summary), summary["steps"]["warmup_count"]) == ("COMPUTE_BOUND", 1)
    summary = report(stalling)
    assert (said(summary), summary["steps"]["warmup_count"]) == ("RESIDUAL_HEAVY user_code", 0)
    assert "aten::sort" in summary["verdict"]["evidence"]


def test_a_late_first_use_is_cut_out_and_does_not_undo_what_came_before(report):
    job = Job()
    job.kernels(500, 2)
    job.call("cuLibraryLoadData", 900_000)
    job.kernels(200, 25, name="topk")
    summary = report(job)
    assert (said(summary), summary["stages_s"]["startup"]) == ("LAUNCH_BOUND", None)
    assert idle_ms(summary)["one_off"] == pytest.approx(900, rel=0.01)


def test_one_steps_lead_in_is_only_a_note(report):
    job = Job()
    for _ in job.steps(1):
        job.spend(60_000)
        job.model()
    found = [(each["kind"], each["severity"]) for each in report(job)["findings"]]
    assert found == [("COMPUTE_BOUND", "info"), ("RESIDUAL_HEAVY", "info")]


def test_of_ranks_that_never_talk_the_starved_one_is_judged(report):
    busy = Job(rank=0)
    for _ in busy.steps(4):
        busy.model()
    assert said(report(busy, input_bound(rank=1))) == "INPUT_BOUND"


def test_gpus_that_take_turns(report):
    job = Job()
    for _ in job.steps(4):
        for job.device in (0, 1):
            job.model()
    assert said(report(job)) == "GPU_UNUSED taking_turns"


def test_kernels_that_were_launched_but_not_recorded_are_not_idle_time(report):
    job = Job()
    for _ in job.steps(4):
        job.model(10)
        job.kernels(5, 20_000, is_recorded=False)
        job.item()
    summary = report(job)
    assert said(summary) == "INCOMPLETE_DATA"
    assert idle_ms(summary)["unrecorded"] == pytest.approx(400, rel=0.01)


def test_steps_are_found_without_the_profilers_marks(report):
    job = Job()
    for _ in job.steps(5, marked=False):
        job.model()
    steps = report(job)["steps"]
    assert (steps["found_by"], steps["count"]) == ("optimizer", 4)
    assert steps["time_ms"]["mean"] == pytest.approx(30)


def ranks(load_ms, exchange_ms):
    jobs = [Job(rank, len(load_ms), device=rank) for rank in range(len(load_ms))]
    for job, own_ms in zip(jobs, load_ms, strict=True):
        for _ in job.steps(4):
            job.load(own_ms * 1000)
            job.model()
            waits_ms = max(load_ms) - own_ms
            job.kernels(1, (waits_ms + exchange_ms) * 1000, name="ncclDevKernel_AllReduce")
            job.sync()
    return jobs


def test_the_rank_that_the_others_wait_for_is_named(report):
    summary = report(*ranks([1, 1, 41, 1], 2))
    assert (said(summary), summary["verdict"]["rank"]) == ("INPUT_STRAGGLER", 2)
    assert summary["verdict"]["speedup"] == pytest.approx(73 / 33, rel=0.01)
    waits_ms = [rank["waiting_ms"] for rank in summary["ranks"]]
    assert waits_ms == pytest.approx([40, 40, 0, 40], abs=0.1)


def test_even_ranks_are_bound_by_communication_and_one_alone_cannot_tell(report):
    assert said(report(*ranks([1, 1], 30))) == "COMMUNICATION_BOUND"
    alone = report(ranks([1, 41], 2)[0])
    assert "slower rank" in alone["verdict"]["evidence"]
    assert alone["distributed"]["missing_ranks"] == [1]


def test_nsight_gives_what_the_same_profiler_trace_does(tmp_path):
    job = input_bound()
    ours, theirs = map(whyidle.load, (job.save(tmp_path / "a"), job.save_as_nsys(tmp_path / "b")))
    assert theirs["verdict"] == ours["verdict"]
    assert theirs["steps"] == ours["steps"]
    assert theirs["trace"]["busy_us"] == ours["trace"]["busy_us"]


def test_names_stay_text_and_the_header_stays_private(project):
    job = Job()
    job.header.update(host_name="secret-host", env={"KEY": "secret-key"})
    job.kernels(200, 50, name="evil\x1b[2J\nkernel")
    job.save(project.path / "trace.json")
    text, data = (
        project.whyidle("report", "trace.json", *flag).stdout for flag in ([], ["--json"])
    )
    assert "evil\\x1b[2J\\nkernel" in text
    assert "secret" not in text + data
    project.write(data, name="saved.json")
    assert project.whyidle("report", "saved.json").stdout == text


stretches = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 8)), max_size=8)


@given(stretches, stretches)
def test_spans_behave_as_sets(first, second):
    def both_ways(pairs):
        starts, lengths = np.array(pairs, float).reshape(-1, 2).T
        cells = {cell for start, length in pairs for cell in range(start, start + length)}
        return Intervals.between(starts, starts + lengths), cells

    (a, cells_a), (b, cells_b) = both_ways(first), both_ways(second)
    edges = np.arange(50.0)
    for spans, cells in (
        (a & b, cells_a & cells_b),
        (a | b, cells_a | cells_b),
        (a - b, cells_a - cells_b),
    ):
        assert set(np.flatnonzero(spans.within(edges, edges + 1))) == cells
        assert spans.total_us == len(cells)
