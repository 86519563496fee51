"""A long job has events at few of its marks, and must get the report that all would give."""

import functools
import json
from collections import Counter
from itertools import repeat

import numpy as np
import pytest
from support import cluster
from support.jobs import NO_SAMPLED_STEPS, PRELUDE, Project, kinds, need_the_simulator, phases
from support.sparse_events import device_rows, runtime_calls

from whyidle.analysis.steps.device_clock import device_times
from whyidle.analysis.steps.step_stats import step_table_of
from whyidle.journal import marks
from whyidle.last_steps import LastSteps
from whyidle.model.timeline import DeviceMarks, Timeline
from whyidle.probe.event_schedule import EventSchedule

# The device takes 1.5 ms for forward, 3 for backward and 0.5 for the update, times `scale`.
JOB = """
import json, random
from whyidle.probe import event_schedule
from whyidle.probe.metadata.loss_values import losses
event_schedule.FIRST_STEPS = {first_steps}
{set_up}
calls, device, chance = simulator.count_calls(), simulator.stream, random.Random(0)
device.depth, scale, forward_ms = {depth}, 1, 1.5

def launch(ms, host_ms=0.1):
    for _ in range(2):
        compute(host_ms / 2)
        device.launch(ms / 2000)

class Work(torch.autograd.Function):
    @staticmethod
    def forward(context, weight):
        launch(forward_ms * scale)
        return weight.view(())

    @staticmethod
    def backward(context, gradient):
        launch(3 * scale)
        return gradient.view(1)

class Layer(nn.Module):
    def forward(self):
        launch(0.01, host_ms=0.55)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.layer = nn.Parameter(torch.ones(1, device="sim")), Layer()

    def forward(self, x):
        {in_forward}
        return Work.apply(self.weight)

class Optimizer(torch.optim.Optimizer):
    add_param_group = torch.optim.Optimizer.add_param_group.__wrapped__

    def step(self):
        launch(0.5)

class Batches(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        for _ in range(self.count):
            block({input_ms})
            yield batch

def save():
    block(150)

net, batch, step = Model(), torch.ones(4), 0
optimizer = Optimizer(net.parameters(), {{}})
for epoch in range({epochs}):
    for x in DataLoader(Batches({steps} // {epochs}), batch_size=None):
        step += 1
        if step == {steps} // 2:
            calls.clear()
        {before}
        loss = net(x.to("sim", non_blocking={non_blocking}))
        {between}
        loss.backward()
        net.weight.grad = None
        if step % {passes} == 0:
            optimizer.step()
        {after}
device.drain()
block(0.01)  # The clock rounds to microseconds, and may be short of the last event.
open("calls.json", "w").write(json.dumps(calls))
"""
USUAL = {
    **{"steps": 400, "epochs": 1, "passes": 1, "input_ms": 0.1, "depth": 1024},
    **{"non_blocking": True, "first_steps": 20},
    **dict.fromkeys(("set_up", "before", "between", "after", "in_forward"), "pass"),
}
VARIES = "scale = chance.uniform(0.4, 1.6)"
LATE_WORK = "step < 50 or step % 64 or launch(200)"
VALIDATES = """if step % 50 == 0:
            with torch.no_grad():
                for x in DataLoader(Batches(60), batch_size=None):
                    net(x.to("sim")).item()"""

