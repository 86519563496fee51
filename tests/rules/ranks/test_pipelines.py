"""Pipelines, from made-up journals. Each forecast is held against the same job with its fix."""

import pytest
from support.stages import LEARNING, pipeline, play

from whyidle.journal import marks
from whyidle.pipeline import report_on
from whyidle.render.style import Style
from whyidle.render.text import render_text

FEW = ("PIPELINE_BUBBLE", "few_microbatches", None)


@pytest.fixture(params=["gloo", "nccl"])
def played(request, tmp_path_factory):
    def play_and_read(world_size, program):
        folder = tmp_path_factory.mktemp("run")
        play(folder, world_size, program, on_a_device=request.param == "nccl")
        report = report_on(folder)
        lines = render_text(report, Style()).splitlines()
        assert len(lines) <= 23 and max(map(len, lines)) <= 80
        return report

    return play_and_read


@pytest.fixture
def job(played):
    def report_of(stage_ms, microbatches, **options):
        world_size = len(stage_ms) * options.get("replicas", 1)
        return played(world_size, pipeline(stage_ms, microbatches, **options))

    return report_of


def said(report):
    found = (each for each in report["findings"] if each["severity"] != "info")
    return [(each["kind"], each["cause"], each["rank"]) for each in found]


def without_the_sync(report):
    """On a device, host work holds a stage up only after a sync, which gets a finding too."""
    findings = [each for each in report["findings"] if each["kind"] != "SYNC_BOUND"]
    return {**report, "findings": findings, "verdict": findings[0]}


def uneven(rank):
    return ("PIPELINE_BUBBLE", "uneven_stages", rank)


def assert_forecast(before, after, rel=0.03):
    real = before["steps"]["time_ms"]["mean"] / after["steps"]["time_ms"]["mean"]
    verdict = before["verdict"]
    assert (verdict["fix_speedup"] or verdict["speedup"]) == pytest.approx(real, rel=rel)


def each_rank(report, figure):
    return [rank["steps"][figure] for rank in report["ranks"]]


@pytest.mark.parametrize("order", ["gpipe", "1f1b"])
@pytest.mark.parametrize(("stages", "microbatches"), [(2, 4), (4, 16)])
def test_a_healthy_pipeline(job, order, stages, microbatches):
    report = job([300] * stages, microbatches, order=order)
    assert not said(report)
    assert report["verdict"]["kind"] in ("COMPUTE_BOUND", "BALANCED")
    assert each_rank(report, "count") == [12] * stages
    samples_per_s = 32_000 / report["steps"]["time_ms"]["mean"]
    assert each_rank(report, "samples_per_s") == pytest.approx([samples_per_s] * stages, rel=0.01)


@pytest.mark.parametrize(("is_declared", "where"), [(True, "train.py:5"), (False, "train.py:31")])
@pytest.mark.parametrize(("stages", "microbatches"), [(2, 1), (4, 4)])
def test_few_microbatches(job, stages, microbatches, is_declared, where):
    report = job([300] * stages, microbatches, is_declared=is_declared)
    assert said(report) == [FEW]
    assert report["verdict"]["where"] == where
    assert f"{4 * stages} micro-batches" in report["verdict"]["fix"]
    assert_forecast(report, job([300] * stages, 4 * stages))


def test_a_faster_gpu_shortens_the_bubble_too(job):
    assert job([300, 300], 1)["hardware"]["answer"].startswith("Yes")


def test_microbatches_that_go_through_one_at_a_time(job):
    report = job([300] * 3, 8, order="serial")
    assert said(report) == [FEW]
    assert "one at a time" in report["verdict"]["evidence"]
    assert_forecast(report, job([300] * 3, 8))


@pytest.mark.parametrize("order", ["gpipe", "1f1b"])
@pytest.mark.parametrize("stage_ms", [(700, 100), (200, 600, 200)])
def test_uneven_stages(job, order, stage_ms):
    report = job(stage_ms, 16, order=order)
    assert said(report) == [uneven(stage_ms.index(max(stage_ms)))]
    assert "input_wait" not in [gap["id"] for gap in report["not_measured"]]
    assert_forecast(report, job([sum(stage_ms) / len(stage_ms)] * len(stage_ms), 16, order=order))


def test_stages_that_differ_by_a_layer_are_left_alone(job):
    assert not said(job([300, 360], 8))


def test_with_one_microbatch_an_even_split_alone_is_not_promised_a_gain(job):
    report = job([100, 700], 1)
    assert said(report) == [uneven(1), FEW]
    assert_forecast(report, job([400, 400], 8))
    report = job([300, 500], 1)
    assert said(report) == [FEW]
    assert_forecast(report, job([300, 500], 8))


@pytest.mark.parametrize("stage_ms", [(300, 300), (100, 400)])
def test_a_slow_loader_is_named_even_if_its_stage_is_not_the_busiest(job, stage_ms):
    report = without_the_sync(job(stage_ms, 8, input_ms=250))
    assert said(report)[0] == ("INPUT_BOUND", None, 0)
    assert report["verdict"]["where"] == "train.py:9"
    assert_forecast(report, job(stage_ms, 8))
    assert (uneven(1) in said(report)) == (stage_ms[0] != stage_ms[1])


