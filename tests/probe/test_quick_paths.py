"""A call that repeats costs little, and leaves the record that the full path would."""

import numpy as np
import pytest
from support.jobs import need_the_simulator

from whyidle.analysis.loader.batch_cost import BatchProducer

COUNT_CALLS = """
    import collections
    from whyidle.probe.recorder import recorder
    calls = collections.Counter()
    def count(frame, event, _):
        if event == "call" and "/whyidle/probe/" in frame.f_code.co_filename:
            calls[frame.f_code.co_name] += 1
    def pause(ms):  # With no stack sample, which a real job's thread does not take itself.
        clock.us += round(ms * 1000)
    from support.virtual import clock
"""
PLAIN = """
    from whyidle.probe.model.schedule import schedule
    schedule.is_on = False
    optimizer, by_step = sgd(), []
    for step, x in enumerate(batches(1300)):
        model(x).sum().backward()
        optimizer.step()
        pause(0.5)
        if step == 800:
            sys.setprofile(count)
        elif step > 800:
            by_step.append(calls.total())
            calls.clear()
    sys.setprofile(None)
    recorder.note("calls", by_step=by_step)
"""


def test_a_plain_step_makes_few_calls_in_the_probe(virtual):
    (process,) = virtual(COUNT_CALLS, PLAIN).run.processes
    by_step = process.notes("calls")[0]["by_step"]
    # A wrapper for each of five modules, and for the four timed calls, the fetch and collating.
    assert np.median(by_step) == 11
    assert np.mean(by_step) < 15  # With all that is read now and then. The full path makes 50.


VARIED = """
    import contextlib, threading, warnings
    warnings.simplefilter("ignore")
    from whyidle.probe import event_schedule
    from whyidle.probe.hooks.limit import CountingThread
    event_schedule.FIRST_STEPS = 20
    recorder.has_quick_paths = IS_QUICK
    if IS_LIMITED:
        recorder.thread_type = CountingThread
    class Net(nn.Linear):
        def forward(self, x):
            pause(0.1)
            if step == 150:
                raise ValueError
            if step == 151:
                raise KeyboardInterrupt
            if not x.is_cpu:
                pause(1.1)
                simulator.stream.launch(0.001 * (step % 3))
                self.part(x)
            return x if x.is_nested else super().forward(x)
    def collate(rows):
        pause(50 if step == 170 else 0.1)
        return [torch.stack(rows)] if step < 250 else dict(x=torch.stack(rows))
    def update_by_closure():
        optimizer.step(lambda: net(x).sum().backward())
    def on_another_thread():
        thread = threading.Thread(target=lambda: net(x))
        thread.start(), thread.join()
    def forward():
        net(x)
    def in_anomaly_mode():
        with torch.autograd.set_detect_anomaly(True):
            net(x).sum().backward()
    extras = {
        100: lambda: (net.eval()(x), net.eval()(x), net.train()),
        105: torch.no_grad()(lambda: (net(x), net(x))),
        110: lambda: net(x[:, None]),
        115: lambda: net(x=x),
        120: lambda: net(x * net.bias),
        125: lambda: torch.autograd.grad(net(x).sum(), net.weight),
        130: update_by_closure,
        135: on_another_thread,
        140: in_anomaly_mode,
        45: lambda: net(torch.nested.nested_tensor([x[0], x[1]])),
        155: lambda: net(x).backward(torch.ones_like(x)),
        160: lambda: other.step(),
        165: lambda: other.step(),
        390: lambda: (net.eval()(x), net.train(), forward(), forward(), net(x)),
    }
    net, criterion, step = Net(8, 8), nn.MSELoss(), 0
    net.part, optimizer, other = nn.Identity(), sgd(net), sgd()
    loader = DataLoader(torch.randn(4 * 199 + 3, 8), 4, collate_fn=collate)
    for _ in range(2):
        for batch in loader:
            step += 1
            x = batch[0] if type(batch) is list else batch["x"]
            if step >= 90:
                x = x.to(DEVICE)
            if step == 90:
                net.weight, net.bias = (nn.Parameter(p.to(DEVICE)) for p in net.parameters())
            if step > 300:
                x = x[:, None].expand(-1, 1 + step % 9, -1)
            with contextlib.suppress(ValueError, KeyboardInterrupt):
                criterion(net(x) if step < 200 else net(x=x), x).backward()
            optimizer.step()
            extras.get(step, bool)()
    sys.setprofile(count)
    criterion(x, x), criterion(input=x[:1], target=x[:1])
    sys.setprofile(None)
    steps = getattr(recorder.trainer, "steps", None)
    recorder.note("calls", on_the_full_path=calls["run_timed"], steps=steps)
"""


