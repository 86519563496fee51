"""Profilers' text tables: real ones of CPU jobs, and GPU jobs' whose truth is known."""

import json
import textwrap
from functools import partial

import pytest
from support import profiled_jobs
from support.tables import GEMM, KERNEL, NCCL, Profile, nsys_report

from whyidle.cli import main
from whyidle.errors import UnreadableError
from whyidle.pipeline import report_on


@pytest.fixture
def read(tmp_path):
    def of(*texts):
        paths = [tmp_path / f"{number}.txt" for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        return report_on(*paths)

    return of


def said(summary):
    return " ".join(filter(None, (summary["verdict"]["kind"], summary["verdict"]["cause"])))


def starved():
    profile = Profile().loader(5, 600).model(1000, 350)
    return profile.host("cudaStreamSynchronize", 5, 330).steps(5, 1000)


def busy():
    """The loader takes 40% of the host's time, all of it behind queued kernels."""
    profile = Profile().loader(5, 400).model(1000, 970)
    return profile.host("cudaStreamSynchronize", 5, 560).steps(5, 1000)


# torch's tables.


def test_a_loader_that_the_gpu_cannot_have_hidden(read):
    summary = read(starved().text())
    assert summary["verdict"]["headline"] == "60% of each step waits for data."
    assert summary["verdict"]["speedup"] == pytest.approx(2.5)
    assert "num_workers=4" in summary["verdict"]["fix"]
    assert summary["steps"]["count"] == 5
    assert summary["steps"]["time_ms"] == {"mean": 200, "median": None, "p95": None, "p99": None}
    table = summary["table"]
    assert table["device_us"] == 350_000  # Three rows list it.
    assert [(row["name"], row["time_us"]) for row in table["operators"]] == [("aten::addmm", 350e3)]
    assert [row["name"][:20] for row in table["kernels"]] == [GEMM[:20]]
    assert table["parts_us"]["collective"] is None


def test_neither_a_hidden_loader_nor_a_long_sync_is_a_fault(read):
    summary = read(busy().text())
    assert [finding["kind"] for finding in summary["findings"]] == ["COMPUTE_BOUND"]
    assert "97%" in summary["verdict"]["headline"]


def test_communication_cannot_cost_the_time_that_other_kernels_take(read):
    summary = read(Profile().model(99, 400).gpu(NCCL, 50, 990).steps(5, 1000).text())
    assert summary["verdict"]["headline"] == "up to 60% of each step goes to communication."


def with_reads(count):
    profile = Profile().model(5000, 60).host("aten::_local_scalar_dense", count, 5, 20, 1)
    return profile.host("cudaStreamSynchronize", count, 15).steps(5, 200)


def with_spans(gpu_ms, span_ms):
    profile = Profile().model(50, gpu_ms).gpu("ProfilerStep*", 5, span_ms, is_a_range=True)
    profile.steps(5, 1000).text = partial(profile.text, "self_cuda_time_total", row_limit=3)
    return profile


def with_copies(memory, count=5):
    return Profile().model(1000, 600).gpu(f"Memcpy HtoD ({memory} -> Device)", count, 350)


def without_steps():
    """The row of the sync inside .item() was cut."""
    return Profile().model(1000, 950).host("aten::item", 50, 900, gpu_ms=1)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: Profile().model(5000, 20).steps(5, 130), "LAUNCH_BOUND"),
        (lambda: Profile().model(5000, 20).steps(5, 2000), "LOW_GPU_UTILIZATION"),
        (lambda: Profile().model(50, 500).steps(5, 1000), "MODERATE_GPU_UTILIZATION"),
        (lambda: with_reads(1000), "SYNC_BOUND"),
        (lambda: with_reads(5), "LAUNCH_BOUND"),
        (lambda: with_copies("Pageable").steps(5, 1000), "H2D_BOUND pageable"),
        (lambda: with_copies("Pinned").steps(5, 1000), "INCOMPLETE_DATA"),  # They may overlap.
        (lambda: with_copies("Pageable"), "INCOMPLETE_DATA"),  # They may be of the weights.
        (lambda: Profile().model(99, 200).gpu(NCCL, 50, 750).steps(5, 1000), "COMMUNICATION_BOUND"),
        (lambda: Profile().model(99, 950).gpu(NCCL, 50, 750).steps(5, 1000), "COMPUTE_BOUND"),
        (lambda: Profile().model(99, 500).gpu(NCCL, 50, 450).steps(5, 1000), "INCOMPLETE_DATA"),
        (
            lambda: (
                Profile()
                .model(99, 300)
                .host("Optimizer.step#DeepSpeedCPUAdam.step", 5, 650)
                .steps(5, 1000)
            ),
            "OPTIMIZER_BOUND on_cpu",
        ),
        (lambda: Profile().model(99, 750).steps(5, 1000), "BALANCED"),
        (lambda: Profile().loader(5, 240).model(99, 750).steps(5, 1000), "INCOMPLETE_DATA"),
        # Pageable copies that do not fit beside the kernels were prefetched.
        (lambda: with_copies("Pageable").model(9, 350).steps(5, 1000), "COMPUTE_BOUND"),
        # With no steps, only a loader's row shows that no large wait is missing.
        (lambda: without_steps().loader(50, 20), "COMPUTE_BOUND"),
        (lambda: without_steps(), "INCOMPLETE_DATA"),
        # Start-up, and what is no steady state.
        (lambda: with_copies("Pageable", 900).loader(10, 1), "INCOMPLETE_DATA"),
        (lambda: with_copies("Pageable", 20).loader(10, 1), "H2D_BOUND pageable"),
        (
            lambda: Profile().model(99, 20).loader(1, 900, "_MultiProcessing").steps(1, 999),
            "INCOMPLETE_DATA",
        ),
        (lambda: Profile().model(5000, 20).host("cudaMalloc", 9, 3000), "INCOMPLETE_DATA"),
        (lambda: Profile().model(99, 9).host("cudaFree", 2, 900).steps(5, 999), "INCOMPLETE_DATA"),
        (lambda: Profile().model(200, 20, us_a_launch=9000), "INCOMPLETE_DATA"),
        (lambda: Profile().model(99, 20).loader(2, 900, "_MultiProcessing"), "INCOMPLETE_DATA"),
        (lambda: Profile().model(99, 20).loader(50, 900, "_MultiProcessing"), "INPUT_BOUND"),
        (lambda: Profile().model(50, 300).steps(1, 1000), "INCOMPLETE_DATA"),
        # The host's row of the steps was cut.
        (lambda: with_spans(200, 990), "LOW_GPU_UTILIZATION"),
        (lambda: with_spans(900, 990), "COMPUTE_BOUND"),
        # The host waited for work that is not on record.
        (
            lambda: Profile().model(99, 400).host("cudaMemcpyAsync", 5, 900).steps(5, 1000),
            "INCOMPLETE_DATA",
        ),
        (
            lambda: Profile().model(99, 400).host("cudaGraphLaunch", 5, 1).steps(5, 1000),
            "INCOMPLETE_DATA",
        ),
        (
            lambda: Profile().model(99, 50).host("cudaStreamSynchronize", 5, 900).steps(5, 1000),
            "INCOMPLETE_DATA",
        ),
        (
            lambda: Profile().model(99, 900).host("DataParallel.forward", 5, 9).steps(5, 1000),
            "INCOMPLETE_DATA",
        ),
    ],
)
def test_a_table_says_only_what_its_totals_prove(read, make, expected):
    assert said(read(make().text())) == expected