@pytest.mark.parametrize("every", [1, 5])
def test_host_work_on_the_last_stage_costs_what_the_bubble_does_not_hide(job, every):
    def pause_ms(stage, step):
        return 200 * every * (stage == 2 and step % every == every // 2)

    report = without_the_sync(job([300] * 3, 16, pause_ms=pause_ms))
    assert said(report) == [("RESIDUAL_HEAVY", None, 2)]
    assert_forecast(report, job([300] * 3, 16))


def test_host_work_that_the_bubble_hides_is_no_loss(job):
    report = job([300, 300], 1, pause_ms=lambda stage, step: 250 * stage)
    assert said(report) == [FEW]
    assert "on rank 1, and must go too" in report["verdict"]["fix"]
    assert_forecast(report, job([300, 300], 8), rel=0.05)


def test_slow_transfers_are_neither_a_bubble_nor_healthy(job):
    report = job([300, 300], 8, transfer_ms=30)
    assert report["verdict"]["kind"] == "INCOMPLETE_DATA"
    assert not said(report)


@pytest.mark.parametrize("is_declared", [True, False])
def test_replicas_of_a_pipeline(job, is_declared):
    options = {"replicas": 2, "is_declared": is_declared}
    assert not said(job([300, 300], 8, **options))
    assert said(job([300, 300], 1, **options)) == [FEW]
    assert job([100, 700], 8, **options)["verdict"]["ranks"] == [1, 3]
    one_slow_replica = job([300, 300], 8, slowdown=lambda rank: 1 + 2 * (rank == 3), **options)
    assert "PIPELINE_BUBBLE" not in [kind for kind, _, _ in said(one_slow_replica)]


def test_a_late_replica_outside_the_busiest_stage(job):
    def late(microbatches):
        return job([400, 200], microbatches, replicas=2, slowdown=lambda r: 1 + 0.8 * (r == 3))

    report = late(1)
    (found,) = (each for each in report["findings"] if each["kind"] == "COMPUTE_STRAGGLER")
    fixed_ms = job([400, 200], 1, replicas=2)["steps"]["time_ms"]["mean"]
    assert found["ranks"] == [3]
    assert found["speedup"] == pytest.approx(report["steps"]["time_ms"]["mean"] / fixed_ms, 0.03)
    assert said(late(8)) == [uneven(0)]  # The slower stage now hides most of it.


@pytest.mark.parametrize("is_declared", [True, False])
@pytest.mark.parametrize("order", ["gpipe", "1f1b"])
def test_with_no_optimizer_microbatches_are_still_no_steps(job, order, is_declared):
    report = job([100, 700, 100], 8, order=order, is_declared=is_declared, has_an_optimizer=False)
    assert each_rank(report, "count") == [12] * 3
    assert said(report) == [uneven(1)]


def inference(stage_ms, returns_results):
    def program(rank):
        for _ in range(30):
            if rank.number:
                yield from rank.recv(0)
            rank.forward(stage_ms[rank.number], flags=marks.WEIGHTS)
            if not rank.number or returns_results:
                rank.send(1 - rank.number)
            if not rank.number and returns_results:
                yield from rank.recv(1)
            rank.sync()

    return program


def test_inference_has_a_bubble_only_if_the_first_stage_waits_for_results(played):
    assert not said(played(2, inference([50, 50], returns_results=False)))
    assert said(played(2, inference([50, 50], returns_results=True))) == [FEW]
    report = played(2, inference([20, 140], returns_results=False))
    assert said(report) == [uneven(1)]
    assert_forecast(report, played(2, inference([80, 80], returns_results=False)))


def exchange(rank):
    rank.send((rank.number + 1) % 3)
    yield from rank.recv((rank.number - 1) % 3)


def ring_attention(rank, ms):
    rank.begin(marks.FORWARD, LEARNING, 2, 1)
    for _ in range(12):
        yield from exchange(rank)
        rank.compute(ms / 12)
    rank.end(LEARNING, 2)
    rank.backward(ms)


def causal_ring_attention(rank, ms):
    rank.begin(marks.FORWARD, LEARNING, 2, 1)
    for _ in range(12):
        if rank.number:
            yield from rank.recv(rank.number - 1)
        rank.compute(ms / 12)
        if rank.number < 2:
            rank.send(rank.number + 1)
    rank.end(LEARNING, 2)
    rank.backward(ms)


def halo_exchange(rank, ms):
    for _ in range(4):
        yield from exchange(rank)
        rank.forward(ms / 4)
    rank.backward(ms)


def all_reduce_by_hand(rank, ms):
    rank.forward(ms)
    rank.backward(ms)
    yield from exchange(rank)


def parameter_server(rank, ms):
    if rank.number:
        yield from rank.recv(0)
    else:
        rank.send(1)
        rank.send(2)
    rank.forward(ms)
    rank.backward(ms)
    if rank.number:
        rank.send(0)
    else:
        yield from rank.recv(1)
        yield from rank.recv(2)


@pytest.mark.parametrize(
    "step",
    [ring_attention, causal_ring_attention, halo_exchange, all_reduce_by_hand, parameter_server],
)
def test_other_uses_of_send_and_recv_are_no_pipeline(played, step):
    def program(rank):
        for _ in range(12):
            yield from step(rank, 60 + 120 * (rank.number == 1))
            rank.update()
            rank.sync()

    report = played(3, program)
    assert "PIPELINE_BUBBLE" not in [finding["kind"] for finding in report["findings"]]
    assert "bubble" not in report["verdict"]["evidence"]
