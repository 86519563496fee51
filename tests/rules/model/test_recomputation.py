"""Activation checkpointing, with and without the memory to do without it."""

from dataclasses import replace

import pytest
from support.profiles import claims, operator, profile_of, timed_by_size

from whyidle.analysis.facts import Facts
from whyidle.analysis.model.checkpointing import dropped_bytes
from whyidle.analysis.sources import Sources
from whyidle.changes import NO_CHECKPOINTING
from whyidle.model.operators import Stage
from whyidle.rules.model import recomputation as rule

JOB = """
from torch.utils.checkpoint import DefaultDeviceType, checkpoint

DefaultDeviceType.set_device_type("cpu")  # The simulator has no autocast.

class Block(nn.Sequential):
    def forward(self, x):
        compute(1)
        return super().forward(x)

class Checkpointed(nn.ModuleList):
    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False)  # blame
        return x

model = Checkpointed(
    Block(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32), nn.Tanh()) for _ in range(4)
)
optimizer = sgd(model)
for _ in range(10):
    model(torch.randn(64, 32, requires_grad=True)).sum().backward()
    optimizer.step()
"""
# Each block keeps the input and the output of GELU, and the output of Tanh.
KEPT_BYTES = 4 * 64 * (128 + 128 + 32) * 4


def test_the_advice_goes_by_what_fits(virtual, monkeypatch):
    job = virtual(JOB)
    facts = Facts(Sources(job.run))
    profile = timed_by_size(facts.model.profile)
    needed_bytes = dropped_bytes(profile)
    assert KEPT_BYTES <= needed_bytes <= 1.5 * KEPT_BYTES

    def with_room(room_bytes):
        monkeypatch.setattr(rule, "spare_bytes", lambda _: room_bytes)
        return claims(rule.recomputation, profile, facts.rank)

    (whole,) = with_room(needed_bytes)
    assert whole.where == job.line()
    assert whole.fixes[0].changes == {NO_CHECKPOINTING: True}
    assert 0.2 < profile.baseline.share(whole.gain.ms) < 0.3
    (half,) = with_room(0.6 * needed_bytes)
    assert "half of them" in half.fixes[0].text
    assert half.fixes[0].changes is None
    assert half.gain.ms == pytest.approx(whole.gain.ms / 2)
    assert not with_room(0.2 * needed_bytes)
    assert not with_room(None)


def micro_batch(call, *stages):
    products = (operator("mm", (64, 8), (8, 32), ms=1, stage=stage) for stage in stages)
    return [replace(product, call=call) for product in products]


def test_micro_batches_hold_their_activations_in_turn_and_calls_before_one_backward_together():
    one_bytes = 64 * 32 * 2
    later = (Stage.RECOMPUTE, Stage.BACKWARD)
    in_turn = [*micro_batch(0, Stage.FORWARD, *later), *micro_batch(1, Stage.FORWARD, *later)]
    assert dropped_bytes(profile_of(in_turn, 6)) == one_bytes
    together = sorted(in_turn, key=lambda each: each.stage is not Stage.FORWARD)
    assert dropped_bytes(profile_of(together, 6)) == 2 * one_bytes
    assert dropped_bytes(profile_of([replace(each, shapes=None) for each in in_turn], 6)) is None
