"""The memory's parts are exact, and the largest batch does fit."""

import pytest
from support.jobs import need_the_simulator

from whyidle.analysis.facts import Facts
from whyidle.analysis.model.memory import measure_memory
from whyidle.analysis.sources import Sources

KIB = 1024
JOB = """
    class Stack(nn.Module):
        def __init__(self, width=32):
            super().__init__()
            blocks = (nn.Sequential(nn.Linear(width, width, False), nn.ReLU()) for _ in range(4))
            self.blocks = nn.Sequential(*blocks)

        def forward(self, x):
            compute(5)
            return self.blocks(x)

    def train(net, make_batch, optimizer=None, steps=8):
        optimizer = optimizer or sgd(net)
        for _ in range(steps):
            output = net(make_batch())
            loss = output.square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
"""


def memory_of(job):
    return measure_memory(Facts(Sources(job.run)).rank)


def test_tied_frozen_and_flat_weights_on_the_cpu(virtual):
    job = virtual(JOB, """
        net = Stack()
        net.blocks[1][0].weight = net.blocks[0][0].weight
        flat = torch.randn(2, 32, 32)
        net.blocks[2][0].weight.data, net.blocks[3][0].weight.data = flat
        net.blocks[3].requires_grad_(False)
        optimizer = sgd(net)
        optimizer.param_groups[0]["momentum"] = 0.9
        data = torch.randn(4096, 32)
        train(net, lambda: data[:64], optimizer)
    """)  # fmt: skip
    memory = memory_of(job)
    parts = memory.parts
    assert memory.parameter_count == 3 * 32 * 32
    assert (parts["parameters"], parts["gradients"], parts["optimizer"]) == (
        12 * KIB,
        8 * KIB,
        8 * KIB,
    )
    assert (parts["activations"], parts["batch"]) == (5 * 8 * KIB, 64)


def test_nothing_saved_is_unpacked(virtual):
    job = virtual(JOB, """
        packed, unpacked = [], []
        def pack(tensor):
            packed.append(tensor.detach())
            return len(packed) - 1
        def unpack(index):
            unpacked.append(index)
            return packed[index]
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            train(Stack(), lambda: torch.randn(64, 32))
        assert sorted(unpacked) == list(range(len(packed)))
    """)  # fmt: skip
    parts = memory_of(job).parts
    assert (parts["activations"], parts["largest_batch"]) == (None, None)


@pytest.mark.parametrize(
    "loop",
    [
        "train(Stack().to('sim'), lambda: torch.randn({batch}, 32, 32).to('sim'), steps={steps})",
        # The gradients are most of the peak, and do not grow.
        "train(Stack(256).to('sim'), lambda: torch.ones({batch}, 4, 256).to('sim'), steps={steps})",
        "net = Stack().to('sim').requires_grad_(False)\n"
        "for _ in range({steps}): output = net(torch.randn({batch}, 32, 32).to('sim'))",
    ],
    ids=["activations", "weights", "inference"],
)
def test_the_largest_batch_fits_and_twice_that_does_not(virtual, loop):
    need_the_simulator()
    card = "from support.full_card import limit_memory; limit_memory(8, others_mib=2)"
    job = virtual(
        JOB, card, loop.format(batch=8, steps=8), "assert not simulator.stream.synchronize_calls"
    )
    parts = memory_of(job).parts
    assert parts["capacity"] == pytest.approx(6 << 20, rel=0.01)
    assert 0 < parts["activations"] < parts["peak"]
    largest = parts["largest_batch"]
    virtual(JOB, card, loop.format(batch=largest, steps=2))
    with pytest.raises(Exception, match="out of memory"):
        virtual(JOB, card, loop.format(batch=2 * largest, steps=2))


def test_state_that_is_yet_to_come_and_data_on_the_device(virtual):
    need_the_simulator()
    job = virtual(JOB, """
        simulator.count_memory()
        net, teacher = Stack().to("sim"), Stack().to("sim").requires_grad_(False)
        optimizer = sgd(net)
        optimizer.param_groups[0]["momentum"] = 0.9
        data = torch.randn(4096, 32).to("sim")
        for _ in range(8):
            (net(data[:64]) - teacher(data[:64])).square().mean().backward()
    """)  # fmt: skip
    parts = job.report["model"]["memory"]
    assert (parts["parameters"], parts["gradients"]) == (32 * KIB, 16 * KIB)
    assert parts["optimizer"] == 16 * KIB
    assert 5 * 8 * KIB <= parts["activations"] <= 8 * 8 * KIB
