"""A live view keeps only the last minutes of a run, and must say what the whole run would."""

import os
import pickle
import time

import pytest
from support.cluster import Cluster, Playback

from whyidle import journal
from whyidle.pipeline import report_on
from whyidle.readers.run import tail
from whyidle.watch import run_follower, trimming, when_idle
from whyidle.watch.run_follower import Follower


def held_bytes(follower):
    return len(pickle.dumps(follower._tails))


def test_ranks_stay_lined_up_and_the_verdict_is_the_current_one(tmp_path):
    cluster = Cluster(4, steps=8000, jitter=0.1)
    cluster.ms["input"][1, :4000] += 60
    cluster.ms["forward"][3, 4000:] += 40
    playback, follower = Playback(cluster, tmp_path / "run"), Follower(tmp_path / "run")
    said, sizes = [], []
    for share in (0.2, 0.3, 0.4, 0.7, 0.8, 0.9):
        playback.advance(share, lag=0.003)
        view = follower.look()
        said += [(f["kind"], f["rank"]) for f in view.report["findings"] if "STRAG" in f["kind"]]
        sizes.append(held_bytes(follower))
    assert said == [("INPUT_STRAGGLER", 1)] * 3 + [("COMPUTE_STRAGGLER", 3)] * 3
    assert sizes[-1] < 1.02 * sizes[-3]  # Over that time, the run grows by 29%.
    whole = report_on(playback.folder)
    for name in ("count", "warmup_count"):
        assert [rank["steps"][name] for rank in view.report["ranks"]] == [
            rank["steps"][name] for rank in whole["ranks"]
        ]
    # Rounds that were out of step would put other steps' waits down to communication.
    assert view.report["ranks"][0]["communication_ms"] == pytest.approx(5, abs=0.05)
    assert (view.report["status"], view.span_s) == ("running", pytest.approx(120, abs=3))
    assert view.report["verdict"]["saved_s"] is view.report["stages_s"]["startup"] is None


def test_no_byte_is_read_twice_and_damage_is_passed_over(tmp_path):
    playback, follower = Playback(Cluster(1, 800), tmp_path / "run"), Follower(tmp_path / "run")
    playback.advance(0.4)
    before = follower.look().report["steps"]["count"]
    for path in playback.folder.glob("*/*"):
        path.write_bytes(bytes(path.stat().st_size))
    assert follower.look().report["steps"]["count"] == before > 200
    with (playback.folder / f"recordings/0{journal.SUFFIX}").open("ab") as file:
        file.write(b"rubbish")
    playback.advance(0.9)
    report = follower.look().report
    assert report["steps"]["count"] > 2 * before
    assert "part of the run" in [gap["what"] for gap in report["not_measured"]]


def test_a_silent_node_s_cards_are_unknown_and_old_files_are_no_death(tmp_path, monkeypatch):
    playback = Playback(Cluster(2, 600, per_node=1), tmp_path / "run").advance(0.4)
    follower, now_s = Follower(playback.folder), time.monotonic()
    assert [gpu.latest["util_pct"] for gpu in follower.look().gpus] == [99, 99]
    del playback._files["launcher-node1.journal"]
    for path in playback.advance(0.6).folder.glob("*/*"):
        os.utime(path, (time.time() - 100,) * 2)
    monkeypatch.setattr(time, "monotonic", lambda: now_s + 30)
    view = follower.look()
    assert [gpu.latest.get("util_pct") for gpu in view.gpus] == [99, None]
    assert view.report["status"] == "running"
    now_s += 600
    assert follower.look().report["status"] == "killed"


@pytest.fixture
def forgetful(monkeypatch):
    monkeypatch.setattr(run_follower, "MOST_MARKS", 0)
    monkeypatch.setattr(run_follower, "FEWEST_MARKS", 400)
    monkeypatch.setattr(trimming, "SHORTEST_SPAN_S", 0)
    monkeypatch.setattr(tail, "CHUNK_BYTES", 1000)
    return lambda job: Follower(job.script.parent).look()


@pytest.mark.parametrize(
    "turn",
    [
        "learn(x); optimizer.step()",
        "learn(x); optimizer.step(); learn(x); other.step()",
        "learn(x); i % 4 == 3 and optimizer.step()",
        "learn(x); whyidle.step()",
        "whyidle.step(); learn(x)",
        "with whyidle.step(): learn(x)",
        "model(x)",
    ],
)
def test_every_step_is_counted(real, forgetful, turn):
    job = real(f"""
        import whyidle
        from whyidle.probe.recorder import recorder
        optimizer, other, learn = sgd(), sgd(), lambda x: model(x).sum().backward()
        for epoch in range(4):
            for i, x in enumerate(batches(100)):
                {turn}
                i % 7 or recorder.flush()
    """)
    view = forgetful(job)
    assert view.report["steps"]["timed_count"] < 101
    assert view.report["steps"]["count"] == job.report["steps"]["count"] >= 100


def test_waits_are_matched_with_workers_batches_after_the_pass_s_start_is_gone(real, forgetful):
    job = real("""
        class Unpacked:
            def __reduce__(self):
                return time.sleep, (0.01,)
        optimizer = sgd()
        for x, _ in batches(150, num_workers=2, collate_fn=lambda rows: (rows[0], Unpacked())):
            model(x).sum().backward()
            optimizer.step()
    """)
    report = forgetful(job).report
    assert report["steps"]["timed_count"] < 60
    assert report["verdict"]["cause"] == job.verdict["cause"] == "handoff"


def test_a_long_pause_is_remembered_so_that_the_next_is_no_hang(tmp_path):
    cluster = Cluster(2, steps=3000)
    cluster.ms["residual"][0, 100] = 90_000
    Playback(cluster, tmp_path / "run").advance(0.9)
    follower = Follower(tmp_path / "run")
    follower.look()
    lanes = [lane for its in follower._tails.values() for lane in its.threads()]
    pauses_s = [lane.timeline.trimmed.longest_pause_us / 1e6 for lane in lanes]
    assert pauses_s == pytest.approx([90, 90], abs=0.1)


def test_a_server_s_values_that_stand_still_outlive_their_scrape():
    recent = tail.Tail(span_s=10)
    scrapes = [{"unix_s": at_s, "values": {"tokens": at_s}} for at_s in range(1, 100)]
    scrapes[0]["values"]["running"] = 4
    recent.add(journal.notes([("scrape", fields) for fields in scrapes]))
    assert recent.all("scrape")[0]["values"] == {"tokens": 89, "running": 4}


@pytest.mark.parametrize(
    ("upset", "idle_s"),
    [
        ([{"util_pct": 0}] * 2, 20),
        ([{"util_pct": 0}, {"util_pct": 1}], 9),
        ([{"util_pct": 0}, {}], 9),
        ([{"util_pct": 0}, {"util_pct": 0, "sm_active_pct": 40}], 9),
        (None, 5),
    ],
    ids=["idle", "one works", "one is unknown", "a false zero", "a gap"],
)
def test_any_doubt_starts_the_idle_time_again(monkeypatch, upset, idle_s):
    timer = when_idle.IdleTimer()
    for now_s in range(21):
        monkeypatch.setattr(when_idle, "_now_s", lambda now_s=now_s: float(now_s))
        cards = upset if now_s == 10 else [{"util_pct": 0}] * 2
        if upset or now_s not in range(10, 15):
            timer.add_notes([("gpu", {"index": i, **card}) for i, card in enumerate(cards)])
    assert timer.state() == idle_s
    monkeypatch.setattr(when_idle, "_now_s", lambda: 100.0)
    assert timer.state() == "the driver does not answer"
