"""MEMORY_CREEP names what keeps the memory and its line, and one-off rises are no leak."""

import sys

import numpy as np
import pytest

from whyidle.analysis.machine.creep import find_creep
from whyidle.model.readings import Series
from whyidle.probe.leaks.objects import locals_of

MIB = 1 << 20

# The host's memory is made up, so that it does not depend on the allocator or take time to fill.
GROWING = """
    import collections, functools, queue, numpy as np
    from whyidle.probe.metadata import procfs
    from whyidle.probe.recorder import recorder
    from whyidle.probe.stacks.sampler import sampler
    sampler.sample = lambda *_: None
    net = Net(1000)
    procfs.anonymous_bytes = lambda: recorder.clock_ns() // 10**9 * (4 << 20)
    def big(): return torch.empty(1 << 20)
    def train(each_step):
        for step, x in enumerate(batches(24)):
            learn(net, net(x))
            each_step(step, x)
"""

LEAKS = {
    "a global, beside a small list and a line before the loop": ("`kept`", """
        kept, losses = [], []
        kept.append(big())
        for x in batches(24):
            losses.append(learn(net, net(x)).item())
            kept.append({"output": big()})  # blame
    """),
    "a local, through a helper": ("`history`", """
        def record(history):
            history.append(np.empty(4 << 20, "u1"))  # blame
        def main():
            history = collections.deque()
            train(lambda *_: record(history))
        main()
    """),
    "an attribute, whose name another class has too": ("`self.seen[...]`", """
        class Log:
            def __init__(self): self.seen = {"outputs": [], "steps": []}
            def add(self, step, x):
                self.seen["steps"].append(step)
                self.seen["outputs"].append(bytes(4 << 20))  # blame
        class Other:
            def add(self): self.seen["outputs"].append(1)
        train(Log().add)
    """),
    "a dict in a hook's closure": ("`by_call`", """
        def watch(module):
            by_call = {}
            def hook(*_):
                by_call[len(by_call)] = big()  # blame
            module.register_forward_hook(hook)
        watch(net)
        train(lambda *_: None)
    """),
    "a cache": ("`load()`", """
        @functools.cache  # blame
        def load(step): return big()
        train(lambda step, x: load(step))
    """),
    "a library's object": ("`waiting`", """
        waiting = queue.Queue()
        train(lambda *_: waiting.put(big()))  # blame
    """),
    "one tensor": ("one Tensor", """
        everything = torch.empty(1)
        for step, x in enumerate(batches(24)):
            learn(net, net(x))
            everything = everything.new_empty((step + 1) << 20)  # blame
    """),
    "graphs in a list": ("autograd graphs", """
        scores = []
        def score(step, x):
            scores.append(F.linear(torch.empty(1 << 13, 8), net.weight).mean())  # blame
        train(score)
    """),
    "a sum of losses": ("`total` keeps the autograd graph", """
        def main():
            total = 0
            for x in batches(24):
                loss = net(x).sum()
                learn(net, loss)
                total += loss  # blame
        main()
    """),
    "a meter": ("`self.sum` keeps the autograd graph", """
        class Meter:
            sum = 0
            def update(self, loss):
                self.last = loss
                self.sum = 0.1 * loss + 0.9 * self.sum  # blame
                self.mean = self.sum / 2
        meter = Meter()
        train(lambda step, x: meter.update(F.linear(x, net.weight).sum()))
    """),
}  # fmt: skip


def creep_in(job):
    return next(each for each in job.report["findings"] if each["kind"] == "MEMORY_CREEP")


@pytest.mark.parametrize("name", LEAKS)
def test_the_line_that_keeps_the_memory(virtual, name):
    words, script = LEAKS[name]
    job = virtual(GROWING, script)
    found = creep_in(job)
    assert (found["cause"], found["where"]) == ("host", job.line())
    assert words in found["evidence"]
    assert (".detach()" in found["fix"]) == ("graph" in words)


