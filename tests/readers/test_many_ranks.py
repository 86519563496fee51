"""Ranks that are too many or too long to hold are thinned, and give the same report."""

import numpy as np
import pytest
from support.cluster import Cluster
from support.growing import GrowingRun

from whyidle import journal
from whyidle.analysis import alike_marks
from whyidle.analysis.ranks import digest
from whyidle.analysis.ranks.aligned_steps import AlignedSteps, ThinnedSteps
from whyidle.analysis.ranks.comparison import compare
from whyidle.analysis.ranks.peers import Peers
from whyidle.analysis.steps import phases, step_table
from whyidle.model.interleaving import interleave
from whyidle.model.process import Collective
from whyidle.pipeline import diagnose_paths
from whyidle.readers.run import many_ranks

STEPS = 520


def rare_pauses(cluster):
    cluster.ms["residual"][2, 77::150] += 5000


def rare_pauses_in_turn(cluster):
    for turn, step in enumerate(range(20, STEPS, 25)):
        cluster.ms["input"][turn % 4, step] += 1000


def a_slow_node(cluster):
    cluster.ms["backward"][2:] *= 1.5


def uneven_batches(cluster):
    sizes = np.random.default_rng(0).uniform(0.5, 1.5, cluster.elements.shape)
    cluster.elements = (cluster.elements * sizes).astype(int)
    cluster.ms["backward"] *= sizes


def a_link_that_is_seldom_slow(cluster):
    cluster.communication_ms = np.where(np.arange(STEPS) % 130 == 99, 9000, 5)


@pytest.mark.parametrize(
    ("plant", "kind", "ranks"),
    [
        (rare_pauses, "STRAGGLER", [2]),
        (rare_pauses_in_turn, "INPUT_STRAGGLER", []),
        (a_slow_node, "COMPUTE_STRAGGLER", [2, 3]),
        (uneven_batches, "COMPUTE_STRAGGLER", []),
        (a_link_that_is_seldom_slow, "COMMUNICATION_BOUND", []),
    ],
)
def test_thinned_ranks_give_the_same_report(tmp_path, monkeypatch, plant, kind, ranks):
    cluster = Cluster(4, STEPS, per_node=2)
    plant(cluster)
    cluster.write(lambda node: tmp_path)
    whole = diagnose_paths(tmp_path)
    monkeypatch.setattr(many_ranks, "_are_long", lambda paths: True)
    monkeypatch.setattr(digest, "SAMPLE_BYTES", 0)
    thinned = diagnose_paths(tmp_path)
    assert len(thinned.facts.group.comparison.phases_ms[0]) < STEPS / 8

    verdict = thinned.report["verdict"]
    assert (verdict["kind"], sorted(verdict["ranks"] or [])) == (kind, ranks)
    assert verdict["cause"] == whole.report["verdict"]["cause"]
    for name in ("speedup", "lost_ms_per_step"):
        assert verdict[name] == pytest.approx(whole.report["verdict"][name], rel=0.01)
    for one, other in zip(thinned.report["ranks"], whole.report["ranks"], strict=True):
        for name in ("own_ms", "waiting_ms", "communication_ms", "input_elements"):
            assert one[name] == pytest.approx(other[name], rel=1e-3, abs=1e-3)
    assert thinned.charts().heat.steps == whole.charts().heat.steps


def test_ranks_get_the_same_figures_with_nothing_remembered(tmp_path, monkeypatch):
    cluster = Cluster(6)
    cluster.elements[2] *= 2
    cluster.ms["forward"][4, 1:3] *= 5
    cluster.write(lambda node: tmp_path)
    monkeypatch.setattr(many_ranks, "MANY_FILES", 0)
    remembering = diagnose_paths(tmp_path).report
    assert len({rank["input_elements"] for rank in remembering["ranks"]}) == 2
    for module in (alike_marks, step_table):
        monkeypatch.setattr(module, "MAX_MARKS", 0)
    assert diagnose_paths(tmp_path).report == remembering


