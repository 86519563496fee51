"""`whyidle compare`, its gate, the conditions that it reads, and money."""

import json
import math
import pickle
from statistics import fmean

import numpy as np
import pytest
from support.jobs import PRELUDE, ROOT
from support.traces import Job, input_bound

import whyidle
from whyidle.analysis.confidence import stretch_means
from whyidle.compare.verdict import compare
from whyidle.model.run import Run
from whyidle.pipeline import diagnose_run
from whyidle.report.cost import priced
from whyidle.report.steps import times_of

TRACEML = ROOT / "tests/data/traceml-0.5.0-summary.json"
BLANK_REPORT = pickle.dumps(diagnose_run(Run(status="complete")).report)


def blank_report():
    return pickle.loads(BLANK_REPORT)


def made_up(step_ms, batch=32, length=None, ranks=1, losses=(), **fields):
    step_ms = np.resize(np.asarray(step_ms, float), max(np.size(step_ms), 24))
    report = blank_report()
    rate = 1000 * batch / step_ms.mean()
    report["steps"].update(count=len(step_ms), time_ms=times_of(step_ms), samples_per_s=rate)
    report["conditions"] = {"command": "train", "ranks": str(ranks), "batch_size": str(batch)}
    report["progress"] = {
        "stretches_ms": stretch_means(step_ms),
        "tokens_per_sample": length,
        "loss_passes": list(range(len(losses))),
        "losses": list(losses),
        "is_scaled": False,
    }
    return {**report, **fields}


CTRL_C = {"status": "killed", "job": {"signal": "SIGINT", "exit_code": None}}
CURVE = [2 * 0.95**step for step in range(30)]


@pytest.mark.parametrize(
    ("before", "after", "verdict", "gate", "speedup"),
    [
        (made_up(10), made_up(26), "REGRESSION", "failed", 1 / 2.6),
        (made_up(10), made_up(10.1), "EQUIVALENT", "passed", 1 / 1.01),
        (made_up(10), made_up(11), "INCONCLUSIVE", "inconclusive", 1 / 1.1),
        (made_up(10), made_up(25, batch=128), "IMPROVEMENT", "passed", 1.6),
        (made_up(10, length=512), made_up(7, length=256), "REGRESSION", "failed", 5 / 7),
        (made_up(10), made_up(5, status="failed"), "INCONCLUSIVE", "failed", 2),
        (made_up(10), made_up(5, losses=[1, None]), "INCONCLUSIVE", "failed", 2),
        (made_up(10, status="killed"), made_up(5), "INCONCLUSIVE", "inconclusive", 2),
        (made_up(10, losses=CURVE), made_up(5, losses=CURVE), "IMPROVEMENT", "passed", 2),
        (made_up(10, losses=CURVE), made_up(5, losses=[2] * 30), "INCONCLUSIVE", "inconclusive", 2),
        (made_up(10, **CTRL_C), made_up(5), "IMPROVEMENT", "inconclusive", 2),
        (made_up(10), made_up(5, **CTRL_C), "IMPROVEMENT", "failed", 2),
        (made_up(10), made_up(5, **CTRL_C, verdict={"kind": "HANG"}), "INCONCLUSIVE", "failed", 2),
    ],
    ids=range(13),
)
def test_one_run_a_side(before, after, verdict, gate, speedup):
    found = compare([before], [after], limit_pct=5)
    assert (found["verdict"], found["gate"]["result"]) == (verdict, gate)
    assert found["speedup"] == pytest.approx(speedup)
    assert any("run-to-run noise is unknown" in warning for warning in found["warnings"])


def test_more_ranks_give_scaling_efficiency_and_two_changes_a_warning():
    found = compare([made_up(10)], [made_up(25, batch=64, ranks=4)], None)
    assert (found["speedup"], found["scaling_efficiency"]) == pytest.approx((3.2, 0.8))
    assert [change["name"] for change in found["changes"]] == ["ranks", "batch_size"]
    assert any("2 conditions differ" in warning for warning in found["warnings"])