# What differs from the usual job, and the findings.
JOBS = {
    "a rare stall after a sync": (
        {"steps": 240, "before": VARIES, "after": "loss.item(); step % 45 or save()"},
        "RESIDUAL_HEAVY",
    ),
    "a sync": ({"after": "loss.item()"}, "COMPUTE_BOUND"),
    "a copy": ({"non_blocking": False}, "COMPUTE_BOUND"),
    "no sync": ({"before": VARIES, "input_ms": 3, "depth": 64}, "COMPUTE_BOUND"),
    "a blocking copy": ({"before": VARIES, "non_blocking": False}, "COMPUTE_BOUND"),
    "a rare sync": ({"before": VARIES, "after": "step % 10 or loss.item()"}, "COMPUTE_BOUND"),
    "a sync before backward": ({"before": VARIES, "between": "loss.item()"}, "COMPUTE_BOUND"),
    "a sync with no mark": (
        {"before": VARIES, "after": "torch.sim.synchronize(); loss.item()"},
        "COMPUTE_BOUND",
    ),
    "rare work on the device": (
        {"after": "step % 10 or launch(20); loss.item()"},
        None,
    ),
    "rare work that the next copy waits for": (
        {"non_blocking": False, "after": "loss.item(); step % 4 or launch(12)"},
        "RESIDUAL_HEAVY",
    ),
    "such work in no fully timed step": (
        {"non_blocking": False, "after": f"loss.item(); {LATE_WORK}"},
        "RESIDUAL_HEAVY",
    ),
    "such work beside a loader": (
        {"input_ms": "chance.expovariate(0.7)", "after": "loss.item(); step % 10 or launch(30)"},
        "RESIDUAL_HEAVY",
    ),
    "small batches that starve the device": (
        {
            "before": "scale = chance.choice([0.01, 0.01, 3])",
            **{"in_forward": "compute(3)", "after": "loss.item()"},
        },
        "SYNC_BOUND",
    ),
    "a stall that the queue half hides": ({"after": "step % 70 or save()", "depth": 96}, None),
    "a slow loader": ({"before": VARIES, "input_ms": 9}, "INPUT_BOUND"),
    "a loader that keeps pace": ({"before": VARIES, "input_ms": "chance.expovariate(0.2)"}, None),
    "slow epoch starts": ({"epochs": 8, "input_ms": "0.1 + 200 * (_ == 0)", "depth": 32}, None),
    "accumulation": ({"before": VARIES, "passes": 4, "steps": 1200, "input_ms": 6}, "INPUT_BOUND"),
    "validation": ({"after": VALIDATES}, "RESIDUAL_HEAVY"),
    "a late slowdown": (
        {"steps": 900, "before": "forward_ms = 1.5 + 6 * (step > 600)", "after": "loss.item()"},
        None,
    ),
    "slow launches": ({"before": "scale = 0.001", "in_forward": "compute(2)"}, None),
    "a starved start": (
        {"in_forward": "[self.layer() for _ in range(10)]", "after": "loss.item()"},
        None,
    ),
    "a long update after accumulation": (
        {
            **{"passes": 3, "steps": 900, "before": VARIES, "non_blocking": False},
            "after": "step % 3 or launch(8, host_ms=1.5)",
        },
        None,
    ),
    "drift": ({"before": "device.drift = 2e-4", "after": "loss.item(); spend(3)"}, None),
}

# The device's unusual work gets these an event at most marks.
WATCHED = [name for name in JOBS if "work" in name]


@pytest.fixture(scope="module")
def run(simulator_scripts, tmp_path_factory):
    need_the_simulator()

    @functools.cache
    def run_once(name, **changes):
        project = Project(tmp_path_factory.mktemp("sampled"))
        script = JOB.format(**USUAL | JOBS[name][0] | changes)
        return simulator_scripts.run(project, [script], virtual=True)

    return run_once


def findings(report):
    return [(each["kind"], each["cause"]) for each in report["findings"]]


@pytest.mark.parametrize(
    "name",
    [
        name if name == next(iter(JOBS)) else pytest.param(name, marks=pytest.mark.slow)
        for name in JOBS
    ],
)
def test_few_events_give_the_same_report_as_all(run, name):
    jobs = run(name), run(name, first_steps=10**9)
    few, every = (job.report for job in jobs)
    tables = [step_table_of(job.run.processes[0]) for job in jobs]
    counts = [len(table.timeline.device_marks.mark) for table in tables]
    assert counts[0] < 0.45 * counts[1] or name in WATCHED
    assert findings(few) == findings(every)
    assert JOBS[name][1] in (None, kinds(few)[0])
    step_ms = every["steps"]["time_ms"]["mean"]
    assert few["steps"]["time_ms"]["mean"] == pytest.approx(step_ms, rel=0.005)
    assert sum(phases(few).values()) == pytest.approx(few["steps"]["time_ms"]["mean"])
    assert phases(few) == pytest.approx(phases(every), abs=0.03 * step_ms)


def test_the_last_steps_need_no_fully_timed_one_among_them(run):
    name = next(iter(JOBS))
    jobs = run(name), run(name, first_steps=10**9)
    table = step_table_of(jobs[0].run.processes[0])
    events = table.timeline.device_marks
    assert (events.pending_us[events.mark >= table.steps.edges[-22]] < 0).all()
    few, every = (LastSteps(job.script.parent, 20).report() for job in jobs)
    assert phases(few) == pytest.approx(phases(every), abs=0.15)


@pytest.mark.parametrize("name", ["a sync", pytest.param("a copy", marks=pytest.mark.slow)])
def test_a_plain_step_makes_about_eight_calls_into_the_runtime(run, name):
    job = run(name, steps=240, set_up=NO_SAMPLED_STEPS + "losses.due_pass = 10**9")
    calls = Counter(json.loads((job.script.parent / "calls.json").read_text()))
    assert 1 <= calls["record"] / 120 < 1.25
    assert calls["current_stream"] / 120 < 1.1
    assert runtime_calls(calls) / 120 < 8.5


