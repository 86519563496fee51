"""The inside of a model from traces: made-up ones whose truth is known, and the corpus's."""

import pytest
from support.corpus import CORPUS, needs_the_corpus
from support.traces import AUTOGRAD, MAIN, Job

from whyidle.analysis.model import from_trace
from whyidle.analysis.traces import excerpt
from whyidle.model.operators import Operator, OperatorKind, Scope, Stage
from whyidle.pipeline import diagnose_paths, report_on

MM = ([512, 1024], [1024, 2048])
MM_FLOPS = 2 * 512 * 1024 * 2048


@pytest.fixture
def diagnose(tmp_path):
    def of(*jobs):
        return diagnose_paths(*(job.save(tmp_path / f"{i}.json") for i, job in enumerate(jobs)))

    return of


def multiply(job, us=100, shapes=MM, kernel="ampere_s16816gemm", **options):
    with (
        job.operator("aten::matmul", *shapes, **options),
        job.operator("aten::mm", *shapes, **options),
    ):
        job.launch(us, kernel)


def node(job, number, made_by=1):
    return job.operator("MmBackward0", number=number, made_by=made_by)


def two_blocks(steps=3, **options):
    """Each step has a product of 100 us in the first block and 300 in the second, and backward."""
    job = Job(**options)
    for step in job.steps(steps):
        with job.python("train.py(9): main"), job.python("nn.Module: Net_0"):
            for block, us in enumerate((100, 300)):
                with job.python(f"nn.Module: Block_{block}"), job.python("timm/vit.py(4): forward"):
                    multiply(job, us, number=2 * step + block)
        job.thread = AUTOGRAD
        for block, us in ((1, 300), (0, 100)):
            with node(job, 2 * step + block):
                multiply(job, us)
                multiply(job, us)
        job.thread = MAIN
        job.sync()
    return job


def times_us(diagnosis):
    scopes = diagnosis.facts.model.profile.scopes
    return {(each.scope.module, each.stage.value): round(1000 * each.ms) for each in scopes}


def test_kernels_are_charged_to_the_modules_that_launched_them(diagnose):
    diagnosis = diagnose(two_blocks())
    assert times_us(diagnosis) == {
        ("Net.Block.0", "forward"): 100,
        ("Net.Block.1", "forward"): 300,
        ("Net.Block.1", "backward"): 600,
        ("Net.Block.0", "backward"): 200,
    }
    scopes = {each.scope[1:4] for each in diagnosis.facts.model.profile.operators}
    assert scopes == {("Block", "train.py:9", "timm/vit.py:4")}
    model = diagnosis.report["model"]
    trace = diagnosis.report["trace"]
    assert (model["flops_per_step"], trace["flops"]) == (6 * MM_FLOPS, 18 * MM_FLOPS)
    assert model["tflops_per_s"] == pytest.approx(trace["flops"] / trace["span_us"] / 1e6, rel=1e-4)
    assert model["mfu_pct"] == pytest.approx(100 * model["tflops_per_s"] / 312, rel=1e-4)


def test_the_traces_flops_are_of_all_ranks_and_a_steps_of_one(diagnose):
    summary = diagnose(*(two_blocks(rank=rank, world_size=2) for rank in range(2))).report
    assert summary["trace"]["flops"] == 36 * MM_FLOPS
    assert summary["model"]["flops_per_step"] == 6 * MM_FLOPS


@pytest.mark.parametrize("marked", [True, False])
def test_an_excerpt_stands_for_a_long_trace_whose_shapes_change(diagnose, monkeypatch, marked):
    monkeypatch.setattr(excerpt, "ENOUGH_EVENTS", 8)
    monkeypatch.setattr(excerpt, "MOST_EVENTS", 8)
    job = Job()
    for step in job.steps(20, marked):
        multiply(job, 100 * (step + 1), ([512 * (step + 1), 1024], MM[1]))
        job.sync()
    diagnosis = diagnose(job)
    model = diagnosis.facts.model
    step_count = 20 if marked else 1
    assert len(model.profile.operators) < 6
    assert diagnosis.report["trace"]["flops"] == 210 * MM_FLOPS
    assert model.flops_per_step == pytest.approx(210 * MM_FLOPS / step_count)
    assert model.model_ms == pytest.approx(21 / step_count)


def test_threads_that_repeat_each_others_sequence_numbers_are_kept_apart(diagnose):
    job = Job()
    for _ in job.steps(1):
        for thread, name, numbers in ((MAIN, "Student", (7, 8)), (43, "Teacher", (7,))):
            job.thread = thread
            with job.python(f"nn.Module: {name}_0"):
                for number in numbers:
                    multiply(job, number=number)
        job.thread = AUTOGRAD
        for number in (8, 7):
            with node(job, number):
                multiply(job)
        job.thread = MAIN
        job.sync()
    assert times_us(diagnose(job))["Student", "backward"] == 200


def test_a_graphs_kernels_have_time_and_no_flops(diagnose):
    job = Job()
    for _ in job.steps(3):
        multiply(job)
        job.launch(200, "sm90_xmma_gemm", "flash_fwd_kernel", "triton_poi_fused_convolution_3")
        job.launch(50, "ncclDevKernel_AllReduce")
        job.sync()
    diagnosis = diagnose(job)
    operators = diagnosis.facts.model.profile.operators
    assert {(each.name, each.kind.value, each.flops is None) for each in operators} == {
        ("aten::mm", "matmul", False),
        ("sm90_xmma_gemm", "matmul", True),
        ("flash_fwd_kernel", "attention", True),
        ("triton_poi_fused_convolution_3", "fused", False),
    }
    assert diagnosis.facts.model.model_ms == pytest.approx(0.7)
    assert diagnosis.report["trace"]["flops"] is None
    assert diagnosis.report["model"]["mfu_pct"] is None


