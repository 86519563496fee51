"""What runs between the model's calls, known by what it does and not by what it is called."""

import pytest

from whyidle.probe.stacks.frames import library_of

LOOP = """
    net = Net(30)
    for step, x in enumerate(batches(41)):
        learn(net, net(x))
        if step % {period} == 1 % {period}:
            chore()  # the call
"""

CHORES = {
    "checkpoint": """
        class Large:
            def __reduce__(self):
                compute({ms})  # blame
                return int, ()
        def chore():
            torch.save(Large(), "state.pt")
    """,
    "checkpoint, then a slow upload": """
        def chore():
            torch.save(net.state_dict(), "state.pt")
            block({ms})  # blame
    """,
    "logging": """
        import logging
        class Remote(logging.Handler):
            def emit(self, record):
                block({ms})  # blame
        logging.getLogger().addHandler(Remote())
        def chore():
            logging.error("a step")
    """,
    "logging, of figures that are slow to work out": """
        def figures():
            spend({ms})  # blame
        def chore():
            print(figures())
    """,
    "gc": """
        def chore():
            collect({ms})  # blame
    """,
    "empty_cache": """
        simulator.stream.empty_cache_s = {ms} / 1000
        def chore():
            torch.sim.empty_cache()  # blame
    """,
    "validation": """
        @torch.no_grad()
        def chore():
            for x in batches({ms} // 10):
                net(x)  # blame
    """,
    "user_code, under a misleading name": """
        def log_and_save_checkpoint():
            spend({ms})  # blame
        chore = log_and_save_checkpoint
    """,
}


@pytest.mark.parametrize("period", [1, 10])
@pytest.mark.parametrize("name", CHORES)
def test_each_cause_has_its_line_period_and_cost(virtual, name, period):
    setup = "nn.Linear(1, 1).to('sim'); from whyidle.probe.stacks import frames"
    setup += "; frames.declare_library(simulator.__file__, 'torch.device')"
    job = virtual(setup, CHORES[name].format(ms=30 * period), LOOP.format(period=period))
    assert job.said == [f"RESIDUAL_HEAVY {name.partition(',')[0]}"]
    assert job.verdict["where"] == job.line()
    assert job.verdict["speedup"] == pytest.approx(2, rel=0.02)
    (cost,) = job.report["costs"]
    assert (cost["ms_per_step"], cost["every_steps"]) == pytest.approx((30, period), rel=0.03)


def test_validation_that_forgets_no_grad(virtual):
    job = virtual("""
        net = Net(30)
        for step in range(41):
            learn(net, net(torch.ones(4, 8)))
            if step % 10 == 5:
                scores = [net(torch.ones(4, 8)) for _ in range(30)]  # blame
    """)
    assert (job.said, job.verdict["where"]) == (["RESIDUAL_HEAVY validation"], job.line())


def test_several_causes_are_ranked_by_their_gain(virtual):
    job = virtual("""
        net = Net(30)
        for step, x in enumerate(batches(41)):
            learn(net, net(x))
            print(block(15))
            spend(2)
            if step % 4 == 0:
                collect(160)
    """)
    assert job.said == ["RESIDUAL_HEAVY gc", "RESIDUAL_HEAVY logging"]
    assert [found["speedup"] for found in job.report["findings"]] == pytest.approx(
        [87 / 47, 87 / 72], rel=0.02
    )
    assert [cost["cause"] for cost in job.report["costs"]] == ["gc", "logging", "user_code"]


@pytest.mark.parametrize(
    ("work", "said"), [("spend", "RESIDUAL_HEAVY user_code"), ("compute", "COMPUTE_BOUND")]
)
def test_python_inside_forward_is_named_and_operators_are_not(virtual, work, said):
    job = virtual(f"""
        class Model(Net):
            def forward(self, x):
                {work}(30)  # blame
                return super().forward(x)
        net = Model(30)
        for x in batches(20):
            learn(net, net(x))
    """)
    assert job.said == [said]
    if work == "spend":
        assert (job.verdict["where"], job.verdict["speedup"]) == (
            job.line(),
            pytest.approx(2, 0.02),
        )


def test_code_between_a_functional_loss_and_backward(virtual):
    job = virtual("""
        net = Net(30)
        for x in batches(20):
            loss = net(x).square()
            print(block(30))  # blame
            learn(net, loss)
    """)
    assert (job.said, job.verdict["where"]) == (["RESIDUAL_HEAVY logging"], job.line())


def test_operators_between_two_models_are_no_batch(virtual):
    job = virtual("""
        encoder, net = Net(15), Net(15)
        for step in range(20):
            hidden = encoder(torch.ones(4, 8))
            mixed = compute(30) or hidden * 2
            learn(net, net(mixed))
    """)
    assert job.said == ["COMPUTE_BOUND"]


def test_collections_inside_the_loader_are_not_its_fault(virtual):
    job = virtual("""
        net = Net(30)
        for x in batches(20, collate_fn=lambda rows: collect(30) or torch.stack(rows)):
            learn(net, net(x))
    """)
    assert job.said == ["RESIDUAL_HEAVY gc"]


def test_the_real_sampler_finds_short_python_work_before_a_call_that_frees_the_gil(real):
    job = real("""
        def tally():
            return [value * value for value in range(20_000)]  # blame
        optimizer, one = sgd(), torch.ones(1)
        for x in batches(30):
            model(x).sum().backward()
            optimizer.step()
            for piece in range(60):
                tally()
                one.add_(1)
    """)
    assert (job.said[0], job.verdict["where"]) == ("RESIDUAL_HEAVY user_code", job.line())


def test_real_collections_are_timed(real):
    job = real("""
        from gc import collect as tidy
        optimizer = sgd()
        for x in batches(8):
            model(x).sum().backward()
            optimizer.step()
            tidy()  # blame
    """)
    assert (job.said[0], job.verdict["where"]) == ("RESIDUAL_HEAVY gc", job.line())


@pytest.mark.parametrize(("model_ms", "slower_ms", "regained_ms"), [(12, 2.5, 2), (200, 50, 5)])
def test_the_forecast_counts_a_cold_start_but_not_steps_that_differ(
    virtual, model_ms, slower_ms, regained_ms
):
    job = virtual(f"""
        net = Net()
        for step, x in enumerate(batches(41)):
            net.ms = {model_ms} + {slower_ms} * bool(step % 5)
            learn(net, net(x))
            spend(100)
    """)
    fixed_ms = job.step_ms / job.verdict["speedup"]
    assert job.step_ms - 100 - fixed_ms == pytest.approx(regained_ms, abs=0.2)


def test_the_compilers_output_is_not_the_users_code():
    assert library_of("/cache/y7/cy7kaxsuslwu3ftsnuonkkffynnvmlt2kb65rqoiienmru543fze.py")
    assert library_of("/project/y7/cy7.py") is None
