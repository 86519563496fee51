"""whyidle.summary() in a long run adds up what is new, and agrees with a whole report."""

import pytest
from support.cluster import START_UNIX_S, Cluster
from support.growing import GrowingRun

from whyidle import journal, last_steps, so_far
from whyidle.analysis.steps.step_totals import BIN_RATIO
from whyidle.pipeline import report_on
from whyidle.probe import event_schedule
from whyidle.render.machine_readable import flat_metrics

STEPS = 1500


def write_a_run(folder):
    """Rank 1 is late, and more so after 110 s."""
    cluster = Cluster(2, STEPS)
    cluster.ms["residual"][:, 40::50] += 100
    cluster.ms["input"][1] += 25
    cluster.ms["input"][1, 900:] += 60
    cluster.is_noisy = True
    cluster.is_merged = False
    cluster.write(lambda node: folder)
    return folder


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return write_a_run(tmp_path_factory.mktemp("whole"))


@pytest.fixture
def whole_reports(monkeypatch):
    """Counts them. The policies are scaled down to a short run."""
    monkeypatch.setattr(so_far, "MIN_RANK_STEPS", 100)
    monkeypatch.setattr(so_far, "MAX_GROWTH_SHARE", 2)
    monkeypatch.setattr(so_far, "MARKS_AT_ONCE", 700)
    calls = []
    diagnose = so_far.diagnose_paths
    monkeypatch.setattr(so_far, "diagnose_paths", lambda path: calls.append(1) or diagnose(path))
    return calls


@pytest.mark.parametrize("times_every_mark", [True, False])
def test_new_steps_are_added_until_the_figures_move(
    whole, tmp_path, tmp_path_factory, whole_reports, monkeypatch, times_every_mark
):
    if times_every_mark:
        monkeypatch.setattr(event_schedule, "FIRST_STEPS", STEPS)
        whole = write_a_run(tmp_path_factory.mktemp("timed"))
    run, follower = GrowingRun(whole, tmp_path), so_far.SoFar(tmp_path)
    for age_s, count in [(40, 1), (40, 1), (41, 1), (70, 1), (90, 1), (220, 2)]:
        run.advance_to(age_s)
        said, true = flat_metrics(follower.report()), flat_metrics(report_on(tmp_path))
        assert len(whole_reports) == count
        assert said.keys() == true.keys()
        for name, value in true.items():
            error = 1e-6
            if "/time_ms/" in name and not name.endswith("mean"):
                error = BIN_RATIO - 1
            elif "/verdict/" in name or "/model/" in name:
                error = 0.02
            elif name.endswith(("_mean", "_bytes_per_s")):  # A reading at a seam may be left out.
                error = 0.01
            elif "/phases_ms/" in name and not times_every_mark:
                # Marks with no event go by the nearest fully timed steps, later ones too.
                error = max(error, 0.01 / max(value, 0.01))
            assert said[name] == pytest.approx(value, rel=error), name
    assert said["whyidle/verdict/kind/INPUT_STRAGGLER"]


def input_turns_slow(cluster):
    cluster.ms["input"][1, 1000:] += 40


def another_rank_hangs(cluster):
    cluster.ms["input"][1, 1000] += 400_000


def the_allocator_retries(cluster):
    cluster._vitals = lambda at_us, _: journal.note(
        "vitals", at_us=at_us, allocator_retries=max(at_us // 10**6 - 101, 0)
    )


def the_device_leaks(cluster):
    cluster._vitals = lambda at_us, _: journal.note(
        "vitals", at_us=at_us, device_bytes=(6 << 30) + 30 * max(at_us - 42 * 10**6, 0)
    )


@pytest.mark.parametrize(
    ("plant", "age_s", "kind"),
    [
        (input_turns_slow, 115, "SLOWING_DOWN"),
        (another_rank_hangs, 130, "HANG"),
        (the_allocator_retries, 110, "MEMORY_PRESSURE"),
        (the_device_leaks, 115, "MEMORY_CREEP"),
    ],
)
def test_a_fault_is_the_verdict_before_it_moves_the_means(
    tmp_path, whole_reports, monkeypatch, plant, age_s, kind
):
    monkeypatch.setattr(so_far, "MAX_DRIFT_SHARE", 1)
    cluster = Cluster(2, 1200)
    plant(cluster)
    cluster.write(lambda node: tmp_path / "whole")
    run = GrowingRun(tmp_path / "whole", tmp_path / "live")
    follower = so_far.SoFar(run.folder)
    for at_s, expected in [(60, "COMPUTE_BOUND"), (63, "COMPUTE_BOUND"), (age_s, kind)]:
        run.advance_to(at_s)
        assert follower.report()["verdict"]["kind"] == expected
    assert len(whole_reports) == 2


def test_another_rank_s_exit_brings_a_whole_report(whole, tmp_path, whole_reports):
    GrowingRun(whole, tmp_path).advance_to(40)
    follower = so_far.SoFar(tmp_path)
    follower.report()
    with (tmp_path / journal.FOLDER / f"0{journal.SUFFIX}").open("ab") as file:
        file.write(journal.note("exit", unix_s=START_UNIX_S + 40, error="ValueError: no"))
    assert follower.report()["verdict"] == report_on(tmp_path)["verdict"]
    assert len(whole_reports) == 2


def test_the_last_steps_are_found_a_piece_at_a_time(whole, monkeypatch):
    at_once = last_steps.LastSteps(whole, 100).report()
    assert at_once["steps"]["count"] == STEPS
    assert at_once["verdict"]["rank"] == 1
    monkeypatch.setattr(last_steps, "MARKS_AT_ONCE", 700)
    in_pieces = flat_metrics(last_steps.LastSteps(whole, 100).report())
    assert in_pieces == pytest.approx(flat_metrics(at_once), rel=1e-3)


def test_epochs_with_validation_add_up_exactly(virtual):
    virtual("""
        import pytest, whyidle
        from whyidle import probe, so_far
        from whyidle.render.machine_readable import flat_metrics
        so_far.MIN_RANK_STEPS, so_far.MAX_GROWTH_SHARE, so_far.MAX_DRIFT_SHARE = 10, 100, 1
        so_far.MARKS_AT_ONCE = 300
        calls, diagnose = [], so_far.diagnose_paths
        so_far.diagnose_paths = lambda path: calls.append(1) or diagnose(path)
        net = Net(30)
        loader = torch.utils.data.DataLoader(torch.ones(160, 8), batch_size=4)
        for epoch in range(4):
            for batch in loader:
                with whyidle.span("augment"):
                    spend(2 + epoch)
                learn(net, net(batch))
            said, true = whyidle.summary(), flat_metrics(whyidle.load(probe.run_folder))
            for name in filter(lambda name: "/steps/" in name, said | true):
                error = 1e-3 if name.endswith(("median", "p95", "p99")) else 1e-9
                assert said[name] == pytest.approx(true[name], rel=error), (epoch, name)
            with torch.no_grad():
                for _ in range(5):
                    net.eval()(torch.ones(4, 8))
            net.train()
        assert len(calls) == 1 and said["whyidle/steps/validation_ms"]
    """)