@pytest.mark.parametrize("sort_by", ["cuda_time_total", "self_cpu_time_total"])
def test_a_range_that_some_versions_add_to_the_foot_is_no_work(read, sort_by):
    profile = Profile().model(50, 450).gpu("ProfilerStep*", 5, 500).steps(5, 1000)
    summary = read(profile.text(sort_by, row_limit=4))
    assert summary["table"]["device_us"] == 950_000
    assert said(summary) == "INCOMPLETE_DATA"
    assert all("ProfilerStep" not in row["name"] for row in summary["table"]["kernels"])


def test_the_legacy_profilers_times_hold_idle_time(read):
    profile = Profile().host("aten::linear", 50, 9, 900, 400, 950).host("aten::mm", 50, 890, 0, 550)
    for event in profile.steps(5, 1000).events:
        event.is_legacy = True
    summary = read(profile.text())
    assert "legacy" in summary["verdict"]["evidence"]
    assert summary["table"]["device_us"] is None


def test_the_longest_events_of_torchs_bottleneck_are_no_share_of_the_job(read):
    profile = Profile()
    for _ in range(15):
        profile.loader(1, 500)
    assert said(read(profile.text(None))) == "INCOMPLETE_DATA"


def wrapped(text, width):
    lines = text.splitlines()
    return "\n".join(line[at : at + width] for line in lines for at in range(0, len(line), width))


