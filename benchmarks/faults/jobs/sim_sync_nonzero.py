"""torch.nonzero waits for the device.

Fix: count on the device.
Expect: SYNC_BOUND
"""

import torch
from common import BATCH, FIXED, on_the_device, rows, simulated, update
from torch.utils.data import DataLoader

simulated()
model, optimizer = on_the_device()
for x in DataLoader(rows(60), BATCH):  # step
    output = model(x.to("sim", non_blocking=True))
    update(optimizer, output)
    positive = output.detach() > 0
    hits = positive.sum() if FIXED else len(torch.nonzero(positive))  # blame
    candidates = [str(number) for number in range(250_000)]
