"""Jobs with several process groups, from made-up journals whose true times are known."""

import pytest
from support.mesh import LAYERS, Mesh

from whyidle.render.style import Style
from whyidle.render.text import render_text
from whyidle.report.throughput import rate_per_s


def said(report):
    found = (each for each in report["findings"] if each["severity"] != "info")
    return [(each["kind"], each["cause"], each["ranks"]) for each in found]


def speedup(slow, fixed):
    return slow["steps"]["time_ms"]["mean"] / fixed["steps"]["time_ms"]["mean"]


@pytest.mark.parametrize("names", [("dp", "tp"), (None, None)])
def test_each_dimension_has_its_time_bytes_and_bandwidth(report_of, names):
    report = report_of(Mesh(replicas=2, shards=8, names=names))
    assert not said(report)
    data, tensor = report["distributed"]["dimensions"]
    assert data == {
        "name": names[0],
        "parallelism": "data",
        "size": 2,
        "collectives_per_step": 1,
        "bytes_per_step": 100 << 20,
        "communication_ms": pytest.approx(5, rel=0.01),
        "bus_bytes_per_s": pytest.approx((100 << 20) / 0.005, rel=0.01),
        "link": "the network",
    }
    assert (tensor["parallelism"], tensor["size"], tensor["link"]) == ("tensor", 8, "NVLink")
    assert tensor["bus_bytes_per_s"] == pytest.approx(2 * 7 / 8 * (32 << 20) / 0.001, rel=0.01)
    assert " x8 4.0 ms, 128 MiB, 58.7 GB/s" in " ".join(render_text(report, Style()).split())
    assert rate_per_s(report, "sample") == 2 * report["steps"]["samples_per_s"]


@pytest.mark.parametrize(("phase", "kind"), [("input", "INPUT"), ("forward", "COMPUTE")])
def test_a_late_rank_s_partners_are_victims(report_of, phase, kind):
    mesh = Mesh(replicas=3, shards=4)
    fixed = report_of(mesh)
    mesh.ms[phase][6] += 60
    report = report_of(mesh)
    assert said(report) == [(f"{kind}_STRAGGLER", None, [6])]
    assert "holds up ranks 4-5, 7 in its tensor-parallel group" in report["verdict"]["evidence"]
    assert report["verdict"]["speedup"] == pytest.approx(speedup(report, fixed), rel=0.03)
    communication_ms = [rank["communication_ms"] for rank in report["ranks"]]
    assert communication_ms == pytest.approx([5 + LAYERS] * 12, rel=0.01)


def test_one_slow_group_is_not_hidden_by_the_quick_ones(report_of):
    mesh = Mesh(replicas=4, shards=2)
    fixed = report_of(mesh)
    mesh.tensor_ms[5] = 20
    report = report_of(mesh)
    assert said(report) == [("COMMUNICATION_BOUND", "slow_link", None)]
    verdict = report["verdict"]
    assert 'the tensor-parallel group "tp" (ranks 4-5)' in verdict["evidence"]
    assert verdict["speedup"] == pytest.approx(speedup(report, fixed), rel=0.03)
    waiting_ms = [rank["waiting_ms"] for rank in report["ranks"]]
    assert waiting_ms == pytest.approx([76] * 4 + [0] * 2 + [76] * 2, abs=2)


@pytest.mark.parametrize("names", [("dp", "tp"), (None, None)])
@pytest.mark.parametrize(
    ("per_node", "mib", "cause", "advice"),
    [
        (2, 512, "spans_nodes", "inside one node"),
        (4, 2048, "volume", "Lower the tensor-parallel degree"),
        (4, 2, "volume", "Lower the tensor-parallel degree"),
        (4, 32, "slow_link", "nccl-tests"),
    ],
)
def test_advice_fits_tensor_parallelism(report_of, names, per_node, mib, cause, advice):
    mesh = Mesh(replicas=2, shards=4, names=names, per_node=per_node)
    mesh.tensor_ms[:], mesh.tensor_mib = 15, mib
    report = report_of(mesh)
    assert said(report) == [("COMMUNICATION_BOUND", cause, None)]
    verdict = report["verdict"]
    assert verdict["where"] == "model.py:12"
    assert advice in verdict["fix"] and "no_sync" not in verdict["fix"]


def test_the_data_dimension_keeps_its_own_advice(report_of):
    mesh = Mesh(replicas=2, shards=8)
    mesh.data_ms[:], mesh.gradient_mib = 80, 2000
    verdict = report_of(mesh)["verdict"]
    assert (verdict["cause"], verdict["where"]) == ("volume", "train.py:40")
    assert 'data-parallel group "dp"' in verdict["evidence"] and "no_sync" in verdict["fix"]


def test_a_slow_stage_is_no_straggler_and_waiting_for_it_is_no_communication(report_of):
    mesh = Mesh(stages=2, replicas=2, shards=2)
    mesh.ms["backward"][4:] += 100
    report = report_of(mesh)
    assert {kind for kind, *_ in said(report)} == {"PIPELINE_BUBBLE"}
    assert [each["name"] for each in report["distributed"]["dimensions"]] == ["dp", "tp"]
    assert report["distributed"]["data_replicas"] == 2


@pytest.mark.parametrize("late", [1, 6])
def test_the_replicas_of_one_stage_are_compared(report_of, late):
    mesh = Mesh(stages=2, replicas=2, shards=2)
    fixed = report_of(mesh)
    mesh.ms["backward"][late] += 60
    report = report_of(mesh)
    (found,) = (each for each in report["findings"] if each["kind"].endswith("STRAGGLER"))
    assert (found["kind"], found["ranks"]) == ("COMPUTE_STRAGGLER", [late])
    assert found["speedup"] == pytest.approx(speedup(report, fixed), rel=0.03)