def as_markdown(text):
    rows = [line.split("  ") for line in text.splitlines()]
    return "\n".join("| " + " | ".join(filter(None, map(str.strip, row))) + " |" for row in rows)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "".join(f" 3: {line}\n" for line in text.splitlines()),
        lambda text: "".join(f"# {line}\r\n\r\n" for line in text.splitlines()),
        lambda text: "".join(" ".join(line.split()) + "\n" for line in text.splitlines()),
        lambda text: "loss 0.25 took 1.5ms\n" * 3000 + "INFO:root:" + text + "done in 3.0s\n",
        lambda text: text.replace("CUDA", " XPU"),
        lambda text: text.partition("Self CPU time total")[0],
        lambda text: text + starved().text("self_cpu_time_total", row_limit=3),
        as_markdown,
        partial(wrapped, width=80),
        partial(wrapped, width=120),
        partial(wrapped, width=193),  # Within the counts.
        lambda text: "\n".join(textwrap.fill(" ".join(row.split())) for row in text.splitlines()),
    ],
)
def test_a_table_reads_the_same_however_it_was_pasted(read, saved):
    clean = read(starved().text())
    summary = read(saved(starved().text()))
    assert summary["verdict"] == clean["verdict"]
    assert summary["table"]["kernels"] == clean["table"]["kernels"]
    assert summary["table"]["profiles"] == 1


def test_tables_of_one_profile_fill_in_each_others_cut_rows(read):
    by_gpu = starved().text("self_cuda_time_total", row_limit=2)
    assert said(read(by_gpu)) == "INCOMPLETE_DATA"
    assert said(read(by_gpu + starved().text("cpu_time_total", row_limit=3))) == "INPUT_BOUND"


def test_the_last_table_is_judged_or_the_rank_that_waits_for_data(read):
    summary = read(starved().text() + busy().text())
    assert said(summary) == "COMPUTE_BOUND"
    assert "1 other table" in [gap["what"] for gap in summary["not_measured"]]
    assert said(read(starved().text(), busy().text())) == "INPUT_BOUND"
    lines = zip(starved().text().splitlines(), busy().text().splitlines(), strict=True)
    assert said(read("".join(f"0: {one}\n1: {other}\n" for one, other in lines))) == "INPUT_BOUND"


def test_a_table_whose_rows_were_cut_short_is_refused(read):
    lines = starved().text().splitlines()
    with pytest.raises(UnreadableError, match="line 2, but none of its rows"):
        read("\n".join(lines[:3] + [line[:90] for line in lines[3:]]))


def test_reads_are_not_set_against_launches_whose_row_was_cut(read):
    lines = with_reads(200).text(row_limit=-1).splitlines()
    summary = read("\n".join(line for line in lines if "cudaLaunchKernel" not in line))
    assert said(summary) == "MODERATE_GPU_UTILIZATION"


def test_a_list_of_single_events_adds_nothing_to_the_averages(read):
    foot = "Self CPU time total" + starved().text().partition("Self CPU time total")[2]
    events = Profile().loader(1, 120).model(1, 1).text().partition("Self CPU time total")[0]
    summary = read(events + foot + starved().text("self_cuda_time_total", row_limit=2))
    assert summary["table"]["profiles"] == 1
    assert summary["table"]["parts_us"]["input"] is None
    assert "cut_rows" in [gap["id"] for gap in summary["not_measured"]]


