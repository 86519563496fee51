"""Jobs that a sampled step could change, keep memory of, or slow without end."""

from importlib.metadata import version

import pytest

START = """
    import functools, io, warnings, weakref
    from whyidle.probe import sampled_step
    from whyidle.probe.model import sample, schedule

    def train(forward=model, steps=7, optimizer=sgd()):
        for _ in range(steps):
            compute(5)
            forward(torch.ones(4, 8)).sum().backward()
            optimizer.step()
"""

UNCHANGED = {
    "a step's tensors and a model are freed at once": """
        gc.disable()
        def step(net):
            x = torch.ones(4, 8)
            with torch.no_grad():
                net(x)
            return weakref.ref(x)
        net = nn.Linear(8, 8)
        assert [step(net)() for _ in range(7)] == [None] * 7
        kept = weakref.ref(net)
        del net
        assert kept() is None
    """,
    "a dict from locals()": """
        def scaled(x, scale=2):
            arguments = locals()
            assert list(arguments) == ["x", "scale"]
            return x
        def main(lr=1):
            config = locals()
            for _ in range(7):
                scaled(model(torch.ones(4, 8))).sum().backward()
            assert list(config) == ["lr"]
        main()
    """,
    "a closure's variable that is set while a line is traced": """
        def main():
            wanted = seen = 0
            moved = sample.Sample.moved
            def as_a_signal_handler(*args):
                nonlocal seen
                seen += 1
                counts.append(seen)
                moved(*args)
            sample.Sample.moved = as_a_signal_handler
            train(lambda x: model(x) + seen * wanted)
            assert seen == len(counts) > 0
        counts = []
        main()
    """,
    "a RecursionError that is caught": """
        def endless():
            endless()
        def forward(x):
            y = model(x)
            try:
                endless()
            except RecursionError:
                return y
        train(forward)
    """,
    "a trace made after the last step": """
        warnings.simplefilter("error", torch.jit.TracerWarning)
        train(steps=4)
        graphs = [torch.jit.trace(model, torch.ones(4, 8), check_trace=False) for _ in range(2)]
        assert len({len(list(each.inlined_graph.nodes())) for each in graphs}) == 1
    """,
    "a profiler that samples by signals": """
        import signal
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 60, 0.001)
        def untraced(x):
            assert sys.gettrace() is None
            return model(x)
        train(untraced)
        signal.setitimer(signal.ITIMER_REAL, 0)
    """,
    "profilers inside backward": """
        os.environ["KINETO_LOG_LEVEL"] = "6"
        def operators(profiler):
            with profiler:
                with torch.no_grad():
                    nn.ReLU()(torch.ones(2))
            events = getattr(profiler, "events", lambda: profiler.function_events)()
            return [event.name for event in events]
        def forward(x):
            y = model(x)
            if not sampled_step.has_a_profiler:
                return y
            z = y * 2  # Its node runs first.
            z.register_hook(lambda _: seen.append(operators(torch.profiler.profile())))
            z.register_hook(lambda _: built.append(torch.autograd.profiler.profile()))
            y.register_hook(lambda _: seen.append(operators(built.pop())))
            return z
        seen, built = [], []
        train(forward)
        assert not torch._C._autograd._profiler_enabled()
        afterwards = operators(torch.profiler.profile())
        assert seen == [afterwards] * 2 and "aten::relu" in afterwards, seen
    """,
    "a breakpoint": """
        import pdb
        def stops(step):
            output = io.StringIO()
            y = model(torch.ones(4, 8))
            pdb.Pdb(stdin=io.StringIO("n\\nn\\nn\\nc\\n"), stdout=output, nosigint=True).set_trace()
            y = y.sum()
            y.backward()
            y = None
            return output.getvalue()
        assert len(set(map(stops, range(6)))) == 1
    """,
    "Ctrl+C as a sample ends": """
        from whyidle.probe.model.operator_window import OperatorWindow
        finish = OperatorWindow.finish
        def interrupted(*args):
            OperatorWindow.finish = finish
            raise KeyboardInterrupt
        OperatorWindow.finish = interrupted
        try:
            train()
        except KeyboardInterrupt:
            train(steps=5)
        assert OperatorWindow.finish is finish
        assert not sys.gettrace() and not torch._C._autograd._profiler_enabled()
    """,
    "a new optimizer every few steps": """
        for _ in range(3):
            train(steps=3, optimizer=sgd())
        assert not sampled_step.is_running
    """,
    "a turn that never ends": """
        sample.MAX_MARKS = 20
        train(steps=3)
        for _ in range(12):
            model(torch.ones(4, 8))
        assert not sampled_step.is_running
    """,
}


def skip_without_torchscript(source):
    if "torch.jit" in source and tuple(map(int, version("torch").split(".")[:2])) >= (2, 16):
        pytest.skip("TorchScript is gone from torch 2.16")


@pytest.mark.parametrize("case", UNCHANGED)
def test_a_sampled_step_leaves_the_job_as_it_was(virtual, case):
    skip_without_torchscript(UNCHANGED[case])
    job = virtual(START, UNCHANGED[case])
    assert job.run.processes[0].notes("sampled")
    assert not job.run.processes[0].notes("hook_failed")


TOO_MANY_OPERATORS = {
    "many passes over one graph": """
        def forward(x):
            y = model(x.requires_grad_()).sum()
            for _ in range(40):
                torch.autograd.grad(y, x, retain_graph=True)
            return y
        train(forward)
    """,
    "a GRU in inference": """
        net = nn.GRU(8, 8).requires_grad_(False)
        for _ in range(7):
            net(torch.ones(100, 1, 8))
    """,
    "a scripted loop in inference": """
        @torch.jit.ignore
        def takes_time() -> None:
            compute(1)
        class Loop(nn.Linear):
            def forward(self, x):
                for _ in range(x.size(0)):
                    takes_time()
                return x
        net = torch.jit.script(Loop(8, 8))
        with torch.no_grad():
            for _ in range(7):
                net(torch.ones(4))
    """,
}


@pytest.mark.parametrize("case", TOO_MANY_OPERATORS)
def test_the_profiler_is_not_started_on_operators_that_leave_no_line_or_node(virtual, case):
    skip_without_torchscript(TOO_MANY_OPERATORS[case])
    start = "schedule.MAX_EVENTS = 2000\nschedule.MORE_EVENTS_PER_S = 0"
    job = virtual(START, start, TOO_MANY_OPERATORS[case])
    assert len(job.run.processes[0].notes("sampled")) == 1


def test_a_costly_sample_is_not_repeated_until_the_run_can_afford_it(virtual):
    job = virtual(
        START,
        """
        sample.US_PER_WEIGHT = 100_000
        train(steps=20)
        schedule.schedule._began_s -= 3600
        train(steps=45)
        """,
    )
    notes = job.run.processes[0].notes("sampled")
    assert [note["began_us"] // 5000 for note in notes] == [4, 5, 61]


@pytest.mark.parametrize("pause", ["wait_for_a_core(50)", "bool(Garbage()), gc.collect(0)"])
def test_a_chance_pause_is_not_a_lines_time(virtual, pause):
    job = virtual(
        START,
        f"""
        class Garbage:
            def __init__(self):
                self.cycle = self
            __del__ = staticmethod(functools.partial(compute, 50))
        def forward(x):
            y = model(x)
            compute(2), {pause}
            return y
        train(forward, steps=4)
        """,
    )
    (note,) = job.run.processes[0].notes("model_sample")
    assert sum(us for _, us in note["host_us"]) == 2000
