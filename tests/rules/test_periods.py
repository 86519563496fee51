"""A period is given only where there is one, and doing work less often gains what is forecast."""

import numpy as np
import pytest

from whyidle.analysis.stacks.recurrence import Pattern, find_recurrence

TIMED = np.arange(2, 301)


@pytest.mark.parametrize(
    ("steps", "pattern", "every_steps"),
    [
        (TIMED, Pattern.EVERY_STEP, 1),
        (TIMED[::2], Pattern.PERIODIC, 2),
        ([50, 100, 150, 200, 250], Pattern.PERIODIC, 50),
        ([100, 200], Pattern.PERIODIC, 100),  # Epochs.
        ([40, 81, 120, 162, 202, 241, 281], Pattern.PERIODIC, 40),  # On a timer.
        (TIMED[TIMED % 50 < 3], Pattern.PERIODIC, 50),
        ([70, 240], Pattern.IRREGULAR, None),
        ([13, 20, 90, 104, 230, 290], Pattern.IRREGULAR, None),
        (TIMED[np.random.default_rng(0).random(299) < 0.35], Pattern.IRREGULAR, None),
        (TIMED[200:], Pattern.STRETCH, None),
        ([120], Pattern.ONCE, None),
    ],
)
def test_each_pattern(steps, pattern, every_steps):
    recurrence = find_recurrence(np.array(steps), TIMED)
    assert (recurrence.pattern, recurrence.every_steps) == (pattern, every_steps)


LOOP = """
    net = Net(10)
    for step, x in enumerate(batches({steps}), 1):
        learn(net, net(x))
        if {when}:
            torch.save(block({ms}), "state.pt")
"""


@pytest.mark.parametrize(
    ("when", "ms", "words"),
    [
        ("step in (4, 9, 23, 27, 36)", 100, "in each of 5 steps, at no fixed period"),
        ("step <= 20", 50, "in each step up to step 20"),
        ("step == 17", 500, "once, in step 17"),
    ],
)
def test_work_with_no_period_is_given_none(virtual, when, ms, words):
    job = virtual(LOOP.format(steps=40, when=when, ms=ms))
    assert job.said == ["RESIDUAL_HEAVY checkpoint"]
    assert words in job.verdict["evidence"]
    assert "every" not in job.verdict["evidence"] + job.verdict["fix"]
    assert job.report["costs"][0]["every_steps"] is None


def test_the_first_fix_gains_what_is_forecast(virtual):
    before = virtual(LOOP.format(steps=81, when="step % 5 == 0", ms=100))
    after = virtual(LOOP.format(steps=81, when="step % 20 == 0", ms=100))
    verdict = before.verdict
    assert verdict["fix"].startswith("Save a quarter as often: every 20 steps instead of 5.")
    assert verdict["speedup"] == pytest.approx(3, rel=0.02)
    assert verdict["fix_speedup"] == pytest.approx(before.step_ms / after.step_ms, rel=0.02)
