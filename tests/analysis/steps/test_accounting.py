"""Where the time goes, in real processes on a clock that only the job moves."""

import pytest
from support.jobs import NO_SAMPLED_STEPS, PRELUDE, VIRTUAL_TIME, kinds, phases

MODEL = """
    model = Costs(forward_ms=10, backward_ms=20)
    optimizer = Update(model, 5)

    def learn(x):
        model(x).sum().backward()
        optimizer.step()
"""
MODEL_MS = {"forward": 10, "backward": 20, "optimizer": 5}


@pytest.fixture
def train(quick):
    return lambda source: quick(VIRTUAL_TIME, MODEL, source)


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
        for x in slow_batches(20, 100):
            learn(x)
            spend(65)
    """)
    assert kinds(summary) == ["INPUT_BOUND", "RESIDUAL_HEAVY"]
    verdict = summary["verdict"]
    assert verdict == summary["findings"][0]
    assert verdict["severity"] == "critical"
    assert (verdict["lost_ms_per_step"], verdict["speedup"]) == pytest.approx((100, 2))
    assert verdict["where"] == project.line_of("return DataLoader(Slow")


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


# The thread works only while the trainer is blocked on a lock that whyidle cannot see, or in get().
BACKGROUND = """
    import queue, threading
    ready, go, fetched = queue.Queue(), queue.SimpleQueue(), queue.SimpleQueue()

    def drain():
        loader = iter(slow_batches(20, 30))
        for _ in range(20):
            if go.get() == "once the trainer waits":
                while not ready.not_empty._waiters:
                    time.sleep(0.001)
            batch = next(loader)
            spend(20)
            ready.put(batch)
            fetched.put(True)

    threading.Thread(target=drain).start()
"""


def test_a_background_thread_s_fetches_are_not_the_trainer_s_wait(quick):
    source = """
        for step in range(20):
            go.put("now, while the trainer logs")
            fetched.get()
            learn(ready.get())
    """
    summary = quick(VIRTUAL_TIME, MODEL, BACKGROUND, source)
    assert summary["steps"]["count"] == 20
    assert phases(summary) == pytest.approx({"input": 0, **MODEL_MS, "residual": 50})


def test_waiting_for_a_background_thread_is_input_and_for_another_is_not(quick):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        def save(started):
            future = started.get()
            while not future._condition._waiters:
                time.sleep(0.001)
            spend(7)
        saver, started = ThreadPoolExecutor(1), queue.SimpleQueue()
        for step in range(20):
            go.put("once the trainer waits")
            learn(ready.get())
            started.put(future := saver.submit(save, started))
            future.result()
    """
    summary = quick(VIRTUAL_TIME, MODEL, BACKGROUND, source)
    assert phases(summary) == pytest.approx({"input": 50, **MODEL_MS, "residual": 7})
    assert kinds(summary) == ["INPUT_BOUND"]


def test_labelling_the_batch_in_eval_mode_is_forward(train):
    summary = train("""
        for x in slow_batches(20, 2):
            with torch.no_grad():
                model.eval()(x)
            model.train()
            learn(x)
    """)
    assert phases(summary) == pytest.approx({"input": 2, **MODEL_MS, "forward": 20, "residual": 0})


def test_forward_called_directly_is_still_forward(train):
    summary = train("""
        class Whole(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.last = Costs(1), Costs(2)
            def forward(self, x):
                x = self.first(x)
                spend(30)
                return self.last(x)
        whole = Whole()
        with torch.no_grad():
            for request in range(20):
                whole.forward(torch.ones(4, 8))
                spend(4)
    """)
    assert phases(summary) == pytest.approx({"forward": 33, "residual": 4})


def test_a_transform_that_is_a_module_is_not_the_model(train):
    summary = train("""
        class Augment(nn.Module):
            def forward(self, x):
                spend(40)
                return x
        for step in range(20):
            learn(Augment()(torch.ones(4, 8)))
    """)
    assert phases(summary) == pytest.approx({**MODEL_MS, "residual": 40})


@pytest.mark.parametrize("length", [20, 30])
def test_what_follows_the_loop_is_no_step_s(train, length):
    summary = train(f"""
        loader = iter(slow_batches({length}, 0))
        for step in range(20):
            learn(next(loader))
        spend(60_000)
        model(next(loader, torch.ones(4, 8)))
    """)
    assert summary["steps"]["time_ms"]["p99"] == pytest.approx(35)


def test_a_long_first_stage_is_not_warm_up_and_work_outside_steps_is_named(train):
    summary = train("""
        with torch.no_grad():
            features = [model(x) for x in slow_batches(100, 990)]
        for step in range(200):
            model.forward_ms = 1000 if step < 40 else 10
            learn(features[0])
    """)
    assert summary["steps"]["warmup_count"] <= 5
    assert "of work outside the steps" in str(summary["not_measured"])


def test_steps_spread_over_threads_get_no_verdict(train):
    summary = train("""
        from concurrent.futures import ThreadPoolExecutor
        pools = [ThreadPoolExecutor(1) for _ in range(3)]
        for request in range(30):
            pools[request % 3].submit(model, torch.ones(4, 8)).result()
    """)
    assert kinds(summary) == ["INCOMPLETE_DATA"]


def test_a_crashed_device_keeps_its_clock(project):
    project.write(PRELUDE, """
        from support import simulator
        model.register_forward_hook(lambda *_: simulator.stream.launch(0.1))
        optimizer = sgd(model.to("sim"))
        for x in batches(12):
            loss = model(x.to("sim")).sum()
            loss.backward()
            optimizer.step()
            loss.item()
        simulator.Event.query = None
        raise RuntimeError("device-side assert")
    """)  # fmt: skip
    assert project.whyidle("run", "--out", "run", "train.py").returncode == 1
    assert project.summary()["steps"]["clock"] == "device"
    assert kinds(project.summary()) == ["COMPUTE_BOUND"]


def test_the_device_clock_survives_a_change_of_trainer(quick):
    summary = quick("""
        import threading
        from support import simulator
        model.register_forward_hook(lambda *_: simulator.stream.launch(0.05))
        optimizer, x = sgd(model.to("sim")), torch.ones(4, 8).to("sim")
        for check in range(20):
            model(x).sum().item()
        helper = threading.Thread(target=lambda: model(x).sum().backward())
        helper.start()
        helper.join()
        for step in range(12):
            model(x).sum().backward()
            optimizer.step()
            x.sum().item()
    """)
    assert phases(summary)["forward"] >= 49


def test_two_steps_are_too_few(train):
    summary = train("for x in slow_batches(2, 500): learn(x)")
    assert summary["steps"]["count"] == 2
    assert kinds(summary) == ["INCOMPLETE_DATA"]


@pytest.mark.cold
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


def test_one_late_compile_is_left_out_of_the_step_times(quick):
    summary = quick(NO_SAMPLED_STEPS, """
        optimizer, fast = sgd(), torch.compile(model, backend="aot_eager")
        for step in range(40):
            fast(torch.randn(3 if step == 30 else 4, 8)).sum().backward()
            optimizer.step()
    """)  # fmt: skip
    steps = summary["steps"]
    assert steps["timed_count"] == 40 - steps["warmup_count"] - 2  # The last is untimed too.
    assert "steps that compiled again" in str(summary["not_measured"])
