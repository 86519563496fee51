"""What the terminal, the metrics, the page, `compare` and a bundle say of the inside of a model."""

import copy
import json

import pytest
from support.jobs import ROOT
from support.model_summaries import gpt, model_with, part

from whyidle.compare.verdict import compare
from whyidle.export.redact import redacted
from whyidle.model.charts import Charts
from whyidle.pipeline import diagnose_run
from whyidle.readers.run.folder import read_run
from whyidle.render.comparison import render_comparison, render_comparison_as_markdown
from whyidle.render.html.model_tables import tree_rows
from whyidle.render.html.pages import render_comparison_as_html, render_html
from whyidle.render.html.roofline import roofline
from whyidle.render.machine_readable import flat_metrics
from whyidle.render.model import modules_text, speed_text
from whyidle.render.prometheus import render_prometheus
from whyidle.render.style import WIDTH, Style
from whyidle.render.text import SCREEN_LINES, render_text

RECORDED = ROOT / "tests/recorded/format-1"


@pytest.fixture(scope="module")
def recorded():
    return diagnose_run(read_run(RECORDED)).report


def test_the_terminal_and_the_metrics_have_the_figures(recorded):
    report = {**recorded, "model": gpt()}
    text = render_text(report, Style(), with_findings=False)
    assert "Model: 9 TFLOP a step, 90.0 TFLOP/s, MFU 9.1% of 989 in bfloat16\n" in text
    assert "Modules: blocks.*.attn 55%, blocks.*.mlp.up 10% of the step\n" in text
    assert "Padding: 40% of the tokens; 98,304 real tokens/s\n" in text
    assert "activations 20.0 GiB" in text and "56 should fit (now 16)" in text
    lines = render_text(report, Style()).splitlines()
    assert len(lines) <= SCREEN_LINES and max(map(len, lines)) <= WIDTH
    assert any(line.startswith("Model: ") for line in lines)
    assert flat_metrics(report)["whyidle/model/mfu_pct"] == 9.1
    assert 'per_second{basis="counted",run="r"' in render_prometheus(report, "r")


def test_what_is_unknown_is_left_out(recorded):
    blank = {**recorded, "model": model_with()}
    absent = {**recorded, "model": None}
    assert render_text(blank, Style()) == render_text(absent, Style())
    assert render_prometheus(blank, "r") == render_prometheus(absent, "r")
    assert render_html(blank, Charts()).split() == render_html(absent, Charts()).split()
    on_a_cpu = model_with(flops_per_step=2.5e9, tflops_per_s=0.05, flops_basis="at_least")
    assert speed_text(on_a_cpu, recorded) == "at least 2.5 GFLOP a step, 50 GFLOP/s"
    from_a_log = model_with(mfu_pct=31.0, flops_basis="estimated")
    assert speed_text(from_a_log, recorded) == "estimated MFU 31%"
    trace = {"judged_device": 0, "devices": [{"span_us": 1000, "steady_us": 85}]}
    stepless = {"job": {"name": None}, "steps": {"count": 0}, "trace": trace}
    assert speed_text(on_a_cpu, stepless).startswith("at least 50 GFLOP/s, over the whole trace")


@pytest.mark.parametrize(
    ("names", "text"),
    [
        (["Sequential.0", "Sequential.2"], "Sequential.0 30%, Sequential.2 30%"),
        (["Actor.head", "Critic.head"], "Actor.head 30%, Critic.head 30%"),
        (["Bert.bert.encoder.layer.*.attention.output.dense"], "attention.output.dense 30%"),
    ],
)
def test_a_modules_name_stays_short_and_distinct(names, text):
    assert modules_text([part(name, 30) for name in names]) == f"{text} of the step"


def test_the_tree_sums_and_a_point_on_a_roof_lies_on_it():
    (root,) = tree_rows(gpt()["modules"])
    blocks, own = root.children
    assert (root.costs.time_pct, root.costs.flops, root.costs.bound) == (78, "9 TFLOP", "memory")
    assert (blocks.label, blocks.costs.time_pct, own.costs.time_pct) == ("blocks.*", 76, 2)
    streaming = part("aten::mv", 1, flops=3.35e9, moved_bytes=3.35e9)
    at_the_peak = part("aten::mm", 1, flops=989.4e9, moved_bytes=1e8)
    chart = roofline({**gpt(), "operators": [streaming, at_the_peak]})
    low, high = chart.points
    roofs = chart.roofs
    slope = (roofs.peak_y - roofs.start_y) / (roofs.ridge_x - roofs.start_x)
    assert low.y == pytest.approx(roofs.start_y + slope * (low.x - roofs.start_x))
    assert high.y == pytest.approx(roofs.peak_y)
    assert roofline({**gpt(), "peak_bytes_per_s": None}).roofs is None


def with_times(report, modules_ms, input_ms=5, batch=8, compile_s=None):
    """Return a run whose step is these modules, some input, and 10 ms of optimizer."""
    model_ms = sum(modules_ms.values())
    step_ms = model_ms + input_ms + 10
    report = copy.deepcopy(report)
    report["steps"].update(
        time_ms=dict.fromkeys(report["steps"]["time_ms"], step_ms),
        phases_ms={"input": input_ms, "forward": model_ms, "optimizer": 10},
        samples_per_s=1000 * batch / step_ms,
    )
    report["progress"]["stretches_ms"] = [step_ms + index % 2 / 10 for index in range(12)]
    report["stages_s"]["compile"] = compile_s
    modules = []
    for name, ms in modules_ms.items():
        name, _, kind = name.partition(" ")
        modules.append(
            part(name, ms, step_ms, type=kind, where="net.py:3", count=1 + 2 * ("*" in name))
        )
    report["model"] = model_with(modules=modules, tflops_per_s=1000 / step_ms)
    return report


