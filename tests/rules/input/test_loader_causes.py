"""What a slow loader is made of, and what would cure it."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support.jobs import PRELUDE

from whyidle.model.readings import Series
from whyidle.rules.input.input_bound import _limiting_wait

LOOP = """
    net = Net(30)
    for x in DataLoader(Data(), batch_size=4, **globals().get("options", {})):  # the loader
        learn(net, net(x))
"""


def data(body, method="__getitem__(self, index)", base="Dataset", result="return torch.ones(8)"):
    return f"""
        class Data(torch.utils.data.{base}):
            def __len__(self):
                return 80
            def {method}:
                {body}
                {result}
    """


def with_cores(job, cores):
    usage = job.run.processes[0].usage
    columns = {**usage.columns}
    for name in ("allowed_cores", "machine_cores"):
        columns[name] = np.full(len(usage.unix_s), cores)
    columns["quota_cores"] = np.full(len(usage.unix_s), np.nan)
    job.run.processes[0].usage = Series(usage.unix_s, columns)
    return job


@pytest.mark.parametrize(("work", "cause"), [("block", "storage"), ("spend", "preprocessing")])
@pytest.mark.parametrize(
    ("per_call_ms", "shape"),
    [
        (15, {}),
        (60, {"method": "__getitems__(self, indices)", "result": "return [torch.ones(8)] * 4"}),
    ],
)
def test_blocked_time_is_told_from_cpu_work(virtual, work, cause, per_call_ms, shape):
    job = virtual(data(f"{work}({per_call_ms})  # blame", **shape), LOOP)
    assert job.said == [f"INPUT_BOUND {cause}"]
    assert job.verdict["where"] == job.line()
    assert (job.verdict["lost_ms_per_step"], job.verdict["speedup"]) == pytest.approx((60, 3))
    assert job.report["loader"]["batch_ms"][cause] == pytest.approx(60)


def test_an_iterable_data_set(virtual):
    source = """
        class Data(torch.utils.data.IterableDataset):
            def __iter__(self):
                for _ in range(80):
                    spend(3)
                    block(12)  # blame
                    yield torch.ones(8)
    """
    job = with_cores(virtual(source, LOOP), 8)
    assert (job.said, job.verdict["where"]) == (["INPUT_BOUND storage"], job.line())
    assert "get_worker_info" in job.verdict["fix"]


def test_waiting_for_a_core_is_not_storage(virtual):
    job = virtual(data("wait_for_a_core(20); spend(5); block(1)"), LOOP)
    assert job.said == ["INPUT_BOUND preprocessing"]
    assert job.report["loader"]["batch_ms"] == pytest.approx(
        {"storage": 4, "preprocessing": 20, "collate": 0, "waiting_for_core": 80}
    )


def test_each_transform_is_timed_and_the_slowest_named(virtual):
    source = """
        class Crop:
            def __call__(self):
                spend(3)
        def warp():
            spend(12)  # blame
    """
    job = virtual(source, data("[step() for step in (Crop(), warp)]"), LOOP)
    assert job.verdict["where"] == job.line()
    assert job.verdict["evidence"].startswith(f"{job.line()} warp, called from")
    assert "of the 60.0 ms that a batch costs" in job.verdict["evidence"]
    assert list(job.report["loader"]["parts_ms"].values()) == pytest.approx([48, 12], rel=0.05)


@pytest.mark.parametrize("work", ["spend", "block"])
def test_collate(virtual, work):
    source = f"""
        def gather(rows):
            {work}(40)  # blame
            return torch.stack(rows)
        options = {{"collate_fn": gather}}
    """
    job = with_cores(virtual(source, data("spend(2.5)"), LOOP), 1)
    assert (job.said, job.verdict["where"]) == (["INPUT_BOUND collate"], job.line())
    assert job.verdict["speedup"] >= 80 / 40  # What the data set costs may remain.


def test_a_slow_sampler(virtual):
    source = """
        def order():
            for index in range(80):
                spend(10)  # blame
                yield index
        options = {"sampler": order()}
    """
    job = virtual(source, data("pass"), LOOP)
    assert (job.said, job.verdict["where"]) == (["INPUT_BOUND preprocessing"], job.line())
    assert "num_workers" not in job.verdict["fix"]


def test_advice_follows_the_cores(virtual):
    job = virtual(data("spend(30)"), LOOP)  # 120 ms a batch, for a model that takes 30.
    fix = with_cores(job, 16).verdict["fix"]
    assert fix == f"DataLoader(num_workers=5, persistent_workers=True) at {job.line('# the l')}"
    assert job.report["hardware"]["limit"] is None

    verdict = with_cores(job, 2).verdict
    assert verdict["fix"].startswith("DataLoader(num_workers=2,")
    assert "For more, do less work" in verdict["fix"]
    assert verdict["fix_speedup"] == pytest.approx(2, rel=0.05)
    assert (verdict["fix_speedup"], verdict["speedup"]) == pytest.approx((2, 5), rel=0.05)

    assert "workers" not in with_cores(job, 1).verdict["fix"]
    assert job.report["hardware"]["limit"] == "cores"


def test_blocked_workers_need_no_cores_of_their_own(virtual):
    job = with_cores(virtual(data("block(30)"), LOOP), 1)
    assert "num_workers=5" in job.verdict["fix"]


@pytest.mark.parametrize(("work", "cause"), [("block", "storage"), ("compute", "preprocessing")])
@pytest.mark.parametrize(
    "loop",
    [
        "for step in range(20):\n    x, y = made()\n    learn(net, net(x))",
        "for batch in (made() for _ in range(20)):\n    x = batch[0] * 2\n    learn(net, net(x))",
        "x = made()\nfor _ in range(20):\n    out = net(x[0])\n    x = made()\n    learn(net, out)",
        "def step(x):\n    learn(net, net(x))\nfor _ in range(20):\n    step(made()[0])",
    ],
)
def test_batches_made_by_hand_are_input(virtual, work, cause, loop):
    source = f"""
        net = Net(30)
        def made():
            {work}(30)  # blame
            return torch.ones(4, 8), None
    """
    job = virtual(source, loop)
    assert (job.said, job.verdict["where"]) == ([f"INPUT_BOUND {cause}"], job.line())
    assert job.report["steps"]["phases_ms"]["input"] == pytest.approx(30, rel=0.05)


IN_WORKERS = """
    def slow(values):
        {work}  # blame
    class Data(Dataset):
        def __len__(self):
            return 48
        def __getitem__(self, index):
            slow(range(400_000))
            return index
    if __name__ == "__main__":
        optimizer = sgd()
        # No tensors. Handing one over takes several turns of each process, so load slows it most.
        options = dict(collate_fn=len, multiprocessing_context="{method}")
        for rows in DataLoader(Data(), 4, num_workers=1, **options):
            model(torch.ones(rows, 8)).sum().backward()
            optimizer.step()
