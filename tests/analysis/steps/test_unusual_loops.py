"""Loops that are not the textbook's: sorted inputs, evaluation first, and marked input."""

import pytest

from whyidle.analysis.facts import Facts
from whyidle.analysis.sources import Sources
from whyidle.readers.run import tail
from whyidle.rules import no_loss
from whyidle.rules.engine import judge
from whyidle.watch import run_follower, trimming
from whyidle.watch.view import build_view

SORTED = """
    net = Net().eval()
    with torch.no_grad():
        for step in range(40):
            length = {length}
            net.ms = 3 * ({ms})
            net(torch.ones(32, length, 8))
"""
LONGEST_FIRST = "int(100 / (1 + step / 2))"


@pytest.mark.parametrize(
    ("length", "ms", "warmup_count"),
    [
        (LONGEST_FIRST, "length", 0),
        (LONGEST_FIRST, "1 + length**2 / 50", 0),
        ("40 if step < 6 else 10", "length", 0),  # Buckets.
        (LONGEST_FIRST, "length + 300 * (step == 0)", 1),  # Large, and cold too.
        ("10", "10 + 100 * (step < 3)", 3),
    ],
)
def test_steps_that_are_slow_for_their_size_are_not_warm_up(virtual, length, ms, warmup_count):
    job = virtual(SORTED.format(length=length, ms=ms))
    assert job.report["steps"]["warmup_count"] == warmup_count
    assert job.said == ["COMPUTE_BOUND"]


def test_a_marked_input_is_blamed_and_not_the_transform_after_it(virtual):
    job = virtual("""
        import whyidle
        net = Net(10)
        def normalize():
            spend(3)
            return torch.ones(4, 8)
        for step in range(20):
            with whyidle.span("input"):
                block(30)  # blame
            x = normalize()
            learn(net, net(x))
    """)
    assert (job.verdict["kind"], job.verdict["where"]) == ("INPUT_BOUND", job.line())
    assert job.verdict["lost_ms_per_step"] == pytest.approx(30)


def test_a_job_with_one_dominant_loss_is_not_balanced(virtual):
    job = virtual("""
        net = Net(30)
        for x in batches(20, collate_fn=lambda rows: spend(20) or torch.stack(rows)):
            learn(net, net(x))
    """)
    # Whatever keeps the other rules quiet.
    (finding,) = judge(Facts(Sources(job.run)), [no_loss.healthy_run]).findings
    assert (finding.kind.name, finding.severity) == ("INPUT_BOUND", "warning")


EVALUATES = """
    from whyidle.probe.recorder import recorder
    net = {net}
    for step in range(300):
        with torch.no_grad():
            net(torch.ones(4, 8))
        step % 7 or recorder.flush()
"""


@pytest.mark.parametrize(("net", "count"), [("Net(3)", 0), ("model", 300)])
def test_a_live_view_counts_no_steps_while_a_training_job_evaluates(virtual, net, count):
    run = virtual(EVALUATES.format(net=net)).run
    run.status = "running"
    view = build_view(run, "run", False, {})
    assert (view.report["steps"]["count"] or 0) == count
    assert bool(view.notices) == (not count)


def test_a_first_evaluation_that_was_trimmed_is_not_counted(virtual, monkeypatch):
    monkeypatch.setattr(run_follower, "MOST_MARKS", 0)
    monkeypatch.setattr(run_follower, "FEWEST_MARKS", 200)
    monkeypatch.setattr(trimming, "SHORTEST_SPAN_S", 0)
    monkeypatch.setattr(tail, "CHUNK_BYTES", 1000)
    training = """
        for step in range(80):
            learn(net, net(torch.ones(4, 8)))
            step % 7 or recorder.flush()
    """
    job = virtual(EVALUATES.format(net="Net(3)"), training)
    steps = run_follower.Follower(job.script.parent).look().report["steps"]
    assert steps["timed_count"] < 60
    assert steps["count"] == 80
