"""What `tune` tries, what it keeps, and what it refuses."""

import json
import sys
from dataclasses import replace

import pytest
from support.jobs import PRELUDE
from support.trials import BEST_LOCK, needs_the_lock

from whyidle.render.style import Style
from whyidle.render.tuning import render_tuning
from whyidle.tune import search, soundness, trial_log
from whyidle.tune.candidates import Candidate, candidates_for, unsharded
from whyidle.tune.sandbox.scratch import CrashedError, open_sandbox
from whyidle.tune.trial import Job, Length

SLOW_STORAGE = """
class Remote(Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(0.015)
        return torch.full((8,), index / 1000)

optimizer = sgd()
loader = DataLoader(
    Remote(),
    batch_size=4,
)
for x in loader:
    model(x).square().mean().backward()
    time.sleep(0.01)
    optimizer.step()
    optimizer.zero_grad()
    torch.save(model.state_dict(), "model.pt")
"""
STREAM = """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        for index in {indices}:
            time.sleep(0.005)
            yield torch.full((8,), index / 1000)

optimizer = sgd()
for x in DataLoader(Stream(), 4):
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_it_proves_more_workers_and_its_diff_applies(project):
    script = project.write(PRELUDE, SLOW_STORAGE)
    before = script.read_text()
    (project.path / "model.pt").write_text("precious")
    result = project.whyidle("tune", "--json", "--budget", "10m", "./train.py")
    assert result.returncode == 0, result.stderr
    assert "Not guarded" not in result.stderr
    tuning = json.loads(result.stdout)
    best, stages = tuning["best"], [trial["stage"] for trial in tuning["trials"]]
    assert stages[:4] == ["baseline", "ceiling", "candidate", "baseline"]
    assert best["changes"]["num_workers"] > 1 and best["losses_agree"]
    assert 1 < best["speedup_interval"][0] <= best["speedup"] <= best["speedup_interval"][1]
    assert "FASTER" in render_tuning(tuning, Style())
    assert {path.name for path in project.path.iterdir()} == {"train.py", "model.pt"}
    assert (script.read_text(), (project.path / "model.pt").read_text()) == (before, "precious")
    assert project.call("git", "apply", input=best["diff"]).returncode == 0
    assert f"    num_workers={best['changes']['num_workers']},\n" in script.read_text()


def test_an_iterable_data_set_that_does_not_shard_keeps_its_workers(project, measure):
    project.write(PRELUDE, STREAM.format(indices="range(info.id if info else 0, 9999)"))
    first = measure({})
    assert unsharded(first) == ["Stream"]
    assert not any("num_workers" in idea.changes for idea in candidates_for(first, False))
    assert measure({"num_workers": 2}, first).rank.steady.loader.workers == 0


def test_one_that_seems_to_shard_is_checked_by_its_batches(project, measure):
    project.write(PRELUDE, STREAM.format(indices="range(9999 * (info.num_workers if info else 1))"))
    first = measure({})
    assert "num_workers" in candidates_for(first, False)[0].changes
    flaw = soundness.flaw([first], [measure({"num_workers": 2}, first)])
    assert flaw == "its workers repeat one another's batches"


def test_switches_calls_and_copies_reach_the_job(project, measure):
    project.write(
        PRELUDE,
        """
        import gc
        from support import simulator
        torch.autograd.set_detect_anomaly(True)
        net, other = nn.Linear(8, 8), model.to("sim")
        optimizer = sgd(net)
        for step, x in enumerate(batches(99)):
            y = net(x)
            y.float().square().mean().backward()
            optimizer.step()
            other(x.to("sim"))
            if step:
                assert y.dtype == torch.bfloat16 and torch.get_num_threads() == 3
                assert not torch.is_anomaly_enabled() and gc.get_freeze_count()
                cycle = []
                cycle.append(cycle)
                del cycle
                assert gc.collect() == 0
        """,
    )
    changes = {"bf16": True, "threads": 3, "gc_freeze": True, "non_blocking": True}
    trial = measure({**changes, "anomaly_detection": False, "gc_collect": False})
    assert not trial.rank.copies.blocking
    assert trial.events_named("model")[0]["lines"] == [
        [f"{project.path}/{project.line_of('y = ')}", "net"]
    ]


def test_a_confirming_trial_makes_its_changes_with_no_probe_around_the_model(project, measure):
    project.write(
        PRELUDE,
        """
        import traceback
        from support import simulator
        from whyidle.probe.trial.plan import changes

        def check_the_stack(*_):
            if step and changes:
                assert not any("whyidle_" in frame.name for frame in traceback.extract_stack())

        torch.autograd.set_detect_anomaly(True)
        net = nn.Sequential(nn.Linear(8, 8))
        net[0].register_forward_pre_hook(check_the_stack)
        net[0].weight.register_hook(check_the_stack)
        optimizer = sgd(nn.ModuleList([model.to("sim"), net]))
        for step, x in enumerate(batches(99)):
            y = net(x)
            y.float().sum().backward()
            model(x.to("sim")).sum().backward()
            optimizer.step()
            if step and changes:
                assert y.dtype == torch.bfloat16 and torch.get_num_threads() == 3
                assert not torch.is_anomaly_enabled()
            time.sleep(0.002)
        """,
    )
    first = measure({})
    changes = {"bf16": True, "threads": 3, "anomaly_detection": False}
    with open_sandbox(BEST_LOCK, [], print) as sandbox:
        length = Length(steps=24, least_s=0, most_s=60, times_only=True)
        trial = Job([sys.executable, "train.py"], sandbox).measure(
            changes, length, first, lambda: True
        )
    assert trial.rank.stats.count == first.rank.stats.count == 24
    assert trial.rank.stats.on_device_clock
    assert not trial.rank.sampled.table.timeline.samples and not trial.batches


def test_trackers_stay_off_even_where_the_job_turns_them_on(project, measure):
    project.write(
        PRELUDE,
        """
        import mlflow, wandb
        run = wandb.init(project="real", mode="offline")
        assert run.disabled
        mlflow.set_tracking_uri("http://127.0.0.1:1")
        client = mlflow.MlflowClient("http://127.0.0.1:1")
        client.create_experiment("another")
        mlflow.set_experiment("real")
        mlflow.log_metric("loss", 1.0)
        optimizer = sgd()
        for x in batches(99):
            model(x).sum().backward()
            optimizer.step()
        """,
    )
    assert measure({}).report["steps"]["count"] == 24
    assert [path.name for path in project.path.iterdir()] == ["train.py"]


@pytest.mark.gpu
@needs_the_lock
def test_a_trial_on_a_real_card_runs_under_the_lock_with_every_change(project, measure):
    project.write(
        PRELUDE,
        """
        optimizer = sgd(model.cuda())
        for x in batches(999):
            model(x.cuda()).float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        """,
    )
    changes = dict.fromkeys(("pin_memory", "non_blocking", "bf16", "tf32", "compile"), True)
    first = measure({})
    changed = measure(changes, first)
    assert changed.rank.copies.pinned and not changed.rank.copies.blocking
    assert soundness.flaw([first], [changed]) is None


class Scripted:
    """A job whose trials take the times that a test gives, on a clock that only they move."""

    def __init__(self, trial, step_ms):
        self.light_count = 0
        self.trial, self.step_ms, self.now_s, self.count = trial, step_ms, 0, 0

    def measure(self, changes, length, first, may_go_on):
        self.now_s, self.count = self.now_s + 5, self.count + 1
        self.light_count += length.times_only
        step_ms = self.step_ms(changes, self.count) * (1 + self.count % 3 / 200)
        return replace(self.trial, changes=changes, step_ms=step_ms)


def test_the_search(project, measure, monkeypatch):
    project.write(PRELUDE, SLOW_STORAGE)
    trial = measure({})
    ideas = [
        Candidate({name: True}, 1.25) for name in ("gc_freeze", "pin_memory", "persistent_workers")
    ]
    monkeypatch.setattr(search, "candidates_for", lambda *_: ideas)
    assert not {"bf16", "compile"} & {
        n for its in candidates_for(trial, False) for n in its.changes
    }

    def tuned(step_ms, budget_s=600):
        job = Scripted(trial, step_ms)
        monkeypatch.setattr(trial_log, "monotonic", lambda: job.now_s)
        tuning = search.tune(trial_log.TrialLog(job, budget_s, lambda *_: None), False)
        assert job.light_count == sum(each["stage"] == "confirmation" for each in tuning["trials"])
        return tuning

    def two_help(changes, _):
        return 100 - 20 * ("gc_freeze" in changes) - 30 * ("pin_memory" in changes)

    best = tuned(two_help)["best"]
    assert best["changes"] == {"gc_freeze": True, "pin_memory": True}
    assert best["speedup"] == pytest.approx(2, rel=0.01)
    assert best["forecast"] == pytest.approx(1 / 0.6)

    lucky = tuned(lambda changes, count: 70 if count == 3 else 100)
    assert lucky["best"] is None and "did not confirm" in lucky["warnings"][0]
    assert "NOTHING HELPED" in render_tuning(lucky, Style())

    unlucky = tuned(lambda changes, count: 100 if count == 3 else two_help(changes, count))
    assert "gc_freeze" in unlucky["best"]["changes"]

    hurried = tuned(two_help, budget_s=45)
    assert hurried["time_s"] <= 45 and hurried["best"]["changes"] == {"gc_freeze": True}
    assert "--budget" in hurried["warnings"][0]

    def one_crashes(changes, count):
        if "pin_memory" in changes:
            raise CrashedError(1, "Traceback\nMemoryError\n")
        return two_help(changes, count)

    survived = tuned(one_crashes)
    assert survived["best"]["changes"] == {"gc_freeze": True}
    assert "it failed with exit status 1: MemoryError" in render_tuning(survived, Style())

    ideas[:] = [Candidate({"num_workers": 4}, 2)]
    with monkeypatch.context() as patch:
        patch.setattr(search.same_batches, "fault", lambda *_: "its samples differ")
        unsound = tuned(lambda changes, _: 50 if changes else 100)
    assert unsound["best"] is None and unsound["findings"][0]["fix"].startswith("Add no workers")

    progress = trial.report["progress"]
    worse = {**trial.report, "progress": {**progress, "losses": [9.0] * len(progress["losses"])}}
    assert soundness.flaw([trial], [replace(trial, report=worse)]) == "its loss curve differs"
    unchecked = replace(trial, changes={"bf16": True}, report={**trial.report, "progress": None})
    assert "too few losses" in soundness.flaw([trial], [unchecked])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--", "no-such-program"], "command not found"),
        (["--", "docker", "run", "image"], "could not be guarded"),
        (["--", "sh", "-c", "echo oops; exit 3"], "exit status 3"),
        (["--", "sh", "-c", f"PYTHONPATH=. {sys.executable} -c 'while 1: pass'"], "be guarded"),
        (["--", "true"], "no process reported"),
        (["--budget", "1", "--", "sleep", "600"], "larger --budget"),
        (["--budget", "soon", "train.py"], "is not a time"),
    ],
)
def test_a_job_that_cannot_be_tuned_gets_one_line(project, words, cause):
    result = project.whyidle("tune", *words)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr.splitlines()[-1] and "Traceback" not in result.stderr