def test_a_table_that_was_cut_down_to_the_gpus_columns(read):
    header = "Name  Self CUDA  Self CUDA %  # of Calls\n"
    summary = read(header + "aten::mm  9.000ms  90.00%  5\naten::t  0.000us  0.00%  5\n")
    assert said(summary) == "INCOMPLETE_DATA"
    summary = read(header + "aten::mm  6.000ms  60.00%  5\nforward  9.000ms  90.00%  5\n")
    assert summary["verdict"]["headline"] == "aten::mm leads, with 60% of the GPU's time."


def test_products_in_float32_get_their_own_fix(read):
    for name, is_float32 in (("volta_sgemm_128x64_nn", True), (GEMM, False)):
        summary = read(Profile().model(9, 1).gpu(name, 50, 950).steps(5, 1000).text())
        assert said(summary) == "COMPUTE_BOUND"
        assert ("autocast" in summary["verdict"]["fix"]) == is_float32


def test_a_table_does_not_contradict_readings(read):
    launching = Profile().model(5000, 20).steps(5, 130)
    for profile, util_pct, expected in ((busy(), 20, "LOW_GPU"), (launching, 99, "COMPUTE")):
        readings = "index, utilization.gpu [%]\n" + f"0, {util_pct} %\n" * 30
        assert said(read(readings, profile.text())).startswith(expected)


def test_real_tables_of_torchs_profiler(read):
    options = {"record_shapes": True, "profile_memory": True, "with_flops": True}
    slow = profiled_jobs.profile(0.02, 0, **options)
    for averages in (slow.key_averages(), slow.key_averages(group_by_input_shape=True)):
        summary = read(averages.table(sort_by="cpu_time_total"))
        assert said(summary) == "INPUT_BOUND"
        assert summary["table"]["rows"] == len(averages)
        assert summary["steps"]["count"] == 10
        loading_us = sum(row.cpu_time_total for row in averages if "DataLoader" in row.key)
        assert summary["table"]["parts_us"]["input"] == pytest.approx(loading_us, rel=1e-4)
        assert summary["verdict"]["speedup"] is None  # A GPU may have hidden it.
    summary = read(profiled_jobs.profile(0, 0.01).key_averages().table())
    assert said(summary) == "INCOMPLETE_DATA"
    assert summary["table"]["host_rows"][0]["name"] == "the forward pass"
    assert summary["table"]["device_us"] is None


def test_readings_beside_a_table_show_whether_the_gpu_hid_its_loader(read):
    table = Profile().loader(5, 400).host("aten::mm", 50, 500).steps(5, 1000).text(None)
    for util_pct, expected in ((99, "COMPUTE_BOUND"), (40, "INPUT_BOUND")):
        readings = "index, utilization.gpu [%]\n" + f"0, {util_pct} %\n" * 30
        summary = read(readings + table + f"0, {util_pct} %\n")
        assert said(summary) == expected
        assert summary["gpus"][0]["samples"] == 31


# nsys stats.

CALLS = [("cudaMalloc", 20, 50, 900_000), ("cudaLaunchKernel", 40_000, 8, 300_000)]
WAITS = [("poll", 90, 100_000, 100_000)]


def capture(kernels, calls=CALLS, copies=(), ranges=(), **layout):
    reports = {
        "NVTX Range": ranges,
        "OS Runtime": WAITS,
        "CUDA API": calls,
        "CUDA GPU Kernel": kernels,
        "CUDA GPU MemOps": copies,
    }
    return [nsys_report(title, rows, **layout) for title, rows in reports.items() if rows]


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"layout": "table"},
        {"layout": "csv", "thousands": ""},
        {"layout": "csv", "thousands": "", "point": ","},
        {"thousands": ".", "point": ","},
        {"thousands": "\u202f", "point": ",", "unit": "us"},
        {"thousands": "\xa0", "point": ","},
        {"unit": "ms"},
    ],
)
def test_nsys_stats_in_each_layout_locale_and_unit(read, layout):
    reports = capture([(KERNEL, 40_000, 2, 2)], **layout)
    for summary in (read("".join(reports)), read(*reports[1:])):
        assert said(summary) == "LAUNCH_BOUND"
        assert summary["table"]["device_us"] == pytest.approx(80_000)
        assert summary["table"]["launches"] == 40_000
        assert summary["table"]["wall_us"] is None
        assert summary["table"]["host_rows"][0]["name"] == "cudaMalloc"
        assert summary["table"]["kernels"][0]["name"].endswith("<4, FillFunctor<float>>(int)")