def test_interleaved_ranks_get_the_same_figures_as_alone(tmp_path, monkeypatch):
    """Their work has more parts or fewer, so they finish out of order."""
    cluster = Cluster(7, 130)
    cluster.ms["input"][5] += 25
    cluster.write(lambda node: tmp_path)
    for rank, kept_bytes in ((1, 600), (2, 0), (4, 30_000)):
        path = tmp_path / journal.FOLDER / f"{rank}{journal.SUFFIX}"
        path.write_bytes(path.read_bytes()[:kept_bytes])
    monkeypatch.setattr(many_ranks, "MANY_FILES", 0)
    monkeypatch.setattr(many_ranks, "MAX_INTERLEAVED_JOURNALS", 5)
    interleaved = diagnose_paths(tmp_path).report
    assert [rank["rank"] for rank in interleaved["ranks"]] == [0, 3, 4, 5, 6]
    monkeypatch.setattr(many_ranks, "MAX_INTERLEAVED_JOURNALS", 1)
    assert diagnose_paths(tmp_path).report == interleaved


def test_interleaved_work_takes_turns_and_keeps_its_order():
    turns = []

    def work(name):
        for letter in name:
            turns.append(letter)
            yield
        return name

    assert interleave(map(work, ["abc", "", "x"])) == ["abc", "", "x"]
    assert turns == list("axbc")


def with_many_calls(rank, steps=4096):
    """100 all-reduces a step of 1 ms and a wait, and in three steps a gather of 2 s."""
    calls = np.where(np.arange(steps) % 1500 == 700, 101, 100)
    is_gather = np.zeros(calls.sum(), dtype=bool)
    is_gather[calls.cumsum()[calls > 100] - 1] = True
    waits_us = np.random.default_rng(0).uniform(0, 500, (2, len(is_gather)))
    call_us = np.where(is_gather, 2e6, 1000 + waits_us.max(axis=0) - waits_us[rank])
    phases_us = np.zeros((steps, phases.RESIDUAL + 1), np.float32)
    phases_us[:, phases.COLLECTIVE] = np.add.reduceat(call_us, calls.cumsum() - calls)
    own_us = np.where(is_gather, 0, waits_us[rank])
    phases_us[:, phases.FORWARD] = np.add.reduceat(own_us, calls.cumsum() - calls)
    ones = np.ones(steps, dtype=int)
    return AlignedSteps(
        timed=np.arange(steps) > rank,
        steps=ones,
        phases_us=phases_us,
        input_elements=ones * 8.0,
        updates=ones * 1.0,
        ended_unix_s=phases_us.sum(axis=1).cumsum(dtype=float) / 1e6,
        calls=calls,
        call_us=call_us.astype(np.float32),
        call_kind=is_gather.astype(int),
        call_kib=np.full(len(call_us), 64),
        kinds=[Collective("all_reduce", "model.py:9"), Collective("all_gather", "train.py:70")],
        kind_in_forward=np.array([True, False]),
        first=0,
    )


@pytest.mark.parametrize("first", [0, 45])
def test_a_sample_of_many_calls_keeps_the_rare_ones(first):
    ranks = [with_many_calls(rank) for rank in range(2)]
    thinned = [digest.thin(ranks[0], 64), digest.thin(ranks[1], 128)]
    assert all(isinstance(each, ThinnedSteps) for each in thinned)
    assert len(thinned[0].call_us) < len(ranks[0].call_us) / 30
    whole, sampled = (
        compare([each.since(first) for each in given], Peers([[0, 1]], False), 0)
        for given in (ranks, thinned)
    )
    assert sampled.step_count == whole.step_count
    assert sampled.waiting_ms == pytest.approx(whole.waiting_ms, rel=0.05)
    for one, other in zip(sampled.traffic, whole.traffic, strict=True):
        assert (one.calls, one.size_bytes) == pytest.approx((other.calls, other.size_bytes))
        assert one.communication_ms == pytest.approx(other.communication_ms, rel=0.01)
    assert thinned[1].ends_unix_s() == pytest.approx(ranks[1].ended_unix_s, abs=1e-3)


def test_a_live_job_that_stops_is_found_among_digests(tmp_path, monkeypatch):
    monkeypatch.setattr(many_ranks, "MANY_FILES", 0)
    cluster = Cluster(4)
    cluster.ms["input"][2, 40] = 400_000
    cluster.write(lambda node: tmp_path / "whole")
    run = GrowingRun(tmp_path / "whole", tmp_path / "live")
    run.advance_to(4)
    assert diagnose_paths(run.folder).report["verdict"]["kind"] == "COMPUTE_BOUND"
    run.advance_to(380)
    verdict = diagnose_paths(run.folder).report["verdict"]
    assert (verdict["kind"], verdict["rank"]) == ("HANG", 2)