@pytest.mark.parametrize(
    "script",
    [
        # What grows is too small, or is a view of the same data each time.
        "steps = []; train(lambda step, x: steps.append(step))",
        "data, rows = big(), []; train(lambda step, x: rows.append(data[step]))",
        "kept = []\ndef a(): kept.append(big())\ndef b(): kept.append(1)\ntrain(lambda *_: a())",
        # What grows is emptied now and then.
        "a = []; train(lambda i, x: a.append([i, big()][bool(a)]) if i != 7 else a.clear())",
        # The file is edited while the job runs.
        "kept = []; os.utime(big.__code__.co_filename); train(lambda *_: kept.append(big()))",
    ],
)
def test_no_line_where_it_is_in_doubt(virtual, script):
    assert creep_in(virtual(GROWING, script))["where"] is None


def test_on_a_device_with_no_sync(virtual):
    job = virtual("""
        simulator.count_memory()
        net, outputs, losses = Net(100, "sim"), [], []
        for x in batches(40):
            losses.append(net(x.to("sim")).sum())
            learn(net, losses[-1])
            outputs.append(torch.empty(1 << 18, device="sim"))  # blame
        assert simulator.stream.synchronize_calls == 0
    """)
    assert (creep_in(job)["cause"], creep_in(job)["where"]) == ("device", job.line())


def test_a_graph_that_keeps_a_device_s_memory(virtual):
    job = virtual("""
        class Fused(torch.autograd.Function):  # As torch.compile's graph is.
            @staticmethod
            def forward(context, weight):
                context.save_for_backward(torch.empty(1 << 18, device="sim"))
                return weight.sum()
        simulator.count_memory()
        net, totals = Net(100, "sim"), {"loss": 0, "score": 0}
        for x in batches(40):
            loss = net(x.to("sim")).sum()
            learn(net, loss)
            totals["loss"] += loss
            totals["score"] += Fused.apply(net.weight)  # blame
    """)
    found = creep_in(job)
    assert (found["cause"], found["where"]) == ("device", job.line())
    assert ".item()" in found["fix"]


def test_the_search_runs_none_of_the_job_s_code_and_keeps_nothing(virtual):
    job = virtual(GROWING, """
        import weakref
        calls = []
        def spy(*_):
            calls.append(1)
            return 0
        class Meta(type):
            __eq__ = __hash__ = __getattr__ = spy
        class Kept(list, metaclass=Meta):
            __len__ = __iter__ = __reversed__ = __getitem__ = __sizeof__ = __repr__ = spy
            __eq__ = __bool__ = __getattr__ = spy
            __dict__ = __class__ = size = property(spy)
        class Watched(torch.Tensor):
            __torch_function__ = classmethod(spy)
            grad_fn = property(spy)
        def main():
            kept, watched = Kept(), torch.ones(1).as_subclass(Watched)
            for x in batches(24):
                scratch = torch.ones(1)
                learn(net, net(x))
                alive = weakref.ref(scratch)
                del scratch
                assert alive() is None
                kept.append(Kept([big(), {"secret key": "secret value"}]))  # blame
        def with_a_snapshot():
            before = locals()
            main()
            assert before == {}
        gc.disable()
        calls.clear()
        with_a_snapshot()
        assert not calls
    """)  # fmt: skip
    assert creep_in(job)["where"] == job.line()
    (process,) = job.run.processes
    assert "secret" not in str(process.notes("holder"))
    assert len(process.notes("leak_search")) <= 3


def test_the_search_leaves_a_dict_of_variables_that_the_job_uses():
    def search():
        frame = sys._getframe()
        while frame.f_code.co_name != "job":
            frame = frame.f_back
        return locals_of(frame)

    def callers_variables():
        return sys._getframe(1).f_locals

    jobs = {
        "config = vars(); later = 2; search(); return list(config)": ["rate"],
        "return eval('search(), rate')[1]": 1,
        "out = []; exec('rate = 2; search(); out.append(rate)'); return out": [2],
        "config = callers_variables(); search(); return config['rate']": 1,
        "vars(sys); rate.real or rate.eval(); return search()['rate']": 1,
    }
    for body, expected in jobs.items():
        names = {"search": search, "callers_variables": callers_variables, "sys": sys}
        exec(f"def job(rate): {body}", names)
        assert names["job"](1) == expected, body


