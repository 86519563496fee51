"""Jobs on many GPUs and nodes, from made-up journals whose true times are known."""

import json

import numpy as np
import pytest
from support.cluster import USUAL_MS, Cluster

from whyidle.pipeline import report_on
from whyidle.render.style import Style
from whyidle.render.text import render_text

STEP_MS = sum(USUAL_MS.values()) + 5


def said(report):
    found = (each for each in report["findings"] if each["severity"] != "info")
    return [(each["kind"], each["cause"], each["ranks"]) for each in found]


def step_ms(report):
    return report["steps"]["time_ms"]["mean"]


@pytest.mark.parametrize("ranks", [2, 8, 40])
def test_a_balanced_job(report_of, ranks):
    report = report_of(Cluster(ranks, jitter=0.04))
    assert not said(report)
    assert [rank["communication_ms"] for rank in report["ranks"]] == pytest.approx([5] * ranks)
    assert [rank["gpu"] for rank in report["ranks"]] == [rank % 8 for rank in range(ranks)]


@pytest.mark.parametrize("ranks", [4, 24])
@pytest.mark.parametrize(
    ("phase", "kind"),
    [
        ("input", "INPUT_STRAGGLER"),
        ("h2d", "H2D_STRAGGLER"),
        ("forward", "COMPUTE_STRAGGLER"),
        ("backward", "COMPUTE_STRAGGLER"),
        ("optimizer", "COMPUTE_STRAGGLER"),
        ("residual", "STRAGGLER"),
    ],
)
def test_the_phase_gives_the_kind_and_the_gain_is_real(report_of, ranks, phase, kind):
    cluster = Cluster(ranks)
    fixed = report_of(cluster)
    cluster.ms[phase][ranks - 1] += 60
    report = report_of(cluster)
    verdict = report["verdict"]
    assert [(its[0], its[2]) for its in said(report)] == [(kind, [ranks - 1])]
    assert f"On host node{(ranks - 1) // 8}, GPU {(ranks - 1) % 8}, {phase}" in verdict["evidence"]
    assert verdict["speedup"] == pytest.approx(step_ms(report) / step_ms(fixed), rel=0.02)
    assert report["ranks"][0]["waiting_ms"] == pytest.approx(60, abs=1)