NET = {"N.layers.*.attn": 30, "N.layers.*.up": 15, "N.layers.*.down": 15, "N.head": 20, "N": 5}
ONE_LAYER = {"N.layers.0.attn": 10, "N.layers.0.up": 5, "N.layers.0.down": 5, "N.head": 20, "N": 5}
ONE_APART = {"N.layers.1.attn": 70, "N.layers.0.attn": 10, "N.layers.2.attn": 10}
LIST = {"N.net.0 Linear": 20, "N.net.1 Linear": 20, "N.head": 40}
MERGED_LIST = {"N.net.*(Linear) Linear": 45, "N.net.*(ReLU) ReLU": 9, "N.head": 40}


@pytest.mark.parametrize(
    ("before", "after", "names"),
    [
        (NET, {**NET, "N.layers.*.attn": 80, "N.head": 23}, ["N.layers.*.attn"]),
        (NET, {**NET, "N": 50}, ["N"]),
        (NET, {**NET, "N.extra.a": 20, "N.extra.b": 20}, ["N.extra"]),
        ({**NET, "N.old": 90}, {**NET, "N.new": 30}, ["N.old", "N.new"]),
        (NET, ONE_LAYER, ["N.layers.*.attn", "N.layers.*.up", "N.layers.*.down"]),
        ({"N.layers.*.attn": 30, "N.head": 40}, {**ONE_APART, "N.head": 40}, ["N.layers.1.attn"]),
        (MERGED_LIST, {**MERGED_LIST, "N.net.*(ReLU) ReLU": 60}, ["N.net.*(ReLU)"]),
        ({"A.x": 40, "A.y": 40}, {"B.x": 40, "B.y": 10}, ["B.y"]),
        (LIST, {**LIST, "N.net.1 Linear": 60}, ["N.net.1"]),
        (
            LIST,
            {"N.net.0 Linear": 20, "N.net.1 Norm": 50, "N.net.2 Linear": 20, "N.head": 40},
            ["N.net.1"],
        ),
        (
            {**{f"N.layers.*.{name}": 8 for name in "abcdef"}, "N.head": 30},
            {**{f"N.layers.*.{name}": 16 for name in "abcdef"}, "N.head": 30},
            ["N.layers.*"],
        ),
        (NET, {**NET, "N.layers.*.attn": 50, "N.head": 1}, []),  # The step is as it was.
        (NET, {"N": 40}, []),  # A trace of compiled code.
    ],
)
def test_compare_names_the_module(recorded, before, after, names):
    comparison = compare([with_times(recorded, before)], [with_times(recorded, after)], None)
    assert [module["name"] for module in comparison["modules"]] == names


def test_compare_blames_no_module_for_noise_or_for_other_work(recorded):
    before = with_times(recorded, NET)
    slower = {**NET, "N.layers.*.attn": 80}
    noisy_sample = with_times(recorded, NET, input_ms=60)
    noisy_sample["model"] = with_times(recorded, slower)["model"]
    busier_machine = with_times(recorded, {name: 1.5 * ms for name, ms in NET.items()}, 12)
    larger_batch = with_times(recorded, slower, batch=32)
    compiled = with_times(recorded, slower, compile_s=9.0)
    older = {**with_times(recorded, slower), "model": None}
    for after in (noisy_sample, busier_machine, larger_batch, compiled, older):
        comparison = compare([before], [after], None)
        assert comparison["verdict"] in ("REGRESSION", "IMPROVEMENT") and not comparison["modules"]


def test_every_form_of_a_comparison_has_the_module_and_the_speed(recorded):
    after = with_times(recorded, {**NET, "N.<b>": 100})
    after["model"]["flops_basis"] = "at_least"
    comparison = compare([with_times(recorded, NET)], [after], None)
    text = render_comparison(comparison, Style())
    assert "Module: N.<b> (net.py:3) was added, and takes 100 ms a step." in text
    assert "10.0 TFLOP/s  at least 5.0 TFLOP/s" in text
    assert "N.&#60;b&#62; (net.py:3) was added" in render_comparison_as_markdown(comparison)
    assert "N.&lt;b&gt; (net.py:3) was added" in render_comparison_as_html(comparison, [])


def test_a_bundle_keeps_the_models_figures_and_hides_its_files(recorded):
    run = read_run(RECORDED)
    notes = {"optimizer_setup": [{"where": "Jane Doe/cell:4"}]}
    run.processes[0].notes = lambda name: notes.get(name, [])
    report = copy.deepcopy({**recorded, "model": gpt()})
    report["model"]["operators"][0]["where"] = "Jane Doe/traced.py:9"
    report["verdict"]["evidence"] = "Jane Doe/cell:4 reaches 9 TFLOP/s"
    clean = redacted(report, run)
    assert clean["model"]["memory"] == report["model"]["memory"]
    assert clean["model"]["modules"][0]["where"].endswith(".py:21")
    assert "Jane" not in json.dumps(clean) and "gpt.py" not in json.dumps(clean)