WORKERS = """
    def growing(): return recorder.clock_ns() // 10**9 * (2 << 20)
    procfs.private_bytes = growing
    trainer = os.getpid()
    procfs.anonymous_bytes = lambda: {allocated} * (os.getpid() != trainer)
    class Rows(Dataset):
        def __init__(self):
            self.cache = dict()
            self.names = [str(i) * 100 for i in range({names})]
        def __len__(self): return 40
        def __getitem__(self, index):
            spend(1000)
            {reading}  # blame
            return torch.ones(8)
    for x in DataLoader(Rows(), num_workers=1):
        learn(net, net(x))
"""


@pytest.mark.parametrize(
    ("allocated", "names", "reading", "advice"),
    [
        ("growing()", 10_000, "self.cache[index] = np.empty(2 << 20, 'u1')", "Bound `self.cache`"),
        ("0", 60_000, "len(self.names[index])", "`self.names` in NumPy or Arrow"),
    ],
    ids=["a cache", "copy on write"],
)
def test_in_a_worker(virtual, allocated, names, reading, advice):
    job = virtual(GROWING, WORKERS.format(allocated=allocated, names=names, reading=reading))
    (process,) = job.run.processes
    ((worker,),) = process.workers.values()
    worker.usage.unix_s[:] += process.usage.unix_s[0] - worker.usage.unix_s[0]  # Its own clock.
    found = creep_in(job)
    assert (found["cause"], found["where"]) == ("workers", job.line())
    assert advice in found["fix"]


TIMES_S = np.arange(100.0)


def grown_mib(mib, **columns):
    series = Series(TIMES_S, {"memory_bytes": mib * MIB, **columns})
    creep = find_creep(series, "memory_bytes", (0, 100))
    return creep.grown_bytes / MIB if creep else 0


@pytest.mark.parametrize("at_s", [10, 38, 50, 70])
@pytest.mark.parametrize("over_s", [1, 8])
def test_a_one_off_rise_neither_makes_nor_hides_a_leak(at_s, over_s):
    rise = 500 * np.clip((TIMES_S - at_s) / over_s, 0, 1)
    assert grown_mib(rise + 0.4 * TIMES_S) < 48
    assert grown_mib(rise + 2 * TIMES_S) == pytest.approx(160)


def test_a_leak_that_begins_late():
    assert grown_mib(5 * np.maximum(TIMES_S - 35, 0)) == pytest.approx(225)


def test_a_profiler_s_events_are_no_leak(virtual):
    job = virtual(GROWING, "with torch.autograd.profiler.profile(): train(lambda *_: None)")
    assert job.said == ["COMPUTE_BOUND"]


def test_a_heap_that_swings_as_it_settles_is_no_leak_and_a_flat_one_is_not_searched(virtual):
    job = virtual(GROWING, "procfs.anonymous_bytes = lambda: 1 << 30", """
        from whyidle.probe.leaks.search import leak_search
        train(lambda *_: None)
        assert not leak_search._searches
    """)  # fmt: skip
    (process,) = job.run.processes
    steps = np.arange(len(process.usage.unix_s))
    rise = 90 * np.sqrt(steps / len(steps))
    process.usage.columns["memory_bytes"] = (rise + 35 * (steps % 5 < 2)) * MIB
    assert job.said == ["COMPUTE_BOUND"]
    process.usage.columns["memory_bytes"] = rise * MIB
    assert job.said == ["MEMORY_CREEP host"]


@pytest.mark.parametrize(
    ("step_ms", "said"), [(1000, "COMPUTE_BOUND"), (4000, "MEMORY_CREEP host")]
)
def test_growth_by_fits_that_nothing_keeps_is_a_leak_only_after_a_minute(virtual, step_ms, said):
    by_fits = "procfs.anonymous_bytes = lambda: recorder.clock_ns() // (3 * net.ms * 10**6) << 24"
    job = virtual(GROWING, f"net.ms = {step_ms}", by_fits, "train(lambda *_: None)")
    assert job.said == [said]