@pytest.mark.parametrize(
    ("device", "is_limited"),
    [("cpu", False), ("sim", True), pytest.param("sim", False, marks=pytest.mark.slow)],
)
def test_the_quick_paths_record_what_the_full_path_does(virtual, device, is_limited):
    if device == "sim":
        need_the_simulator()
    set_up = f"DEVICE, IS_LIMITED = {device!r}, {is_limited}"
    quick, full = (
        virtual(COUNT_CALLS, set_up, f"IS_QUICK = {is_quick}", VARIED).run.processes[0]
        for is_quick in (True, False)
    )
    assert [each.notes("calls")[0]["on_the_full_path"] for each in (quick, full)] == [0, 2]
    for ours, theirs in zip(quick.timelines, full.timelines, strict=True):
        for column in ("host_us", "code", "key", "size"):
            assert getattr(ours, column).tolist() == getattr(theirs, column).tolist()
    assert quick.timelines[0].fetches.mark.tolist() == full.timelines[0].fetches.mark.tolist()
    assert quick.notes("calls")[0]["steps"] == full.notes("calls")[0]["steps"]
    if device == "sim":
        ours, theirs = (vars(each.timelines[0].device_marks) for each in (quick, full))
        np.testing.assert_equal(ours, theirs)
    for name in ("loss", "sampled", "settings", "layout", "new_shape"):
        assert quick.notes(name) == full.notes(name)


def test_the_few_measured_fetches_of_short_steps_stand_for_all(virtual):
    source = """
        def collate(rows):
            pause(20 if step == 1000 else 0.1)
            return torch.ones(4, 8)
        net, step = nn.Linear(8, 8), 0
        for step, x in enumerate(DataLoader(range(4000), collate_fn=collate)):
            net(x)
            pause(0.037)
    """
    fetches = virtual(COUNT_CALLS, source).run.processes[0].timelines[0].fetches
    assert np.count_nonzero(fetches.index > 2000) < 2000 / 50
    batches = BatchProducer(fetches, np.ones(len(fetches.index), bool), None).batches
    assert batches.sum() == fetches.index[-1] + 1


@pytest.mark.parametrize("source_of_batches", ["given", "DataLoader(given, None)"])
def test_tokens_are_counted_at_once_after_many_plain_batches(virtual, source_of_batches):
    source = f"""
        class Reads(nn.Embedding):
            def forward(self, input_ids, attention_mask):
                return super().forward(input_ids)
        for x in batches(300):
            model(x)
        ids, net = torch.tensor([[5, 6, 0], [5, 6, 7]]), Reads(8, 2)
        given = [dict(input_ids=ids, attention_mask=ids > 0)] * 20
        for batch in {source_of_batches}:
            net(**batch)
    """
    assert len(virtual(source).run.processes[0].notes("tokens")) >= 15


def test_steady_slow_fetches_are_sampled_until_one_stalls(virtual):
    source = """
        def collate(rows):
            pause(100 if rows == [800] else 12 + rows[0] % 7 * 0.331)
            return torch.ones(4, 8)
        for x in DataLoader(range(900), collate_fn=collate):
            model[0](x)
    """
    fetches = virtual(COUNT_CALLS, source).run.processes[0].timelines[0].fetches
    is_steady = (fetches.index > 300) & (fetches.index < 800)
    assert np.count_nonzero(is_steady) < 500 / 2
    assert np.count_nonzero(fetches.index > 800) == 99
    batches = BatchProducer(fetches, is_steady, None).batches
    assert np.average(fetches.collate_wall_us, weights=batches) == pytest.approx(12_993, rel=0.02)


def test_preemption_is_not_taken_for_a_stall(virtual):
    source = """
        def collate(rows):
            if rows[0] % 23 == 0:
                clock.queue_us += 15_000
                pause(15)
            pause(100 if rows == [1800] else 0.1)
            return torch.ones(4, 8)
        for x in DataLoader(range(1900), collate_fn=collate):
            model[0](x)
    """
    index = virtual(COUNT_CALLS, source).run.processes[0].timelines[0].fetches.index
    assert np.count_nonzero(index < 1800) < 1800 / 5
    assert np.count_nonzero(index > 1800) == 99


def test_an_error_from_a_signal_handler_passes_through_a_quick_path(virtual):
    source = """
        import signal
        from whyidle.probe.recorder import recorder
        class Signals(torch.overrides.TorchFunctionMode):  # As with a default device.
            def __torch_function__(self, function, types, args=(), kwargs=None):
                if sys._getframe(1).f_code.co_name == "whyidle_timed":
                    signal.raise_signal(signal.SIGUSR1)
                return function(*args, **(kwargs or {}))
        def time_out(*_):
            raise TimeoutError
        signal.signal(signal.SIGUSR1, time_out)
        loader = iter(batches(50))
        for _ in range(30):
            model(x := next(loader))
        for call in (lambda: model(x), lambda: next(loader)):
            try:
                with Signals():
                    call()
            except TimeoutError:
                recorder.note("timed_out")
    """
    assert len(virtual(source).run.processes[0].notes("timed_out")) == 2


def test_losses_and_tokens_are_noted_less_often_in_a_long_run(virtual):
    source = """
        from whyidle.probe.metadata import loss_values, token_counts
        loss_values.losses.passes = token_counts.given._batches = 2**22
        ids, net = torch.tensor([[5, 6, 0], [5, 6, 7]]), nn.Embedding(8, 2)
        net.forward = lambda input_ids, attention_mask: net.weight
        for _ in range(2100):
            net(input_ids=ids, attention_mask=ids > 0).sum().backward()
    """
    (process,) = virtual(source).run.processes
    assert [note["index"] - 2**22 for note in process.notes("loss")] == [0, 1024, 2048]
    assert 2 <= len(process.notes("tokens")) < 10