def test_a_csv_that_pandas_saved_with_its_index(read):
    header, *rows = capture([(KERNEL, 40_000, 2, 2)], layout="csv", thousands="")[-1].splitlines()
    summary = read(f",{header}\n0,{rows[0]}\n")
    assert summary["table"]["device_us"] == pytest.approx(80_000)
    assert [gap["id"] for gap in summary["not_measured"]] == ["timeline", "input_wait"]


LONG = [(GEMM, 40_000, 100, 100)]
SHORT = [(KERNEL, 40_000, 10, 10)]
UPLOAD = "[CUDA memcpy Host-to-Device]"
STEPS = [(":step", 100, 200_000, 200_000)]


@pytest.mark.parametrize(
    ("reports", "expected"),
    [
        (
            capture(LONG, [*CALLS, ("cudaStreamSynchronize", 100, 35_000, 35_000)]),
            "INCOMPLETE_DATA",
        ),
        (capture([(KERNEL, 3, 2, 2)], [("cudaLaunchKernel", 3, 9, 90_000)]), "INCOMPLETE_DATA"),
        (capture([*LONG, (NCCL, 400, 50_000, 50_000)]), "COMMUNICATION_BOUND"),
        (capture([*LONG, (NCCL, 400, 50, 20_000_000)]), "INCOMPLETE_DATA"),  # The first call.
        (capture(LONG, copies=[(UPLOAD, 400, 50_000, 50_000)]), "H2D_BOUND"),
        (capture(LONG, copies=[(UPLOAD, 400, 5, 20_000_000)]), "INCOMPLETE_DATA"),
        (capture([(KERNEL, 30, 9, 9)], CALLS[:1], [(UPLOAD, 60, 99, 99)]), "INCOMPLETE_DATA"),
        (capture(SHORT), "LAUNCH_BOUND"),
        (capture(SHORT, [*CALLS, ("cudaStreamSynchronize", 99, 2000, 2000)]), "INCOMPLETE_DATA"),
        (capture(LONG, ranges=STEPS), "LOW_GPU_UTILIZATION"),
        (capture(LONG, ranges=[*STEPS, (":data_loading", 100, 150_000, 150_000)]), "INPUT_BOUND"),
        (
            capture([(KERNEL, 40_000, 2, 2)], [*CALLS, ("cudaGraphLaunch", 9, 9, 9)]),
            "INCOMPLETE_DATA",
        ),
        (capture(LONG, calls=()), "INCOMPLETE_DATA"),
        (capture(()), "INCOMPLETE_DATA"),
        (capture((), calls=()), "INCOMPLETE_DATA"),
    ],
)
def test_nsys_stats_say_only_what_recurs(read, reports, expected):
    assert said(read("".join(reports))) == expected


def test_older_nsys_with_rows_left_out_and_one_garbled(read):
    summary = read(
        "CUDA Kernel Statistics (nanoseconds)\n\n"
        "Time(%)  Total Time  Instances  Average  Minimum  Maximum  Name\n"
        "   60.0     6000000         20  300000.0  290000   310000  relu(float*, int)\n"
        "   20.0     2000000         20     999.0   90000   110000  add(float*, int)\n"
    )
    assert summary["table"]["device_us"] == pytest.approx(10_000)
    assert summary["table"]["kernels"] == [
        {"name": "relu(float*, int)", "count": 20, "time_us": 6e3}
    ]
    assert "1 garbled row" in [gap["what"] for gap in summary["not_measured"]]


# Lightning.


def simple_report(stage, total_s, *rows):
    """In the layout of 1.1 to 1.5."""
    lines = [
        f"{name:<30}\t|  {s / calls:.5}\t|{calls}\t|  {s:.5}\t|  1.0\t|" for name, calls, s in rows
    ]
    return (
        f"{stage} Profiler Report\n\n"
        "Action\t|  Mean duration (s)\t|Num calls\t|  Total time (s)\t|  Percentage %\t|\n"
        f"Total\t|  -\t|_\t|  {total_s:.5}\t|  100 %\t|\n" + "\n".join(lines) + "\n"
    )


