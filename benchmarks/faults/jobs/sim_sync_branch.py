"""Each layer branches on a device value; a harmless .item() waits longer.

Fix: no branch.
Expect: SYNC_BOUND
"""

import math

from common import BATCH, FEATURES, FIXED, on_the_device, rows, simulated, update
from torch import nn
from torch.utils.data import DataLoader


class Guarded(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(FEATURES, FEATURES) for _ in range(4))

    def forward(self, x):
        for layer in self.layers:
            routes = [math.exp(-i / 1e5) for i in range(80_000)]
            x = layer(x) * routes[0]
            if not FIXED and x.isnan().any():  # blame
                raise ValueError("diverged")
        return x


simulator = simulated(12)
simulator.stream.costs_s["mm"] = 0.004
model, optimizer = on_the_device(Guarded())
for x in DataLoader(rows(40), BATCH):  # step
    update(optimizer, model(x.to("sim", non_blocking=True))).item()