def test_a_trace_with_no_shapes_still_has_times(diagnose):
    job = Job()
    for _ in job.steps(3):
        job.model(30)
        job.sync()
    summary = diagnose(job).report
    assert (summary["trace"]["flops"], summary["model"]["flops_per_step"]) == (None, None)
    assert sum(each["time_pct"] for each in summary["model"]["operators"]) > 95


def test_a_trace_of_the_cpu_has_its_operators_own_time_and_not_the_loaders(diagnose):
    job = Job()
    for _ in job.steps(3):
        with job.inside("data loading"), job.operator("aten::exp", [64]):
            job.spend(5000)
        with job.operator("aten::matmul", *MM), job.operator("aten::mm", *MM):
            job.spend(996)
    assert diagnose(job).facts.model is None  # They may only have launched the card's kernels.
    job.header.clear()
    diagnosis = diagnose(job)
    assert times_us(diagnosis) == {(None, "forward"): 1000}
    assert diagnosis.report["trace"]["flops"] == 3 * MM_FLOPS
    assert diagnosis.report["model"]["mfu_pct"] is None


@pytest.mark.parametrize(("kernel", "peak"), [("sm80_xmma_gemm_tf32f32", 156), ("sgemm", 19.5)])
def test_the_kernels_names_tell_whether_float32_is_tf32(diagnose, kernel, peak):
    job = Job()
    for _ in job.steps(3):
        multiply(job, 1000, kernel=kernel, dtype="float")
        job.sync()
    assert diagnose(job).report["model"]["peak_tflops_per_s"] == peak


ODD = [
    None,
    "x",
    1e300,
    -3,
    2**70,
    {},
    [[-1, 2], [2, 2]],
    [[2**62, 2**62]] * 2,
    [["s0", 4]],
    [[[]]],
]


def test_odd_values_cost_no_event(diagnose):
    job = Job()
    keys = ("Input Dims", "Input type", "Concrete Inputs", "Sequence number", "Fwd thread id")
    for _ in job.steps(2):
        for value in ODD:
            for key in keys:
                with job.inside("aten::mm", **{"Input Dims": MM, key: value}):
                    job.launch(10)
        job.sync()
    diagnosis = diagnose(job)
    assert sum(each.calls for each in diagnosis.facts.model.profile.operators) == 50
    assert not [gap for gap in diagnosis.report["not_measured"] if "damaged" in gap["what"]]


def test_sizes_that_were_saved_again_with_a_point_still_count(diagnose):
    job = Job()
    for _ in job.steps(2):
        multiply(job, shapes=[list(map(float, shape)) for shape in MM])
    assert diagnose(job).report["trace"]["flops"] == 2 * MM_FLOPS


def test_ranges_that_never_end_do_not_exhaust_the_stack(diagnose):
    job = Job()
    for number in range(1200):
        multiply(job, 10, number=number)
    for event in job.events:
        if event["name"] == "aten::matmul":
            event["dur"] = 1e6 - 2 * (event["ts"] - 1e6)
    assert diagnose(job).report["trace"]["kernels"] == 1200


def test_a_runs_lines_keep_their_time_and_split_it_as_the_kernels_do():
    def operator(name, where, ms):
        kind = OperatorKind.ELEMENTWISE
        return Operator(name, kind, (), Scope(where=where), Stage.FORWARD, (), None, 0, 1, 0, 0, ms)

    own = [("exp", "a:1", 4), ("mul", "a:1", 4), ("exp", "a:2", 1), ("sin", "a:2", 2)]
    traced = [("exp", None, 3), ("mul", None, 1), ("exp", None, 3)]
    retimed = from_trace._retimed(*([operator(*each) for each in side] for side in (own, traced)))
    assert [each.ms for each in retimed] == [6, 2, 1, 2]


@needs_the_corpus
@pytest.mark.parametrize(
    ("name", "gflop", "mfu_pct"),
    [
        ("timesformer-healthy-h100", 8977.1, 5.67),
        ("bert-small-batch1-h100", 8.192, 0.212),
        ("ddp-resnet-comm-mi300x", 421.2, ...),
        ("transformer-batch512-cold-a100", 342.7, ...),
        ("resnet-healthy-v100", None, None),  # It has no shapes.
        ("resnet50-workers4-v100", None, None),  # Only its last layer can be counted.
    ],
)
def test_the_corpus(name, gflop, mfu_pct):
    summary = report_on(CORPUS / "traces" / name / "trace.json.gz")
    assert summary["trace"]["flops"] == (gflop and pytest.approx(gflop * 1e9, rel=0.01))
    if mfu_pct is not ...:
        assert summary["model"]["mfu_pct"] == (mfu_pct and pytest.approx(mfu_pct, rel=0.01))
    assert summary["model"]["operators"]
    if name.startswith("timesformer"):
        assert summary["model"]["modules"][0]["type"] == "TimesformerSelfAttention"
