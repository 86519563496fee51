"""Tokens and leaks are counted on a device, and nothing waits for it."""

import pytest
from support.jobs import PRELUDE, need_the_simulator

DEVICES = {
    "sim": """
        from support import simulator
        simulator.count_memory()
        device = simulator.DEVICE
        def forbid_syncs():
            atexit.register(lambda: print(simulator.stream.synchronize_calls))
    """,
    "cuda": """
        device = torch.device("cuda")
        def forbid_syncs():
            torch.cuda.set_sync_debug_mode("error")
            print(0)
    """,
}

JOB = """
    class Masked(nn.Linear):
        def forward(self, x, attention_mask):
            time.sleep(0.04)
            return super().forward(x)

    net, outputs = Masked(8, 8).to(device), []
    optimizer, x = sgd(net), torch.ones(4, 16, 8).to(device)
    mask = (torch.arange(16) < torch.tensor([[3], [5], [8], [16]])).long().to(device)
    forbid_syncs()
    for _ in range(50):
        net(x, attention_mask=mask).sum().backward()
        optimizer.step()
        outputs.append(torch.empty(1 << 18, device=device))  # blame
"""


@pytest.mark.parametrize("device", ["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_real_tokens_and_the_line_of_a_leak(project, device):
    if device == "sim":
        need_the_simulator()
    script = project.write(PRELUDE, DEVICES[device], JOB)
    summary = project.record("train.py")
    assert project.result.stdout == "0\n"
    assert "hook_failed" not in [gap["id"] for gap in summary["not_measured"]]
    steps = summary["steps"]
    assert steps["tokens_per_s"] / steps["samples_per_s"] == pytest.approx(8)
    (leak,) = (found for found in summary["findings"] if found["kind"] == "MEMORY_CREEP")
    line = len(script.read_text().partition("# blame")[0].splitlines())
    assert (leak["cause"], leak["where"]) == ("device", f"train.py:{line}")
