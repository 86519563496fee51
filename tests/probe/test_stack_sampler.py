"""The stack sampler's budget, its thinning in long runs, and where it places collections."""

import math
import random

import pytest

from whyidle import journal, probe
from whyidle.probe.stacks import budget, live_views, periods
from whyidle.probe.stacks.thinning import Thinning
from whyidle.watch.ask_for_samples import ask_for_samples

DAY_S = 86_400


def settled_sleep_s(cost_s, share=budget.BUSY_SHARE):
    charged = budget.Budget()
    for wake in range(1, 100):
        charged.charge(wake * cost_s, share)
    return charged.sleep_s(periods.sleep_s(0))


def test_a_wakes_measured_cost_sets_the_sleep():
    assert settled_sleep_s(10e-6) == periods.MIN_SLEEP_S
    assert 120e-6 / settled_sleep_s(120e-6) == pytest.approx(0.003, rel=0.01)
    assert 120e-6 / settled_sleep_s(120e-6, 0.0075) == pytest.approx(0.0075, rel=0.01)
    assert settled_sleep_s(0.01) < 1 / 20


def test_the_schedule_bounds_a_days_samples():
    counts, age_s = [0, 0], 0
    while age_s < 2 * DAY_S:
        counts[int(age_s // DAY_S)] += 1
        age_s += periods.sample_period_s(age_s)
    assert counts == pytest.approx([15_300, 7_200], rel=0.01)


def thinned(length_s, makes_marks):
    """Return the time and the weight of each sample, on a run's fifth day."""
    thinning, jitter, samples = Thinning(), random.Random(0), []
    now_s = mark_count = 0
    while now_s < length_s:
        elapsed_s = jitter.uniform(0.05, 0.15)
        now_s += elapsed_s
        mark_count += makes_marks(now_s)
        weight = thinning.weight(elapsed_s, mark_count, periods.thinned_period_s(5 * DAY_S))
        if weight:
            samples.append((now_s, weight * elapsed_s))
    return samples


def test_a_steady_run_is_thinned_and_keeps_its_time():
    samples = thinned(3600, lambda now_s: 5)
    assert len(samples) == pytest.approx(300, rel=0.05)
    assert sum(time_s for _, time_s in samples) == pytest.approx(3600, rel=0.05)


def test_frequent_stalls_share_a_budget_and_keep_their_share_of_the_time():
    samples = thinned(7200, lambda now_s: 5 * (now_s % 20 > 4))
    assert len(samples) < 600 + 1000 + 7200 / DAY_S * 2500 + 50
    in_stalls_s = sum(time_s for now_s, time_s in samples if now_s % 20 <= 4)
    assert in_stalls_s == pytest.approx(7200 / 5, rel=0.15)


@pytest.mark.parametrize("later_marks", [0, 3], ids=["a hang", "a slower pace"])
def test_a_change_is_sampled_densely(later_marks):
    samples = thinned(620, lambda now_s: 5 if now_s < 600 else later_marks)
    assert sum(now_s > 600 for now_s, _ in samples) > 25


def test_a_live_view_gets_samples_while_it_asks(tmp_path, monkeypatch):
    now_s = 0
    monkeypatch.setattr(live_views, "_monotonic", lambda: now_s)
    monkeypatch.setattr(probe, "run_folder", str(tmp_path))
    (tmp_path / journal.FOLDER).mkdir()
    views, periods_s = live_views.LiveViews(), []
    for now_s in (10, 20, 300, 400):
        if now_s == 20:
            ask_for_samples(tmp_path, 120)
        views.check()
        periods_s.append(views.period_s())
    assert periods_s == [math.inf, 3, 3, math.inf]


FIFTH_DAY = """
    from support import virtual as clocks
    clocks.PERIOD_US, clocks.sampler._age_s = 99_700, 5 * 86_400
    net, x = Net(900), torch.ones(4, 8)
    for step in range(1, 901):
        learn(net, net(x))
        {fault}
"""


@pytest.mark.parametrize(("work", "cause"), [("block", "user_code"), ("collect", "gc")])
def test_thinned_samples_give_a_pauses_line_and_period(virtual, work, cause):
    job = virtual(FIFTH_DAY.format(fault=f"{work}(2000 * (step % 5 == 0))  # blame"))
    assert (job.said[0], job.verdict["where"]) == (f"RESIDUAL_HEAVY {cause}", job.line())
    assert job.verdict["lost_ms_per_step"] == pytest.approx(400, rel=0.1)
    assert "every 5 steps" in job.verdict["evidence"]


def test_a_collection_is_placed_though_the_sampler_wakes_on_another_line(real):
    job = real("""
        import gc, threading
        from whyidle.probe.stacks import sampler
        asleep, may_wake = threading.Semaphore(0), threading.Semaphore(0)
        sampler._sleep = lambda time_s: (asleep.release(), may_wake.acquire())
        heap, optimizer = [[] for _ in range(200_000)], sgd()
        gc.disable()
        for x in batches(3):
            model(x).sum().backward()
            optimizer.step()
            asleep.acquire()
            gc.collect()  # blame
            may_wake.release()
        asleep.acquire()
    """)
    (process,) = job.run.processes
    samples = process.unpacked().timelines[0].samples
    stacks = [samples.stacks[key] for key in samples.stack[samples.gc_us > 0]]
    assert [stack[-1].where for stack in stacks] == [job.line()] * 3


def test_a_change_of_pace_on_the_fifth_day_gets_its_line(virtual):
    job = virtual(FIFTH_DAY.format(fault="block(900 * (step > 700))  # blame"))
    (change,) = (found for found in job.report["findings"] if found["kind"] == "SLOWING_DOWN")
    assert change["where"] == job.line()