def noisy_steps(random, slower=1.0, between_runs=0.0):
    """Noise that lingers for some ten steps, and a stall in every fiftieth."""
    shocks = random.normal(0, 0.04, 650)
    drift = np.convolve(shocks, 0.9 ** np.arange(50), "valid")[:600]
    stalls = 10 * (np.arange(600) % 50 == random.integers(50))
    return 10 * slower * math.exp(random.normal(0, between_runs)) * (np.exp(drift) + stalls)


def test_one_runs_interval_allows_for_lingering_noise_and_stalls():
    random = np.random.default_rng(0)
    pairs = ([[made_up(noisy_steps(random))] for _ in range(2)] for _ in range(300))
    intervals = [compare(*pair, None)["speedup_interval"] for pair in pairs]
    assert fmean(low <= 1 <= high for low, high in intervals) >= 0.94
    assert fmean(high / low for low, high in intervals) < 1.15


@pytest.mark.parametrize(("slower", "least", "most"), [(1.0, 0, 0.05), (1.1, 0.95, 1)])
def test_the_gates_error_rates_with_five_runs_a_side(slower, least, most):
    random = np.random.default_rng(1)

    def fails():
        sides = ([made_up(noisy_steps(random, x, 0.025)) for _ in range(5)] for x in (1, slower))
        return compare(*sides, limit_pct=5)["gate"]["result"] == "failed"

    assert least <= fmean(fails() for _ in range(200)) <= most


JOB = """
    from support import simulator
    size, device = int(sys.argv[1]), sys.argv[2]
    class Files(Dataset):
        def __init__(self):
            self.root = "."
        def __len__(self):
            return 12 * size
        def __getitem__(self, index):
            return torch.arange(5) + index % 3
    net = nn.Sequential(nn.Embedding(8, 8), model).to(device)
    optimizer, seen = sgd(net), []
    for x in DataLoader(Files(), size):
        loss = net(x.to(device)).square().mean()
        loss.backward()
        optimizer.step()
        seen.append(loss.detach())
        time.sleep(0.05)
    assert simulator.stream.synchronize_calls == 0
    print(json.dumps([loss.item() for loss in seen]))
"""


@pytest.mark.gpu
def test_a_real_cards_losses_are_read_without_a_sync(project):
    summary = project.train("""
        x, optimizer = torch.ones(4, 8, device="cuda"), sgd(model.cuda())
        seen = []
        for step in range(20):
            torch.cuda.set_sync_debug_mode("error" if step else "default")
            seen.append(model(x).square().mean())
            seen[-1].backward()
            optimizer.step()
            time.sleep(0.01)
        torch.cuda.set_sync_debug_mode("default")
        print(json.dumps([loss.item() for loss in seen]))
    """)
    assert summary["progress"]["losses"] == pytest.approx(json.loads(project.result.stdout))


def test_real_runs_keep_their_conditions_and_losses(project):
    project.write(PRELUDE, JOB)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Start"]):
        assert project.call("git", *words).returncode == 0
    env = {"HF_TOKEN": "hunter2", "MKL_NUM_THREADS": "1"}
    before = project.record("train.py", "4", "sim", "--api-key", "hunter2", env=env)
    losses = before["progress"]["losses"]
    assert len(losses) >= 10
    assert losses == pytest.approx(json.loads(project.result.stdout)[: len(losses)])
    assert before["progress"]["tokens_per_sample"] == 5
    expected = {"batch_size": "4", "input": "N x 5 of int64", "precision": "float32"}
    assert before["conditions"].items() >= {**expected, "env.MKL_NUM_THREADS": "1"}.items()
    assert {"torch", "data_file_system", "usable_cores"} <= before["conditions"].keys()
    assert len(before["conditions"]["revision"]) == 12
    assert not any(b"hunter2" in f.read_bytes() for f in (project.path / "run").rglob("*.*"))

    project.write(PRELUDE, JOB, "# Edited.")
    result = project.whyidle("run", "--out", "b", "--price-per-hour", "2", "train.py", "16", "sim")
    assert "Cost: " in result.stderr
    gate = ["--max-step-time-regression-pct", "5", "--json"]
    result = project.whyidle("compare", "run/final_summary.json", "b", *gate)
    found = json.loads(result.stdout)
    assert (result.returncode, found["verdict"], found["per"]) == (0, "IMPROVEMENT", "sample")
    changed = {change["name"]: change["after"] for change in found["changes"]}
    assert changed["batch_size"] == "16"
    assert changed["revision"].endswith("with changes")
    assert project.whyidle("compare", "b", "run", *gate).returncode == 4