def test_lightnings_nested_rows_and_set_up_are_not_counted(read):
    rows = [("run_training_epoch", 2, 1e4), ("run_training_batch", 100, 5e3)]
    rows += [("get_train_batch", 102, 4e3), ("fetch_next_train_batch", 102, 3.9e3)]
    fit = simple_report("FIT", 9e4, *rows)
    summary = read(fit + simple_report("TEST", 9.9e4, *rows, ("test_step", 10, 5.0)))
    assert summary["verdict"]["headline"] == "up to 40% of the training time waits for data."
    assert summary["steps"]["time_ms"]["mean"] == 100_000


def test_a_hook_that_may_wait_for_the_gpu_is_named_but_not_blamed(read):
    hook = "[Callback]TQDMProgressBar.on_train_batch_end"
    rows = [("run_training_epoch", 2, 100.0), (hook, 100, 70.0), ("run_training_batch", 100, 29.0)]
    summary = read(simple_report("FIT", 101.0, *rows))
    assert said(summary) == "INCOMPLETE_DATA"
    assert summary["verdict"]["headline"] == f"{hook} takes 70% of the training time."
    assert [gap["id"] for gap in summary["not_measured"]] == ["timeline", "input_wait"]


@pytest.mark.parametrize(("scale", "expected"), [(1, "INCOMPLETE_DATA"), (100, "RESIDUAL_HEAVY")])
def test_the_first_validation_batch_starts_the_gpu_up(read, scale, expected):
    actions = {"validation_step": 3, "training_step": 0.5, "backward": 1}
    report = "".join(
        f"Profile stats for: [Strategy]DDPStrategy.{name} rank: 0\n"
        f"   900 function calls (800 primitive calls) in {scale * time_s:.3f} seconds\n"
        for name, time_s in actions.items()
    )
    summary = read(report)
    assert summary["verdict"]["kind"] == expected
    assert summary["table"]["parts_us"]["validation"] == scale * 3e6


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("profiler", "fault", "expected"),
    [
        ("SimpleProfiler", {"load_s": 0.03}, "INPUT_BOUND"),
        ("SimpleProfiler", {"validate_s": 0.1}, "RESIDUAL_HEAVY validation"),
        ("SimpleProfiler", {"save_s": 0.4}, "RESIDUAL_HEAVY checkpoint"),
        ("SimpleProfiler", {"model_s": 0.03}, "INCOMPLETE_DATA"),
        ("AdvancedProfiler", {"load_s": 0.03}, "INPUT_BOUND"),
        ("AdvancedProfiler", {"model_s": 0.03}, "INCOMPLETE_DATA"),
        ("PyTorchProfiler", {"load_s": 0.03}, "INPUT_BOUND"),
        ("PyTorchProfiler", {"model_s": 0.03}, "INCOMPLETE_DATA"),
    ],
)
def test_real_reports_of_lightning(read, tmp_path, profiler, fault, expected):
    assert said(read(profiled_jobs.lightning_report(tmp_path, profiler, **fault))) == expected


# Every output.


def test_every_output_of_a_table(tmp_path, capsys):
    def printed(*arguments):
        assert main([*map(str, arguments)]) == 0
        return capsys.readouterr().out

    before, after, stored, page = (tmp_path / name for name in ("a", "b", "c.json", "d.html"))
    before.write_text(starved().gpu("void <script>alert(1)</script>", 5, 9).text())
    after.write_text(Profile().model(1000, 350).steps(5, 400).text())
    text = printed("report", before, "--html", page)
    assert len(text.splitlines()) <= 23
    assert "97% ampere_bf16_s16816gemm" in text
    assert "&lt;script&gt;alert(1)" in page.read_text()
    assert "<script>alert" not in page.read_text()
    assert "**INPUT-BOUND**" in printed("report", before, "--markdown")
    stored.write_text(printed("report", before, "--json"))
    assert printed("report", stored) == text
    comparison = json.loads(printed("compare", stored, after, "--json"))
    assert (comparison["verdict"], comparison["speedup"]) == ("IMPROVEMENT", pytest.approx(2.5))
