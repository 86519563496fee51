"""Steps that turn slow at one point, and what looks like that and is not."""

import numpy as np
import pytest

from whyidle.analysis.steps.slow_stretch import find_slow_stretch
from whyidle.model.readings import Series

STEPS = np.arange(400)


def noisy(times, seed=0, spread=0.1):
    return times * np.random.default_rng(seed).lognormal(0, spread, len(times))


@pytest.mark.parametrize(
    ("extra", "start", "stop"),
    [
        (30 * (STEPS >= 300), 300, 400),
        (10 * (STEPS >= 360), 360, 400),
        (10 * (STEPS >= 40), 40, 400),
        (20 * ((STEPS >= 150) & (STEPS < 200)), 150, 200),
        (15 * (STEPS >= 300) + 1000 * (STEPS % 25 == 0), 300, 400),  # Beside checkpoints.
        (15 * (STEPS >= 300) + 9000 * (STEPS == 100), 300, 400),
        (120 * (STEPS >= 200) * (STEPS % 4 == 0), 200, 400),  # Four workers deliver in turn.
    ],
)
def test_the_stretch_is_found_with_its_cost(extra, start, stop):
    stretch = find_slow_stretch(noisy(10 + extra))
    assert (stretch.start, stretch.stop) == pytest.approx((start, stop), abs=4)
    assert stretch.lost == pytest.approx(extra[start:stop][extra[start:stop] < 500].sum(), rel=0.2)


@pytest.mark.parametrize(
    "extra",
    [
        0 * STEPS,
        *(300 * (STEPS % period == period - 1) for period in (2, 3, 7, 20, 50, 150)),
        5000 * (STEPS == 350),
        500 * ((STEPS >= 200) & (STEPS < 204)),
        20 * (STEPS % 100 >= 80),  # The end of every epoch.
        20 * (STEPS < 100),  # A cache fills.
        STEPS / 10,
        STEPS**2 / 4000,
        200 * (np.random.default_rng(1).random(400) < 0.1),
    ],
)
def test_pauses_epochs_and_gradual_rises_are_no_stretch(extra):
    assert not any(find_slow_stretch(noisy(10 + extra, seed)) for seed in range(5))


def test_steps_that_differ_at_random_are_seldom_a_stretch():
    runs = (noisy(np.ones(count), seed, 0.4) for seed in range(40) for count in (30, 60, 400))
    assert sum(bool(find_slow_stretch(run)) for run in runs) <= 2  # Of 120.


LOOP = """
    import whyidle
    net = Net(10)
    def load(ms):
        block(ms)  # load
        return torch.ones(4, 8)
    for step in range(1, 81):
        {body}
"""


@pytest.mark.parametrize(
    ("body", "when", "grew", "lost_ms"),
    [
        (
            "with whyidle.span('input'): x = load(1 + 40 * (step > 60))\n"
            "        learn(net, net(x))",
            "at step 61, steps went from 11.0 ms to 51.0 ms.",
            "Input grew from 1.0 ms to 41.0 ms",
            40 * 19 / 78,
        ),
        (
            "x = load(1 + 90 * (step > 72))\n        learn(net, net(x))",
            "at step 72, steps went from 11.0 ms to 101 ms.",
            "Input grew",
            90 * 8 / 78,
        ),
        (
            "learn(net, net(torch.ones(4, 8))); spend(2)\n        load(50 * (30 < step <= 50))",
            "from step 31 to 50, steps went from 12.0 ms to 62.0 ms, and then recovered.",
            "Other host work grew",
            50 * 20 / 78,
        ),
    ],
)
def test_it_says_when_and_where_and_only_once(virtual, body, when, grew, lost_ms):
    job = virtual(LOOP.format(body=body))
    assert job.said == ["SLOWING_DOWN sudden"]
    verdict = job.verdict
    assert (verdict["headline"], verdict["where"]) == (when, job.line("# load"))
    assert grew in verdict["evidence"]
    assert verdict["lost_ms_per_step"] == pytest.approx(lost_ms, rel=0.01)
    assert verdict["speedup"] == pytest.approx(job.step_ms / (job.step_ms - lost_ms), rel=0.01)


