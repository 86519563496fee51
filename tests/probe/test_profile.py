"""`whyidle run --profile`, with the real profiler."""

import pytest
from support.jobs import PRELUDE

import whyidle

LOOP = """
    import os
    optimizer = sgd()
    for step, x in enumerate(batches({steps})):
        model(x).sum().backward()
        optimizer.step()
        {then}
    print("KINETO_LOG_LEVEL" in os.environ)
    print(sum(weights.sum().item() for weights in model.parameters()))
"""


def gaps(summary):
    return {gap["what"]: gap["why"] for gap in summary["not_measured"]}


def test_a_few_steps_are_kept_and_later_ones_are_not_timed(project):
    project.write(PRELUDE, LOOP.format(steps=40, then="time.sleep(0.05 * (step >= 20))"))
    summary = project.record("--profile", "train.py")
    assert "USDT" not in project.result.stderr
    assert project.result.stdout == project.whyidle("run", "train.py").stdout
    steps = summary["steps"]
    assert steps["count"] == 40
    # The step whose operators were recorded is not timed either, unless it fell in the warm-up.
    assert steps["warmup_count"] + steps["timed_count"] in (18, 19)
    assert summary["trace"]["kernels"] == 0
    assert "the profile" not in gaps(summary)
    (trace,) = (project.path / "run/traces").iterdir()
    profiled = whyidle.load(trace)["steps"]
    assert profiled["count"] == 5
    assert summary["trace"]["flops"] == 5 * summary["model"]["flops_per_step"] > 0
    assert profiled["time_ms"]["median"] > 50


@pytest.mark.parametrize("own_step", [2, 7])  # Before whyidle's profile, and during it.
def test_the_jobs_own_profiler_goes_first(project, own_step):
    then = f"""if step == {own_step}:
            with torch.profiler.profile() as own:
                model(x)
            assert any("addmm" in event.name for event in own.events())"""
    project.write(PRELUDE, LOOP.format(steps=16, then=then))
    summary = project.record("--profile-after", "5", "train.py")
    assert (summary["trace"] is None) == (own_step == 2)
    if own_step == 2:
        assert "of its own" in gaps(summary)["the profile"]


def test_workers_validation_and_an_early_evaluation_stay_out_of_it(project):
    project.write(
        PRELUDE,
        """
        def collate(rows):
            assert not torch._C._autograd._profiler_enabled()
            return torch.stack(rows)

        optimizer = sgd()
        for x in batches(12):
            model(x)
        for epoch in range(3):
            for x in batches(6, num_workers=1, collate_fn=collate):
                model(x).sum().backward()
                optimizer.step()
        for _ in range(200):
            model(x)
        assert not torch._C._autograd._profiler_enabled()
        """,
    )
    # The first try meets a fork before it has a whole step, and the second meets the model calls.
    steps = project.record("--profile-after", "12", "train.py")["steps"]
    # Which of such short steps pass for warm-up depends on the machine's noise.
    assert steps["timed_count"] > 0
    assert steps["timed_count"] + steps["warmup_count"] >= 7
    (trace,) = (project.path / "run/traces").iterdir()
    assert "Optimizer.step" in trace.read_text()


def test_steps_on_a_thread_are_not_profiled(project):
    project.write(
        PRELUDE,
        """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor() as pool:
            pool.submit(lambda: [model(x) for x in batches(8)]).result()
        """,
    )
    assert "main thread" in gaps(project.record("--profile-after", "5", "train.py"))["the profile"]


@pytest.mark.gpu
def test_a_real_cards_kernels_are_folded_in(project):
    pytest.importorskip("msgspec")
    project.write(
        PRELUDE,
        """
        model, x = nn.Linear(4096, 4096).cuda(), torch.randn(4096, 4096, device="cuda")
        optimizer = sgd(model)
        for _ in range(40):
            model(x).mean().backward()
            optimizer.step()
        """,
    )
    summary = project.record("--profile", "train.py")
    (device,) = summary["trace"]["devices"]
    assert device["steady_busy_us"] > 0.8 * device["steady_us"]
    assert summary["verdict"]["kind"] == "COMPUTE_BOUND"
