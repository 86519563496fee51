"""Several ranks' traces, judged as a run's ranks are. Their true times are known."""

import json

import pytest
from support.traced_ranks import Ranks

import whyidle

MIB = 1 << 20
TENSOR_GROUPS = (range(2), range(2, 4))
DATA_GROUPS = (range(0, 4, 2), range(1, 4, 2))


@pytest.fixture
def report(tmp_path_factory):
    return lambda job, ranks=None: whyidle.load(job.save(tmp_path_factory.mktemp("ranks"), ranks))


def said(summary):
    found = (each for each in summary["findings"] if each["severity"] != "info")
    return [(each["kind"], each["cause"], each["rank"]) for each in found]


def step_ms(summary):
    return summary["steps"]["time_ms"]["mean"]


def by_name(summary):
    return {each["name"]: each for each in summary["distributed"]["dimensions"]}


def mesh(model_ms=40, tensor_ms=(2, 2), metadata="call"):
    job = Ranks(4, metadata)
    for _ in job.steps(4):
        for _ in range(2):
            job.compute(model_ms)
            for group, time_ms in zip(TENSOR_GROUPS, tensor_ms, strict=True):
                job.collective(time_ms, group=group, description="mesh_tp")
        for group in DATA_GROUPS:
            job.collective(10, group=group, description="mesh_dp", mib=200, hidden_ms=7)
    return job


@pytest.mark.parametrize("metadata", ["call", "kernel"])
def test_each_dimension_has_its_time_bytes_and_bandwidth(report, metadata):
    summary = report(mesh(metadata=metadata))
    assert not said(summary)
    figures = ("communication_ms", "bytes_per_step", "bus_bytes_per_s", "collectives_per_step")
    tensor, data = ([by_name(summary)[name][each] for each in figures] for name in ("tp", "dp"))
    assert tensor == pytest.approx([4, 128 * MIB, 64 * MIB / 0.002, 2], rel=0.01)
    # Overlap hides 7 of its 10 ms, and the bandwidth is that of all 10.
    assert data == pytest.approx([3, 200 * MIB, 200 * MIB / 0.010, 1], rel=0.01)


def test_a_late_rank_is_named_and_not_the_peer_that_it_delays(report):
    summary = report(mesh([40, 40, 40, 70]))
    assert said(summary) == [("COMPUTE_STRAGGLER", None, 3)]
    assert summary["verdict"]["speedup"] == pytest.approx(
        step_ms(summary) / step_ms(report(mesh())), rel=0.01
    )
    ranks = summary["ranks"]
    assert [rank["waiting_ms"] for rank in ranks] == pytest.approx([53, 53, 60, 0], abs=0.1)
    assert ranks[3]["communication_ms"] == pytest.approx(7, rel=0.01)


def test_one_slow_group_is_communication_and_no_straggler(report):
    summary = report(mesh(tensor_ms=(2, 40)))
    assert said(summary) == [("COMMUNICATION_BOUND", "slow_link", None)]
    assert 'tensor-parallel group "tp" (ranks 2-3)' in summary["verdict"]["evidence"]
    assert summary["verdict"]["speedup"] == pytest.approx(
        step_ms(summary) / step_ms(report(mesh())), rel=0.02
    )


def test_a_whole_group_is_judged_though_other_ranks_are_missing(report):
    summary = report(mesh(10, tensor_ms=(15, 15)), ranks=[0, 1])
    assert said(summary) == [("COMMUNICATION_BOUND", "volume", None)]
    assert "tensor-parallel degree" in summary["verdict"]["fix"]
    assert by_name(summary)["tp"]["communication_ms"] == pytest.approx(30, rel=0.01)
    assert by_name(summary)["dp"]["communication_ms"] is None
    assert [rank["waiting_ms"] for rank in summary["ranks"]] == [None, None]


def test_the_wait_for_an_untraced_rank_gets_no_cause(report):
    summary = report(mesh([40, 90, 40, 40]), ranks=[0])
    assert said(summary) == [("COMMUNICATION_BOUND", None, None)]
    assert "among rank 1, untraced" in summary["verdict"]["evidence"]


def test_waiting_that_changes_hands_within_a_step_is_no_communication(report):
    job = Ranks(2)
    for _ in job.steps(4):
        for times_ms in ([10, 40], [40, 10]):
            job.compute(times_ms)
            job.collective(1)
    summary = report(job)
    assert "COMMUNICATION_BOUND" not in [kind for kind, _, _ in said(summary)]
    assert [rank["waiting_ms"] for rank in summary["ranks"]] == pytest.approx([30, 30], rel=0.01)


