import pytest
from support.jobs import HAS_A_GPU_DRIVER

import whyidle

if HAS_A_GPU_DRIVER:  # The demo takes a GPU if there is one, and CUDA does not survive a fork.
    pytestmark = pytest.mark.cold


def test_the_demo_flips_the_verdict(project):
    result = project.whyidle("demo", "--out", "demo")
    assert result.returncode == 0, result.stderr
    fast, slow = (whyidle.load(project.path / "demo" / speed) for speed in ("fast", "slow"))
    assert (fast["verdict"]["kind"], slow["verdict"]["kind"]) == ("COMPUTE_BOUND", "INPUT_BOUND")
    assert ["verdict", "COMPUTE-BOUND", "INPUT-BOUND"] in map(str.split, result.stdout.splitlines())
    assert max(map(len, result.stdout.splitlines())) <= 80
