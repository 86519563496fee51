"""The inside of a model is measured on a device, and nothing waits for it."""

import pytest
from support.jobs import PRELUDE, need_the_simulator
from test_device_counts import DEVICES

PRODUCTS = """
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.small = nn.Linear(WIDTH, 8, bias=False)
            self.large = nn.Linear(WIDTH, WIDTH, bias=False)

        def forward(self, x):
            large = self.large(self.large(self.large(x)))
            return self.small(large)

    net = Pair().to(device)
    optimizer, x = sgd(net), torch.ones(WIDTH, WIDTH).to(device)
    forbid_syncs()
    for _ in range(12):
        net(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.mark.parametrize("device", ["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_flops_modules_and_memory_with_no_sync(project, device):
    width = 8192
    costs = ""
    if device == "sim":
        need_the_simulator()
        width = 64
        costs = "simulator.stream.costs_s = {'mm': 0.003}"
    project.write(PRELUDE, DEVICES[device], f"WIDTH = {width}", costs, PRODUCTS)
    summary = project.record("train.py")
    assert project.result.stdout == "0\n"
    assert "hook_failed" not in [gap["id"] for gap in summary["not_measured"]]
    model = summary["model"]
    assert model["flops_per_step"] == 2 * width**2 * (8 * width + 3 * 8)
    assert model["modules"][0]["name"] == "Pair.large"
    assert model["memory"]["parameters"] == 4 * width * (width + 8)
    if device == "cuda":
        assert model["modules"][0]["time_pct"] > 80
        assert model["modules"][0]["bound"] == "compute"
        assert model["peak_tflops_per_s"] is None or 30 < model["mfu_pct"] <= 100
        assert model["memory"]["largest_batch"] > width


# Each is a model, its input, and its FLOPs. These kernels have no stand-in without a GPU.
KERNELS = {
    "cudnn's LSTM": (
        "nn.LSTM(64, 64, 2, bidirectional=True)",
        "torch.randn(32, 8, 64)",
        3 * 2 * 256 * 2 * 4 * 64 * (128 + 192),
    ),
    "cudnn's convolution": (
        "nn.Conv2d(8, 16, 3, stride=2, padding=1)",
        "torch.randn(4, 8, 32, 32)",
        3 * 2 * 4 * 16 * 16 * 16 * 8 * 9,
    ),
    "fused attention": (
        "nn.TransformerEncoderLayer(128, 2, 128, 0.0, batch_first=True)",
        "torch.randn(4, 64, 128)",
        3 * 256 * (12 * 128**2 + 4 * 64 * 128),
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("wrap", ["net", "torch.compile(net)"])
def test_flops_of_cuda_s_own_kernels_under_autocast(project, kernel, wrap):
    module, batch, flops = KERNELS[kernel]
    source = f"""
        net, x = {module}.cuda(), {batch}.cuda().requires_grad_()
        forward, optimizer = {wrap}, sgd(net)
        for _ in range(12):
            with torch.autocast("cuda", dtype=torch.float16):
                output = forward(x)
            output[0].sum().backward()
            optimizer.step()
        print(torch.autograd._profiler_enabled())
    """
    project.write(PRELUDE, source)
    model = project.record("train.py")["model"]
    assert project.result.stdout == "False\n"
    assert model["flops_per_step"] == pytest.approx(flops, rel=0.02)
    assert model["dtype"] == "float16"