def data_parallel(times_ms_of, count=4, steps=6, tokens_of=None):
    job = Ranks(count)
    for step in job.steps(steps):
        for rank, each in enumerate(job.jobs if tokens_of else ()):
            with each.operator("aten::embedding", [50_000, 64], [4, tokens_of(step)[rank] // 4]):
                pass
        job.compute(times_ms_of(step))
        job.collective(2)
    return job


def accumulating(reduces_in):
    job = Ranks(2)
    hook = "autograd::engine::evaluate_function: torch::autograd::AccumulateGrad"
    for _ in job.steps(3):
        for microbatch in range(4):
            with job.inside("DistributedDataParallel.forward"):
                job.compute(20)
            if microbatch in reduces_in:
                with job.inside(hook):
                    job.collective(2)
                    job.collective(2)
        with job.inside("Optimizer.step#SGD.step"):
            job.compute(1)
    return job


def test_accumulation_without_no_sync(report):
    summary = report(accumulating(range(4)))
    assert said(summary) == [("COMMUNICATION_BOUND", "missing_no_sync", None)]
    assert "4 times for each update" in summary["verdict"]["evidence"]
    fixed = report(accumulating([3]))
    assert not said(fixed)
    assert summary["verdict"]["speedup"] == pytest.approx(
        step_ms(summary) / step_ms(fixed), rel=0.01
    )


def test_every_late_rank_is_listed(report):
    summary = report(data_parallel(lambda step: [40, 80, 40, 70]))
    assert summary["verdict"]["ranks"] == [1, 3]
    assert summary["verdict"]["speedup"] == pytest.approx(82 / 42, rel=0.01)


@pytest.mark.parametrize("steps", [1, 2, 3, 6])
def test_one_bad_step_blames_no_one(report, steps):
    job = data_parallel(lambda step: [40, 40 + 200 * (step == 0), 40, 40], steps=steps)
    assert not said(report(job))


def in_turn(step, little, much):
    return [much if rank == step % 4 else little for rank in range(4)]


def test_lateness_that_rotates(report):
    summary = report(data_parallel(lambda step: in_turn(step, 40, 80)))
    assert said(summary) == [("COMPUTE_STRAGGLER", "rotating", None)]


@pytest.mark.parametrize(("turn_of", "rank"), [(lambda step: step, None), (lambda step: 2, 2)])
def test_uneven_tokens(report, turn_of, rank):
    job = data_parallel(
        lambda step: in_turn(turn_of(step), 40, 80),
        tokens_of=lambda step: in_turn(turn_of(step), 1000, 2000),
    )
    summary = report(job)
    assert said(summary) == [("COMPUTE_STRAGGLER", "uneven_tokens", rank)]
    assert "2,000 tokens" in summary["verdict"]["evidence"]
    assert summary["verdict"]["speedup"] == pytest.approx(82 / 52, rel=0.01)


def test_a_few_more_tokens_do_not_explain_a_slow_card(report):
    job = data_parallel(lambda _: [40, 120, 40, 40], tokens_of=lambda _: [1000, 1120, 1000, 1000])
    assert said(report(job)) == [("COMPUTE_STRAGGLER", None, 1)]


EVEN = [1000] * 4
USUAL = [0.02] * 4


def mixture(tokens_of, ms_per_token=USUAL):
    """Two expert layers. `tokens_of` takes the step and the layer."""
    job = Ranks(4)
    for step in job.steps(4):
        for layer in range(2):
            job.compute(10)
            job.experts(tokens_of(step, layer), ms_per_token)
    return job


@pytest.mark.parametrize(
    ("busiest_of", "rank"),
    [
        (lambda step, layer: 2, 2),
        (lambda step, layer: step, None),
        (lambda step, layer: layer, None),
    ],
    ids=["one rank", "by step", "by layer"],
)
def test_uneven_experts(report, busiest_of, rank):
    summary = report(mixture(lambda *when: in_turn(busiest_of(*when), 600, 2200)))
    assert said(summary) == [("COMPUTE_STRAGGLER", "uneven_experts", rank)]
    assert "2,200 tokens" in summary["verdict"]["evidence"]
    assert "mean of 1,000" in summary["verdict"]["evidence"]
    fixed = report(mixture(lambda *_: EVEN))
    assert not said(fixed)
    assert summary["verdict"]["speedup"] == pytest.approx(
        step_ms(summary) / step_ms(fixed), rel=0.01
    )


@pytest.mark.parametrize("tokens", [EVEN, [960, 1120, 960, 960], [1040, 880, 1040, 1040]])
def test_a_slow_card_is_not_uneven_experts(report, tokens):
    summary = report(mixture(lambda *_: tokens, [0.02, 0.06, 0.02, 0.02]))
    assert said(summary) == [("COMPUTE_STRAGGLER", None, 1)]


@pytest.mark.parametrize(
    ("more_ms", "others"),
    [([8, 32], []), ([8, 400], [("COMPUTE_STRAGGLER", None, 1)])],
    ids=["in proportion", "far beyond"],
)
def test_more_work_on_the_busiest_experts_rank(report, more_ms, others):
    job = Ranks(2)
    for _ in job.steps(4):
        for _ in range(4):
            job.experts([400, 1600], USUAL)
        job.compute(more_ms)
        job.collective(1)
    assert said(report(job)) == [*others, ("COMPUTE_STRAGGLER", "uneven_experts", 1)]


def test_experts_that_are_padded_to_a_capacity_lose_nothing(report):
    tokens = [400, 2800, 400, 400]
    assert not said(report(mixture(lambda *_: tokens, [20 / each for each in tokens])))


def test_experts_are_compared_within_their_group(report):
    job = Ranks(4)
    for _ in job.steps(4):
        job.experts([1000, 1000], USUAL, range(2))
        job.experts([400, 1600], USUAL, range(2, 4))
        job.collective(1)
    summary = report(job)
    assert said(summary) == [("COMPUTE_STRAGGLER", "uneven_experts", 3)]
    assert summary["verdict"]["lost_ms_per_step"] == pytest.approx(12, rel=0.01)


def pipeline(stages_ms, microbatches, metadata="call"):
    """GPipe. A stage takes a third of its time for forward."""
    job = Ranks(len(stages_ms), metadata)
    stages = list(range(len(stages_ms)))
    for _ in job.steps(3):
        for order, share in ((stages, 1 / 3), (stages[::-1], 2 / 3)):
            for _ in range(microbatches):
                for stage, following in zip(order, [*order[1:], None], strict=True):
                    job.compute({stage: stages_ms[stage] * share / microbatches})
                    if following is not None:
                        job.send(stage, following)
    return job


def test_a_pipeline_with_one_microbatch(report):
    summary = report(pipeline([60, 60, 60], 1))
    assert said(summary) == [("PIPELINE_BUBBLE", "few_microbatches", None)]
    fixed = report(pipeline([60, 60, 60], 12))
    assert not said(fixed)
    real = step_ms(summary) / step_ms(fixed)
    assert summary["verdict"]["fix_speedup"] == pytest.approx(real, rel=0.05)


def test_a_pipeline_with_a_heavy_stage(report):
    summary = report(pipeline([20, 140], 8))
    assert said(summary) == [("PIPELINE_BUBBLE", "uneven_stages", 1)]
    real = step_ms(summary) / step_ms(report(pipeline([80, 80], 8)))
    assert summary["verdict"]["speedup"] == pytest.approx(real, rel=0.05)


@pytest.mark.parametrize(("metadata", "ranks"), [(None, [0, 1, 2]), ("call", [0, 1])])
def test_stages_that_cannot_be_put_in_order_are_not_compared(report, metadata, ranks):
    summary = report(pipeline([30, 90, 60], 1, metadata), ranks)
    assert said(summary) == [("COMMUNICATION_BOUND", None, None)]
    assert "pipeline" in summary["verdict"]["evidence"]


def test_counts_that_were_saved_as_text(report):
    job = Ranks(2)
    for _ in job.steps(2):
        job.compute(10)
        job.collective(1, **{"In msg nelems": "1024", "Out msg nelems": "1024"})
    assert report(job)["distributed"]["bytes_per_step"] == 2048


def test_a_group_of_over_thirty_ranks_is_known_from_its_cut_list(report):
    job = Ranks(64)
    for _ in job.steps(2):
        job.compute(10)
        job.collective(1, group=range(0, 64, 2), description="DATA_PARALLEL_GROUP")
    (dimension,) = report(job, ranks=[2])["distributed"]["dimensions"]
    assert (dimension["size"], dimension["parallelism"]) == (32, "data")


@pytest.mark.parametrize(
    "odd", [None, -1, 1e300, 10**30, "", "[1, ..., 9]", "[99]", [[]], {}, True]
)
def test_odd_metadata_loses_no_time(tmp_path, odd):
    job = mixture(lambda *_: EVEN)
    usual_ms = step_ms(whyidle.load(job.save(tmp_path, [0])))
    trace = json.loads((tmp_path / "rank0.json").read_text())
    described = [event["args"] for event in trace["traceEvents"] if "dtype" in event["args"]]
    for args, key in zip(described, [*described[0], "Src Rank"] * 2, strict=False):
        args[key] = odd
    trace["distributedInfo"]["pg_config"] = [odd, {"pg_name": odd, "ranks": odd, "pg_desc": odd}]
    (tmp_path / "rank0.json").write_text(json.dumps(trace))
    assert step_ms(whyidle.load(tmp_path)) == usual_ms