@pytest.mark.slow
def test_work_that_begins_after_the_last_fully_timed_step_is_not_taken_for_the_models(run):
    job = run("a sync", steps=370, after="step < 330 or launch(6); loss.item()")
    last = phases(LastSteps(job.script.parent, 20).report())
    assert last["residual"] == pytest.approx(6, rel=0.1)


def test_a_stream_that_changes_within_a_step_is_followed_between_timed_steps(virtual):
    need_the_simulator()
    virtual(
        NO_SAMPLED_STEPS,
        """
        from whyidle.probe import event_schedule
        event_schedule.FIRST_STEPS = 2
        streams, used, record = ["main"], [], simulator.Event.record
        torch.sim.current_stream = lambda device: streams[-1]
        simulator.Event.record = lambda event, on=None: (used.append(on), record(event))
        net, tower = Net(30, "sim"), Net(3, "sim")
        for x in batches(12):
            streams.append("side")
            tower(x := x.to("sim", non_blocking=True))
            streams.pop()
            learn(net, net(x))
            assert used[-1] == "main"
    """,
    )


def test_a_sampled_step_is_not_read_while_an_earlier_stream_is_busy(virtual):
    need_the_simulator()
    virtual("""
        from whyidle.probe.model import scope_clock
        clock = scope_clock.DeviceClock(simulator.DEVICE, 0)
        simulator.stream.launch(1)
        clock.enter(0, 0)
        simulator.stream.free_at = 0  # As on an idle stream.
        clock.enter(1, 0)
        clock.finish(True)
        clock.read_if_done()
        assert scope_clock.unread == [clock]
    """)


def test_made_up_journals_have_the_events_that_the_probe_would_record():
    codes = np.array([code for code, _ in cluster._STEP])
    lengths_us = np.tile([4000, 0, 900, 0, 9000, 0, 9000, 5000, 0, 2000, 300], (400, 1))
    lengths_us[[150, 151, 333], [0, 0, 10]] = 50_000
    host_us = lengths_us.cumsum() - lengths_us.ravel()
    schedule = EventSchedule()
    reasons = map(schedule.reason_for, np.tile(codes, 400).tolist(), repeat(0), host_us.tolist())
    expected = [(at, reason) for at, reason in enumerate(reasons) if reason is not None]
    assert list(zip(*device_rows(codes, host_us), strict=True)) == expected


RANKS = """
from support.nccl_ranks import *
from whyidle.probe import event_schedule
event_schedule.FIRST_STEPS = {first_steps}

def train(rank):
    net = DDP(Net(forward_s=0.004))
    optimizer = sgd(net)
    for step, x in enumerate(batches(120)):
        {trouble}
        loss = learn(optimizer, net(x))
        if step % 10 == 9:
            loss.item()
on_ranks(2, train)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "trouble",
    [
        "pass",
        "net.module.forward_s = 0.004 * (1 + rank)",
        "net.module.forward_s = 0.004 * (1 + 2 * (step % 2 == rank))",
        "time.sleep(0.3 * (rank == 1 and step % 30 == 15))",
    ],
)
def test_ranks_are_compared_as_with_every_event(virtual, trouble):
    need_the_simulator()
    few, every = (
        virtual(NO_SAMPLED_STEPS, RANKS.format(first_steps=count, trouble=trouble)).report
        for count in (10, 10**9)
    )
    assert findings(few) == findings(every)
    assert few["verdict"]["rank"] == every["verdict"]["rank"]
    for rank, expected in zip(few["ranks"], every["ranks"], strict=True):
        assert rank["waiting_ms"] == pytest.approx(expected["waiting_ms"], rel=0.05, abs=0.05)


@pytest.mark.slow
def test_a_hang_in_a_step_with_few_events_names_the_rank_that_never_arrived(project):
    need_the_simulator()
    trouble = """network.timeout_s = 6 if step > 19 else 600
        time.sleep(600 * (rank == 1 and step == 25))  # blame"""
    project.write(PRELUDE, RANKS.format(first_steps=10, trouble=trouble))
    project.whyidle("run", "--out", "run", "--hang-after", "3", "train.py")
    verdict = project.summary()["verdict"]
    assert (verdict["kind"], verdict["rank"]) == ("HANG", 1)
    assert verdict["where"] == project.line_of("# blame")
    assert "Rank 0 waited for it in DDP's gradient all-reduce" in verdict["evidence"]


def test_the_events_of_lost_marks_do_not_shift_the_clock():
    host_us = np.arange(100) * 1000
    code = np.zeros(100, np.uint16)
    events = DeviceMarks(np.arange(100), host_us - 77, np.zeros(100, int))
    host_us[40:60] = host_us[60]
    code[40:60] = marks.BREAK << marks.SUBJECT_SHIFT
    reached_us = device_times(Timeline(host_us, code, code, code), events).reached_us
    assert reached_us[:40] == pytest.approx(host_us[:40], abs=1)