def test_the_line_is_the_one_that_grew_and_other_costs_keep_their_time(virtual):
    job = virtual("""
        net = Net(20)
        def report():
            block(30 * (step > 40))  # blame
        for step, x in enumerate(batches(61)):
            learn(net, net(x))
            print(spend(25))
            report()
    """)
    assert job.said == ["RESIDUAL_HEAVY logging", "SLOWING_DOWN sudden"]
    logging, sudden = job.report["findings"]
    assert logging["lost_ms_per_step"] == pytest.approx(25, rel=0.03)
    assert sudden["where"] == job.line()


@pytest.mark.parametrize(
    "body",
    [
        "length = 8 + 8 * (step > 50); net.ms = length**2; x = torch.ones(4, length, 8)",
        "rows = 4 + 12 * (step > 50); net.ms = 8 * rows; x = torch.ones(rows, 8)",
        "net.ms = 2 * step; x = torch.ones(4, step, 8)",  # Shortest first.
        "net.ms = 50 + 40 * (step > 50); x = torch.ones(4, 8)",  # A neighbour, for a few seconds.
        "net = large if step > 50 else net; x = torch.ones(4, 8)",
    ],
)
def test_more_work_and_noise_are_no_fault(virtual, body):
    job = virtual("large = Net(100)", LOOP.format(body=f"{body}; learn(net, net(x))"))
    assert job.said == ["COMPUTE_BOUND"]


def test_validation_that_begins_late_is_validation(virtual):
    body = """learn(net, net(torch.ones(4, 8)))
        with whyidle.span("validation"): spend(60 * (step > 60))"""
    assert virtual(LOOP.format(body=body)).said == ["RESIDUAL_HEAVY validation"]


@pytest.mark.parametrize(("model_ms", "is_raised"), [(20, False), (200, True)])
def test_a_wait_for_cores_is_named_once_it_lasts(virtual, model_ms, is_raised):
    job = virtual(f"""
        class Crowded(Net):
            def forward(self, x):
                wait_for_a_core(2 * self.ms * (step > 30))
                return super().forward(x)
        net = Crowded({model_ms})
        for step, x in enumerate(batches(60)):
            learn(net, net(x))
    """)
    assert ("SLOWING_DOWN sudden" in job.said) == is_raised
    if not is_raised:
        return
    assert job.said[0] == "SLOWING_DOWN sudden"
    assert "the wait for a core went from" in job.verdict["evidence"]
    assert job.verdict["where"] is None
    (process,) = job.run.processes
    times_s = np.arange(24.0)
    swap = {"swap_in_bytes_per_s": (times_s > 6.3) * float(4 << 20)}
    job.run.host = Series(process.clock_origin_unix_s + times_s, swap)
    assert "4.0 MiB a second from swap" in job.verdict["evidence"]


def test_a_gpu_that_turns_slow(virtual):
    job = virtual("""
        net = Net(100, "sim")
        for step, x in enumerate(batches(50)):
            net.ms = 100 + 50 * (step >= 30)
            learn(net, net(x.to("sim"))).item()
    """)
    assert (job.said[0], job.verdict["where"]) == ("SLOWING_DOWN sudden", None)
    assert job.verdict["headline"].startswith("at step 31,")


def test_a_model_whose_time_varies_does_not_hide_slow_input(virtual):
    body = """net.ms = 10 + step * 37 % 80
        with whyidle.span("input"): x = load(1 + 35 * (step > 60))
        learn(net, net(x))"""
    job = virtual(LOOP.format(body=body))
    assert (job.said[0], job.verdict["where"]) == ("SLOWING_DOWN sudden", job.line("# load"))
