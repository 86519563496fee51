""".item() keeps the host's own work from overlapping.

Fix: sum on the device.
Expect: SYNC_BOUND
"""

import random

from common import BATCH, FIXED, on_the_device, rows, simulated, update
from torch.utils.data import DataLoader

simulated(12)
model, optimizer = on_the_device()
total = 0
for x in DataLoader(rows(60), BATCH):  # step
    loss = update(optimizer, model(x.to("sim", non_blocking=True)))
    total += loss if FIXED else loss.item()  # blame
    schedule = sorted(random.random() for _ in range(60_000))
