"""Where the time goes, in real processes on a clock that only the job moves."""

import pytest
from support.jobs import VIRTUAL_TIME, kinds, phases

MODEL = """
    model = Costs(forward_ms=10, backward_ms=20)
    optimizer = Update(model, 5)

    def learn(x):
        model(x).sum().backward()
        optimizer.step()
"""
MODEL_MS = {"forward": 10, "backward": 20, "optimizer": 5}


@pytest.fixture
def train(project):
    return lambda source: project.train(VIRTUAL_TIME, MODEL, source)


def test_phases_tile_the_step(train):
    summary = train("""
        for x in slow_batches(20, 2):
            learn(x)
            spend(3)
    """)
    assert phases(summary) == pytest.approx({"input": 2, **MODEL_MS, "residual": 3})
    assert summary["steps"]["time_ms"] == pytest.approx(
        dict.fromkeys(summary["steps"]["time_ms"], 40)
    )
    assert summary["steps"]["samples_per_s"] == pytest.approx(100)
    assert summary["steps"]["clock"] == "host"
    assert kinds(summary) == ["COMPUTE_BOUND"]
    assert summary["verdict"]["severity"] == "info"


def test_the_largest_loss_leads(train, project):
    summary = train("""
        for x in slow_batches(20, 100):  # the loop
            learn(x)
            spend(65)
    """)
    assert kinds(summary) == ["INPUT_BOUND", "RESIDUAL_HEAVY"]
    verdict = summary["verdict"]
    assert verdict == summary["findings"][0]
    assert verdict["severity"] == "critical"
    assert (verdict["lost_ms_per_step"], verdict["speedup"]) == pytest.approx((100, 2))
    assert verdict["where"] == project.line_of("# the loop")
    assert "num_workers" in verdict["fix"]


def test_start_up_and_warm_up_are_kept_apart(train):
    summary = train("""
        next(iter(slow_batches(1, 4)))
        spend(60_000)
        for i, x in enumerate(slow_batches(40, 0)):
            model.forward_ms = {0: 5000, 1: 300, 2: 40}.get(i, 10)
            learn(x)
        spend(60_000)
        model(x)
    """)
    assert summary["steps"]["warmup_count"] == 3
    assert summary["steps"]["time_ms"]["mean"] == pytest.approx(35)
    assert summary["stages_s"]["warmup"] == pytest.approx(5.415)
    assert summary["stages_s"]["steady"] == pytest.approx(37 * 0.035, abs=1e-3)
    assert kinds(summary) == ["COMPUTE_BOUND"]


@pytest.mark.parametrize(("period", "first"), [(10, 2), (2, 1)])
def test_a_recurring_stall_belongs_to_the_steady_state(train, period, first):
    summary = train(f"""
        for i, x in enumerate(slow_batches(41, 0)):
            learn(x)
            if i % {period} == {first}:
                spend(500)
    """)
    assert summary["steps"]["warmup_count"] == 1
    assert phases(summary)["residual"] == pytest.approx(500 / period)
    assert summary["steps"]["time_ms"]["p99"] == pytest.approx(535)
    assert kinds(summary) == ["RESIDUAL_HEAVY"]


@pytest.mark.parametrize(
    "validate",
    [
        "with torch.no_grad(): [model(x) for x in slow_batches(5, 10)]",
        "model.eval(); [model(x) for x in slow_batches(5, 10)]; model.train()",
        "with torch.no_grad(): [model(x) for _ in range(10)]",
    ],
)
def test_validation_is_residual(train, validate):
    summary = train(f"""
        for i, x in enumerate(slow_batches(21, 2)):
            learn(x)
            if i % 5 == 3:
                {validate}
    """)
    assert phases(summary) == pytest.approx({"input": 2, **MODEL_MS, "residual": 20})
    assert summary["steps"]["validation_ms"] == pytest.approx(20)
    assert (summary["verdict"]["kind"], summary["verdict"]["cause"]) == (
        "RESIDUAL_HEAVY",
        "validation",
    )


def test_a_frozen_teacher_is_forward(train):
    summary = train("""
        teacher = Costs(30).eval()
        for x in slow_batches(20, 2):
            with torch.no_grad():
                x = teacher(x)
            learn(x)
    """)
    assert phases(summary) == pytest.approx({"input": 2, **MODEL_MS, "forward": 40, "residual": 0})


def test_a_functional_loss_is_forward_and_other_code_is_not(train):
    summary = train("""
        for x in slow_batches(20, 0):
            output = model(x)
            spend(7)
            loss = nn.MSELoss()(F.log_softmax(output, 1), x)
            spend(3)
            loss.backward()
            spend(1)
            optimizer.step()
    """)
    assert phases(summary) == pytest.approx({"input": 0, **MODEL_MS, "forward": 17, "residual": 4})


def test_a_closure_is_not_the_optimizer(train):
    summary = train("""
        for x in slow_batches(20, 0):
            optimizer.step(lambda: (spend(15), model(x).sum().backward()))
    """)
    assert phases(summary) == pytest.approx({"input": 0, **MODEL_MS, "residual": 15})


def test_loading_with_no_loader_is_residual_and_said_to_be(train):
    summary = train("""
        for step in range(20):
            spend(35)
            learn(torch.ones(4, 8))
    """)
    assert summary["steps"]["phases_ms"]["input"] is None
    assert kinds(summary) == ["RESIDUAL_HEAVY"]
    assert "input wait" in [gap["what"] for gap in summary["not_measured"]]


BACKGROUND = """
    import queue, threading
    ready, wanted = queue.Queue(), threading.Semaphore(0)

    def drain():
        loader = iter(slow_batches(20, 50))
        for _ in range(20):
            wanted.acquire()
            ready.put(next(loader))

    threading.Thread(target=drain).start()
"""


def test_a_background_thread_s_fetches_are_not_the_trainer_s_wait(project):
    source = """
        def fetch_during_forward(*_):
            wanted.release()
            ready.get()
        model.register_forward_hook(fetch_during_forward)
        for step in range(20):
            learn(torch.ones(4, 8))
    """
    summary = project.train(VIRTUAL_TIME, MODEL, BACKGROUND, source)
    assert summary["steps"]["count"] == 20
    assert phases(summary)["input"] == 0
    assert kinds(summary) == ["COMPUTE_BOUND"]


def test_waiting_for_a_background_thread_is_input(project):
    source = """
        for step in range(20):
            wanted.release()
            learn(ready.get())
    """
    summary = project.train(VIRTUAL_TIME, MODEL, BACKGROUND, source)
    assert phases(summary) == pytest.approx({"input": 50, **MODEL_MS, "residual": 0})
    assert kinds(summary) == ["INPUT_BOUND"]


def test_two_steps_are_too_few(train):
    summary = train("for x in slow_batches(2, 500): learn(x)")
    assert summary["steps"]["count"] == 2
    assert kinds(summary) == ["INCOMPLETE_DATA"]


def test_compiling_is_warm_up(project):
    summary = project.train("""
        optimizer, fast = sgd(), torch.compile(model, backend="aot_eager", dynamic=False)
        for step in range(40):
            fast(torch.randn(4 if step < 7 else 5, 8)).sum().backward()
            optimizer.step()
    """)
    assert summary["steps"]["warmup_count"] >= 8
    stages = summary["stages_s"]
    assert 0 < stages["compile"] < stages["warmup"]
    assert 0 < stages["import_torch"] < stages["startup"]
    parts = ("startup", "warmup", "steady", "shutdown")
    assert sum(stages[name] for name in parts) == pytest.approx(stages["total"])
