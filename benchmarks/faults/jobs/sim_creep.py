"""Outputs are kept on the device.

Fix: keep the last.
Expect: MEMORY_CREEP device
"""

import collections

from common import BATCH, FIXED, on_the_device, rows, simulated, update
from torch.utils.data import DataLoader

simulated()
model, optimizer = on_the_device()
outputs = collections.deque(maxlen=1 if FIXED else None)
for x in DataLoader(rows(70), BATCH):  # step
    output = model(x.to("sim"))
    update(optimizer, output)
    outputs.append(output.detach().repeat(64, 1))