@pytest.mark.parametrize("slow_nodes", [[1], [0, 2]])
def test_whole_nodes(report_of, slow_nodes):
    cluster, slow = Cluster(24), [rank for rank in range(24) if rank // 8 in slow_nodes]
    cluster.ms["input"][slow] += 50
    report = report_of(cluster)
    assert said(report) == [("INPUT_STRAGGLER", None, slow)]
    assert "whole node" in report["verdict"]["evidence"]


def test_two_ranks_that_are_late_for_different_reasons(report_of):
    cluster = Cluster(8)
    cluster.ms["input"][2] += 100
    cluster.ms["backward"][5] += 60
    report = report_of(cluster)
    assert said(report) == [("INPUT_STRAGGLER", None, [2]), ("COMPUTE_STRAGGLER", None, [5])]
    # Rank 5 then sets the pace.
    assert report["verdict"]["speedup"] == pytest.approx((STEP_MS + 100) / (STEP_MS + 60), rel=0.02)
    assert report["verdict"]["speedup_range"][1] == pytest.approx(2, rel=0.03)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("ranks", [2, 4, 16])
def test_pauses_at_random_blame_no_rank(report_of, ranks, seed):
    cluster = Cluster(ranks, steps=40)
    cluster.ms["residual"][np.random.default_rng(seed).integers(ranks, size=40), range(40)] += 100
    report = report_of(cluster)
    assert said(report) == [("STRAGGLER", "rotating", None)]
    assert report["verdict"]["speedup"] == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize("ranks", [2, 8])
def test_one_ranks_rare_pauses_are_not_lost_in_the_jitter(report_of, ranks):
    cluster = Cluster(ranks, steps=70, jitter=0.25)
    cluster.ms["residual"][1, 15::10] += 300
    assert said(report_of(cluster))[0] == ("STRAGGLER", "user_code", [1])


def test_jitter_with_rare_pauses_on_both_ranks_blames_neither(report_of):
    cluster = Cluster(2, steps=70, jitter=0.25)
    cluster.ms["residual"][1, 15::10] += 300
    cluster.ms["residual"][0, 18::20] += 300
    assert said(report_of(cluster)) == [("STRAGGLER", "rotating", None)]


@pytest.mark.parametrize("ranks", [2, 8])
def test_collecting_garbage_together_gains_what_is_forecast(report_of, ranks):
    cluster = Cluster(ranks, steps=40)
    cluster.collects_garbage = True
    cluster.ms["residual"][np.arange(40) % ranks, range(40)] += 200
    report = report_of(cluster)
    cluster = Cluster(ranks, steps=40)
    cluster.ms["residual"][:, 1::ranks] += 200  # Not in the first step, which is warm-up.
    real = step_ms(report) / step_ms(report_of(cluster))
    assert "in the same step" in report["verdict"]["fix"]
    assert report["verdict"]["fix_speedup"] == pytest.approx(real, rel=0.03)
    assert report["verdict"]["speedup"] == pytest.approx(3, rel=0.05)


def test_a_rank_with_larger_batches(report_of):
    cluster = Cluster(4)
    for values in (cluster.elements, cluster.ms["forward"], cluster.ms["backward"]):
        values[1] *= 2
    report = report_of(cluster)
    assert said(report) == [("COMPUTE_STRAGGLER", "larger_batches", [1])]
    shared_out_ms = STEP_MS + (USUAL_MS["forward"] + USUAL_MS["backward"]) / 4
    assert report["verdict"]["speedup"] == pytest.approx(step_ms(report) / shared_out_ms, rel=0.02)


@pytest.mark.parametrize(
    ("clock_mhz", "reasons", "cause"),
    [(1100, 0x20, "thermal"), (1100, 0x4, "power"), (1100, 0, "slow_clock"), (1980, 0x4, None)],
)
def test_a_throttled_card(report_of, clock_mhz, reasons, cause):
    cluster = Cluster(16)
    cluster.ms["backward"][11] *= 1.8
    cluster.readings[11] = {"sm_clock_mhz": clock_mhz, "clock_reasons": reasons}
    assert said(report_of(cluster)) == [("COMPUTE_STRAGGLER", cause, [11])]


@pytest.mark.parametrize(
    ("ranks", "nvlinks", "mib", "cause", "link"),
    [
        (8, 18, 100, "slow_link", "NVLink of 450 GB/s"),
        (8, 0, 2000, "volume", "PCIe 5.0 x16 of 63.0 GB/s"),
        (16, 18, 20, "slow_link", "the network"),
        (16, 18, 2000, "volume", "the network"),
    ],
)
def test_communication_is_set_against_the_link(report_of, ranks, nvlinks, mib, cause, link):
    cluster = Cluster(ranks)
    cluster.communication_ms, cluster.gradient_mib, cluster.card["nvlinks"] = 80, mib, nvlinks
    report = report_of(cluster)
    assert said(report) == [("COMMUNICATION_BOUND", cause, None)]
    assert link in report["verdict"]["evidence"]
    assert report["verdict"]["where"] == "train.py:40"
    assert report["distributed"]["bytes_per_step"] == mib << 20


def test_cards_bridged_in_pairs_talk_over_pcie(report_of):
    cluster = Cluster(4)
    cluster.communication_ms, cluster.gradient_mib, cluster.card["no_nvlink_to"] = 80, 2000, [2, 3]
    assert "PCIe 5.0 x16" in report_of(cluster)["verdict"]["evidence"]


def test_skew_and_separate_folders_change_nothing(report_of, project):
    cluster = Cluster(24)
    cluster.ms["backward"][11] *= 1.8
    cluster.readings[11] = {"sm_clock_mhz": 1100, "clock_reasons": 0x20}
    together = report_of(cluster)
    cluster.skew_s[:] = 3600, -86400, 7
    cluster.write(lambda node: project.path / f"node{node}")
    result = project.whyidle("report", "--json", "node2", "node0", "node1", "node0")
    skewed = json.loads(result.stdout)
    for report in (skewed, together):  # These are read off a launcher's own clock.
        del report["job"]["id"], report["job"]["started_at"]
    assert skewed == together


def test_a_missing_node_is_stated_and_its_delay_is_not_called_communication(tmp_path):
    cluster = Cluster(16)
    cluster.ms["input"][12] += 100
    cluster.write(lambda node: tmp_path / str(node))
    report = report_on(tmp_path / "0")
    assert (report["verdict"]["kind"], said(report)) == ("INCOMPLETE_DATA", [])
    assert report["distributed"]["missing_ranks"] == list(range(8, 16))
    assert report["ranks"][0]["communication_ms"] is None
    assert "Not measured: ranks 8-15" in render_text(report, Style())


def test_a_damaged_journal_does_not_shift_one_rank_against_the_rest(tmp_path):
    cluster = Cluster(4, steps=200)
    cluster.ms["forward"] *= np.random.default_rng(1).uniform(0.2, 8, 200)  # Alike on all ranks.
    cluster.is_merged = False
    cluster.write(lambda node: tmp_path)
    file = tmp_path / "recordings" / "2.journal"
    data = file.read_bytes()
    cut = len(data) * 3 // 4
    file.write_bytes(data[:cut] + data[cut + 1500 :])
    report = report_on(tmp_path)
    assert not said(report)
    assert 100 < report["distributed"]["compared_steps"] < 160


def test_only_run_folders_are_merged(project):
    Cluster(2).write(lambda node: project.path / "run")
    project.write("{}", name="final_summary.json")
    result = project.whyidle("report", "run", "final_summary.json")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
