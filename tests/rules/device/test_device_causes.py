"""Syncs and copies on the simulator, each forecast checked against its real fix."""

import pytest

LOOP = """
    net = Net(30, "sim")
    for x in batches(30):
        x = x.to("sim", non_blocking=True)
        loss = learn(net, net(x))
        {sync}  # blame
        spend({work_ms})
"""
SYNCS = [
    "loss.item()",
    "loss.cpu()",
    "x.tolist()",
    "x.nonzero()",
    "print(loss)",
    "f'{loss:.2f}'",
    "assert loss == loss",
    "float(loss)",
    "loss.to('cpu')",
    "torch.nonzero(x)",
    "torch.sim.synchronize()",
]


@pytest.mark.parametrize("sync", SYNCS)
def test_a_sync_is_charged_the_idle_time_that_it_causes(virtual, sync):
    job = virtual(LOOP.format(sync=sync, work_ms=20))
    assert job.said == ["SYNC_BOUND", "RESIDUAL_HEAVY user_code"]
    assert job.verdict["where"] == job.line()
    fixed = virtual(LOOP.format(sync="pass", work_ms=20))
    assert fixed.said == ["COMPUTE_BOUND"]
    assert job.verdict["speedup"] == pytest.approx(job.step_ms / fixed.step_ms, rel=0.03)


@pytest.mark.parametrize("sync", ["loss.item()", "torch.nonzero(x)"])
def test_a_sync_that_costs_nothing_is_not_reported(virtual, sync):
    assert virtual(LOOP.format(sync=sync, work_ms=0.5)).said == ["COMPUTE_BOUND"]


def test_dropping_a_sync_hides_no_more_than_the_device_s_work(virtual):
    job = virtual(LOOP.format(sync="loss.item()", work_ms=90))
    assert job.said == ["RESIDUAL_HEAVY user_code", "SYNC_BOUND"]
    assert [f["speedup"] for f in job.report["findings"]] == pytest.approx([4, 120 / 90], rel=0.02)


@pytest.mark.parametrize("sync", ["bool(x.any())", "torch.nonzero(x)"])
def test_syncs_rank_by_idle_time_and_not_by_their_own(virtual, sync):
    job = virtual(f"""
        class Model(Net):
            def forward(self, x):
                simulator.stream.launch(0.025)
                {sync}  # blame
                block(20)
                return self.body(x)
        net = Model(0, "sim")
        net.body = Net(60, "sim")
        for x in batches(20):
            learn(net, net(x.to("sim"))).item()
    """)
    assert (job.said, job.verdict["where"]) == (["SYNC_BOUND"], job.line())
    low, high = job.verdict["speedup_range"]
    assert low <= 105 / 85 <= high * 1.01


def test_slow_launches_on_a_line_that_could_sync_are_no_sync(virtual):
    job = virtual("""
        class Model(Net):
            def forward(self, x):
                x = torch.where(x > 0, x, compute(30) or x)
                return super().forward(x)
        net = Model(0, "sim")
        for x in batches(20):
            learn(net, net(x.to("sim")))
    """)
    assert job.said == ["LAUNCH_BOUND"]


def test_the_real_sampler_sees_a_mask_wait_for_the_device(real):
    job = real("""
        from support import simulator
        class Masks(nn.Linear):
            def forward(self, x):
                simulator.stream.launch(0.1)
                kept = torch.nonzero(x)  # blame
                time.sleep(0.1)
                return super().forward(x)
        optimizer = sgd(net := Masks(8, 8).to("sim"))
        for x in batches(10):
            net(x.to("sim", non_blocking=True)).sum().backward()
            optimizer.step()
    """)
    assert job.line() in [f["where"] for f in job.report["findings"] if f["kind"] == "SYNC_BOUND"]


def test_syncs_in_a_row_are_named_together(virtual):
    job = virtual(LOOP.format(sync="loss.item()  # first\n        x.tolist()", work_ms=20))
    assert job.verdict["where"] == job.line("# first")
    assert job.line() in job.verdict["evidence"]


COPYING = """
    simulator.stream.copy_s_per_byte = {{"pageable": 3e-8, "pinned": 1.5e-8}}
    net, batch, staging = Net(30, "sim"), torch.ones(1 << 15, 8){pin}, torch.ones(1 << 15, 8).to(0)
    for step in range(20):
        x = {copy}  # blame
        learn(net, net(x[:4]))
"""


@pytest.mark.parametrize(
    ("pin", "copy", "cause", "rate"),
    [
        ("", "batch.to('sim')", "pageable", "0.03"),
        ("", "batch.to(0, non_blocking=True)", "pageable", "0.03"),
        (".pin_memory()", "batch.to(device='sim')", "blocking", "0.07"),
        (".pin_memory()", "staging.copy_(batch, True)", "bandwidth", "0.07"),
    ],
)
def test_copies(virtual, pin, copy, cause, rate):
    job = virtual(COPYING.format(pin=pin, copy=copy))
    assert (job.said, job.verdict["where"]) == ([f"H2D_BOUND {cause}"], job.line())
    assert "1.0 MiB" in job.verdict["evidence"]
    assert f"{rate} GB/s" in job.verdict["evidence"]
    assert job.report["hardware"]["limit"] == ("pcie" if cause == "bandwidth" else None)


def test_a_blocking_copy_that_exposes_the_host_s_work(virtual):
    source = """
        net = Net(30, "sim")
        for x in batches(30):
            x = x.to("sim", non_blocking={})  # blame
            spend(20)
            learn(net, net(x))
    """
    job, fixed = virtual(source.format(False)), virtual(source.format(True))
    assert (job.said[0], job.verdict["where"]) == ("H2D_BOUND blocking", job.line())
    assert job.verdict["speedup"] == pytest.approx(job.step_ms / fixed.step_ms, rel=0.03)


def test_python_before_the_first_layer_starves_a_device_that_ends_busy(virtual):
    job = virtual("""
        class Model(Net):
            def forward(self, x):
                spend(60)  # blame
                return self.body(x)
        net = Model(0, "sim")
        net.body = Net(30, "sim")
        for x in batches(20):
            learn(net, net(x.to("sim", non_blocking=True)))
    """)
    assert (job.said, job.verdict["where"]) == (["RESIDUAL_HEAVY user_code"], job.line())
    assert job.verdict["speedup"] == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize(("work_ms", "word"), [(0, "Yes"), (24, "A little"), (60, "No")])
def test_would_a_faster_gpu_help(virtual, work_ms, word):
    source = LOOP.format(sync="pass", work_ms=work_ms)
    job, faster = virtual(source), virtual(source.replace("Net(30", "Net(15"))
    hardware = job.report["hardware"]
    assert hardware["answer"].startswith(f"{word}:")
    assert hardware["faster_gpu_speedup"] == pytest.approx(job.step_ms / faster.step_ms, rel=0.02)
    assert hardware["limit"] == (None if word == "No" else "gpu")


@pytest.mark.gpu
def test_on_cuda(project):
    summary = project.train("""
        optimizer, batch = sgd(model.cuda()), torch.ones(1 << 23, 8)
        model.register_forward_hook(lambda *_: torch.cuda._sleep(int(5e7)))
        for step in range(40):
            x = batch.cuda()  # the copy
            loss = model(x[:4]).sum()
            loss.backward()
            optimizer.step()
            loss.item()  # the sync
            time.sleep(0.02)
    """)
    found = {(each["kind"], each["cause"]): each["where"] for each in summary["findings"]}
    assert found["SYNC_BOUND", None] == project.line_of("# the sync")
    assert found["H2D_BOUND", "pageable"] == project.line_of("# the copy")
