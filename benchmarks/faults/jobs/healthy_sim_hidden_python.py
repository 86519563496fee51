"""The device's queue hides Python in the loop, and a rare sync."""

import random

from common import BATCH, on_the_device, rows, simulated, update
from torch.utils.data import DataLoader

simulated(12)
model, optimizer = on_the_device()
for step, x in enumerate(DataLoader(rows(60), BATCH)):  # step
    loss = update(optimizer, model(x.to("sim", non_blocking=True)))
    schedule = sorted(random.random() for _ in range(60_000))
    if step % 20 == 0:
        print(loss)
