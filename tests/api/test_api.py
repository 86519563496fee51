"""whyidle.step(), span(), start(), summary() and load()."""

import json
import sys

import pytest
from support.jobs import PRELUDE, VIRTUAL_TIME, WHYIDLE, kinds, phases

import whyidle

SET_UP = """
    import whyidle
    model = Costs(forward_ms=10)
    def work():
        for _ in range(3):
            model(torch.ones(4, 8))
"""


def test_outside_a_run_nothing_happens(project):
    project.write("""
        import sys, whyidle
        with whyidle.span("input"), whyidle.step(samples=1):
            whyidle.step()
        print(whyidle.summary(), {"numpy", "torch", "psutil"} & set(sys.modules))
    """)
    assert project.call(sys.executable, "train.py").stdout == "{} set()\n"
    assert [file.name for file in project.path.iterdir()] == ["train.py"]


@pytest.mark.parametrize(
    "turn",
    [
        "work(); whyidle.step(samples=6, tokens=600)",
        "whyidle.step(samples=6, tokens=600); work()",
        "with whyidle.step(samples=6, tokens=torch.tensor(600)): work()",
    ],
)
def test_declared_steps_win(project, turn):
    steps = project.train(VIRTUAL_TIME, SET_UP, f"for _ in range(10):\n    {turn}")["steps"]
    assert (steps["count"], steps["time_ms"]["mean"]) == (10, pytest.approx(30))
    assert (steps["samples_per_s"], steps["tokens_per_s"]) == pytest.approx((200, 20_000))


def test_spans_name_phases_and_parts_of_the_residual(project):
    summary = project.train(VIRTUAL_TIME, SET_UP, """
        for _ in range(10):
            with whyidle.span("input"):
                spend(5)
            with whyidle.span("everything"):
                work()
                with whyidle.span("upload"):
                    spend(40)
            with whyidle.span("validation"):
                model(torch.ones(4, 8))
            whyidle.step()
    """)  # fmt: skip
    assert phases(summary) == pytest.approx({"input": 5, "forward": 30, "residual": 50})
    assert summary["steps"]["spans_ms"] == pytest.approx(
        {"everything": 70, "upload": 40, "validation": 10}
    )
    assert '"upload"' in summary["verdict"]["evidence"]


def test_an_input_span_keeps_its_line(virtual):
    job = virtual("""
        import whyidle
        net = Net(10)
        for _ in range(30):
            with whyidle.span("input"):
                block(30)  # blame
            learn(net, net(torch.ones(4, 8)))
    """)
    assert (job.verdict["kind"], job.verdict["where"]) == ("INPUT_BOUND", job.line())


def test_steps_and_spans_need_no_torch(project):
    project.write("""
        import time, whyidle
        for _ in range(10):
            with whyidle.span("forward"):
                time.sleep(0.02)
            whyidle.step()
    """)
    summary = project.record("train.py")
    assert (summary["steps"]["count"], kinds(summary)) == (10, ["COMPUTE_BOUND"])


def test_the_api_breaks_no_compiled_graph(project):
    summary = project.train("""
        import whyidle
        @torch.compile(backend="eager", fullgraph=True)
        def predict(x):
            with whyidle.span("inside"):
                return model(x)
        for x in batches(10):
            predict(x)
    """)
    assert summary["steps"]["count"] == 10


@pytest.mark.cold
def test_start_records_a_plain_python(project):
    project.write(PRELUDE, """
        import whyidle
        optimizer, loader = sgd(), iter(batches(12))
        torch.optim.lr_scheduler.StepLR(optimizer, 5)
        assert whyidle.start("run") == whyidle.start()
        os.chdir("/")
        for x in loader:
            model(x).sum().backward()
            optimizer.step()
        print(json.dumps(whyidle.summary()))
    """)  # fmt: skip
    result = project.call(sys.executable, "train.py")
    metrics, summary = json.loads(result.stdout), project.summary()
    assert (summary["status"], summary["steps"]["count"]) == ("complete", 12)
    assert summary["steps"]["found_by"] == "optimizer"
    assert metrics["whyidle/steps/time_ms/mean"] == summary["steps"]["time_ms"]["mean"]
    assert "12 steps" in result.stderr
    assert whyidle.load(project.path / "run") == summary


def test_a_notebook_s_pauses_are_not_the_job_s(project):
    pytest.importorskip("IPython")
    project.write(PRELUDE, VIRTUAL_TIME, """
        from IPython.core.interactiveshell import InteractiveShell
        import whyidle
        model = Costs(10, 20)
        optimizer = Update(model, 5)
        shell = InteractiveShell.instance(user_ns=dict(globals()))
        shell.run_cell("run = whyidle.start('run')")
        cell = "for x in slow_batches(8, 1): model(x).sum().backward(); optimizer.step()"
        for _ in range(3):
            shell.run_cell(cell)
            spend(600_000)
        shell.run_cell("whyidle.load(run)")
    """)  # fmt: skip
    result = project.call(sys.executable, "train.py", env={"IPYTHONDIR": str(project.path)})
    assert "COMPUTE-BOUND: " in result.stdout
    steps = project.summary()["steps"]
    assert (steps["count"], steps["time_ms"]["mean"]) == (24, pytest.approx(36))


def test_load_names_what_it_cannot_read(tmp_path):
    with pytest.raises(ValueError, match="not a run folder"):
        whyidle.load(tmp_path)


@pytest.mark.parametrize("launcher", [[sys.executable], [*WHYIDLE, "run", "--out", "run"]])
@pytest.mark.parametrize("package", ["psutil", "numpy"])
def test_no_call_raises_in_an_environment_that_lacks_a_package(project, launcher, package):
    project.write(f"""
        import sys, whyidle
        sys.modules["{package}"] = None
        whyidle.start(object())
        run = whyidle.start("run")
        for _ in range(9):
            with whyidle.span(None), whyidle.step(samples=2):
                assert whyidle.summary() == whyidle.load(run) == {{}}
        print("trained")
    """)
    result = project.call(*launcher, "train.py")
    assert (result.returncode, result.stdout) == (0, "trained\n")
    assert result.stderr.count("whyidle.summary() failed") == 1 and "Traceback" not in result.stderr
    assert whyidle.load(project.path / "run")["steps"]["count"] == 9