"""


@pytest.mark.parametrize(
    ("method", "work", "cause"),
    [
        ("fork", "time.sleep(0.05)", "storage"),
        ("spawn", "return [value * value for value in values]", "preprocessing"),
        pytest.param("forkserver", "time.sleep(0.05)", "storage", marks=pytest.mark.slow),
    ],
)
def test_inside_real_workers(project, method, work, cause):
    project.write(PRELUDE, IN_WORKERS.format(method=method, work=work))
    summary = project.record("train.py")
    verdict = summary["verdict"]
    assert (verdict["kind"], verdict["cause"]) == ("INPUT_BOUND", cause)
    assert verdict["where"] == project.line_of("# blame")
    assert len(summary["ranks"]) == 1


@pytest.mark.parametrize(("batch_ms", "expected"), [(41, "making"), (5, "handoff")])
def test_a_workers_start_is_no_room_for_a_quicker_hand_off(batch_ms, expected):
    waits_ms = {"making": 14, "handoff": 23, "worker_startup": 14, "sampling": 0}
    waits = SimpleNamespace(waits_ms=waits_ms, step_ms=batch_ms)
    assert _limiting_wait(SimpleNamespace(step=SimpleNamespace(ms=54)), waits) == expected


def test_workers_that_start_slowly_in_each_epoch(real):
    job = real("""
        optimizer, connect = sgd(), lambda _: time.sleep(0.3)
        options = dict(collate_fn=len, worker_init_fn=connect)
        loader = DataLoader(range(3), num_workers=1, **options)  # blame
        for epoch in range(5):
            for rows in loader:
                model(torch.ones(rows, 8)).sum().backward()
                optimizer.step()
    """)
    assert (job.said, job.verdict["where"]) == (["INPUT_BOUND worker_startup"], job.line())
    assert "persistent_workers=True" in job.verdict["fix"]


def test_a_batch_that_is_slow_to_hand_over(real):
    job = real("""
        class Heavy:
            def __reduce__(self):
                return time.sleep, (0.05,)
        optimizer = sgd()
        for x, _ in batches(12, num_workers=2, collate_fn=lambda rows: (rows[0], Heavy())):
            model(x).sum().backward()
            optimizer.step()
    """)
    assert job.said == ["INPUT_BOUND handoff"]
    assert job.report["verdict"]["fix"].startswith("Return a few large tensors")


def test_workers_that_cost_more_than_they_save_are_dropped(real, monkeypatch):
    # Scaled up with the job's hand-off, so that the machine's noise decides nothing.
    monkeypatch.setattr("whyidle.rules.input.worker_forecast.USUAL_HANDOFF_MS", 100)
    job = real("""
        class Parcel:
            def __reduce__(self):
                return time.sleep, (0.05,)
        optimizer = sgd()
        for _ in DataLoader(range(20), num_workers=1, collate_fn=lambda rows: Parcel()):  # blame
            model(torch.ones(4, 8)).sum().backward()
            optimizer.step()
    """)
    assert job.said == ["INPUT_BOUND handoff"]
    assert job.verdict["fix"].startswith(f"DataLoader(num_workers=0) at {job.line()}")
    assert job.verdict["speedup"] > 2


def test_the_loader_is_the_next_bottleneck(virtual):
    job = virtual("""
        import support.virtual_workers
        support.virtual_workers.handoff_ms = 1
        def gather(rows):
            block(50)
            return torch.stack(rows)
        net = Net(6)
        for x in batches(12, num_workers=1, collate_fn=gather):
            learn(net, net(x))
            spend(100)
    """)
    found = next(f for f in job.report["findings"] if f["cause"] == "user_code")
    batch_ms = job.report["loader"]["batch_ms"]
    floor_ms = sum(batch_ms.values()) - batch_ms["waiting_for_core"]
    assert floor_ms == pytest.approx(50)
    assert found["speedup"] == pytest.approx(job.step_ms / floor_ms)
    assert "the loader would set the pace" in found["evidence"]


def test_many_epochs_leave_few_journals(real):
    job = real("""
        loader = batches(1, num_workers=1)
        for epoch in range(24):
            for x in loader:
                model(x)
    """)
    assert len(list(job.script.parent.glob("recordings/*"))) == 1 + 16


@pytest.mark.slow
def test_so_do_workers_from_a_fork_server(project):
    summary = project.train("""
        if __name__ == "__main__":
            multiprocessing.set_forkserver_preload(["torch"])
            loader = batches(1, num_workers=1, multiprocessing_context="forkserver")
            for epoch in range(24):
                for x in loader:
                    model(x)
    """)
    assert summary["loader"]["workers"] == 1
    # Besides the workers', there are the launcher's, the job's and the fork server's.
    assert 2 + 16 <= len(list(project.path.glob("run/recordings/*.journal"))) <= 3 + 16


def test_a_hand_written_prefetch_thread_is_followed(real):
    job = real("""
        import queue, threading
        ready, optimizer = queue.Queue(2), sgd()
        def produce():
            while True:
                time.sleep(0.05)  # blame
                ready.put(torch.ones(4, 8))
        threading.Thread(target=produce, daemon=True).start()
        for step in range(20):
            x = ready.get()
            model(x).sum().backward()
            optimizer.step()
    """)
    assert (job.said[0], job.verdict["where"]) == ("INPUT_BOUND storage", job.line())


def test_a_modest_wait_with_no_one_cure_is_only_noted(virtual):
    source = 'options = {"collate_fn": lambda rows: spend(4) or torch.stack(rows)}'
    job = with_cores(virtual(source, data("spend(1)"), LOOP), 1)
    assert [found["severity"] for found in job.report["findings"]] == ["info", "info"]


def test_unseen_workers_are_said_to_be(virtual):
    job = virtual(data("block(15)"), LOOP)
    process = job.run.processes[0]
    process.timelines = [replace(timeline, fetches=None) for timeline in process.timelines]
    assert job.said == ["INPUT_BOUND"]
    assert "the inside of the loader" in [gap["what"] for gap in job.report["not_measured"]]


def test_the_gain_of_a_hand_off_includes_freeing_the_batch(real):
    job = real("""
        def arrive():
            time.sleep(0.04)
            return Unmapped()
        class Unmapped:
            __del__ = staticmethod(__import__("functools").partial(time.sleep, 0.02))
        class Parcel:
            def __reduce__(self):
                return arrive, ()
        sys.modules["__main__"].arrive = arrive
        optimizer = sgd()
        for _ in batches(25, num_workers=1, collate_fn=lambda rows: Parcel()):
            model(torch.ones(4, 8)).sum().backward()
            optimizer.step()
    """)
    found = next(f for f in job.report["findings"] if f["kind"] == "INPUT_BOUND")
    gained_ms = job.step_ms * (1 - 1 / found["speedup"])
    assert gained_ms > job.report["steps"]["phases_ms"]["input"] + 5


def test_a_loader_that_accelerate_rebuilds_keeps_the_users_line(real):
    job = real(
        """
        from accelerate import Accelerator
        own = DataLoader(torch.ones(80, 8), 4)  # blame
        net, optimizer, loader = Accelerator(cpu=True).prepare(model, sgd(), own)
        for x in loader:
            net(x).sum().backward()
            optimizer.step()
        """
    )
    assert job.report["loader"]["where"] == job.line()