@pytest.mark.cold
def test_folders_of_runs_and_markdown(project):
    for side, step_ms in (("a", 10), ("b", 12)):
        for run in range(3):
            report = made_up(step_ms + run / 10)
            report["conditions"]["command"] = f"train <b>|@{side}"
            project.write(json.dumps(report), name=f"{side}/{run}/final_summary.json")
    text = project.whyidle("compare", "a", "b", "--markdown").stdout
    assert text.startswith("**REGRESSION**")
    assert "3 runs" in text
    assert "<b>" not in text
    listed = project.whyidle("compare", "a/0", "a/1", "a/2", "--vs", "b", "--markdown")
    assert listed.stdout == text


def test_traces_and_tracemls_summaries(project):
    fixed = Job()
    for _ in fixed.steps(4):
        fixed.model()
    paths = input_bound().save(project.path / "a"), fixed.save(project.path / "b")
    found = compare(*([whyidle.load(path)] for path in paths), None)
    assert (found["verdict"], found["before"]["verdict"]) == ("IMPROVEMENT", "INPUT_BOUND")
    assert found["speedup"] == pytest.approx(50 / 30, rel=0.01)

    project.write(TRACEML.read_text().replace('"step_time_ms": 32', '"step_time_ms": 84'), name="c")
    result = project.whyidle("compare", TRACEML, "c", "--max-step-time-regression-pct", "5")
    assert result.returncode == 4
    assert "leaves out time between steps" in result.stdout
    result = project.whyidle("compare", TRACEML, "missing")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)


def test_ten_hours_at_forty_percent(project):
    rows = (f"{1_700_000_000 + 60 * minute}, 40, 250" for minute in range(600))
    project.write("timestamp, utilization.gpu, power.draw", *rows, name="gpu.csv")
    result = project.whyidle("report", "gpu.csv", "--price-per-hour", "3.43", "--json")
    cost = json.loads(result.stdout)["cost"]
    figures = [cost[name] for name in ("hours", "total", "idle", "hours_at_90_pct", "energy_kwh")]
    assert figures == pytest.approx([10, 34.3, 20.58, 40 / 9, 2.5])


def test_a_samples_cost_includes_start_up_and_every_gpu():
    report = made_up(np.full(1000, 1800.0), batch=500, ranks=2)  # Half an hour of steps.
    report["stages_s"].update(total=3600, steady=1800)
    report["findings"][0]["speedup"] = 2
    report = priced(report, 3)
    assert report["cost"]["per_million_samples"] == pytest.approx(6)
    assert report["verdict"]["saved_cost"] == pytest.approx(1.5)


def test_a_run_with_no_steps_cannot_pass_a_gate():
    after = [made_up(7, batch=16), made_up(7.1, batch=16), blank_report()]
    found = compare([made_up(10), made_up(10.1)], after, limit_pct=5)
    assert (found["verdict"], found["gate"]["result"]) == ("INCONCLUSIVE", "inconclusive")


def test_an_absurd_number_in_a_summary_gets_one_line(project):
    (project.path / "s.json").write_text(json.dumps(made_up(12.5)).replace("12.5", "1e999"))
    result = project.whyidle("compare", "s.json", "s.json", "--json")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
