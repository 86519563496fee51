"""Printing the loss drains the queue before a slow step of a simulator.

Fix: print the step.
Expect: SYNC_BOUND
"""

import time

from common import BATCH, FIXED, on_the_device, rows, simulated, update
from torch.utils.data import DataLoader

simulated()
model, optimizer = on_the_device()
for step, x in enumerate(DataLoader(rows(60), BATCH)):  # step
    loss = update(optimizer, model(x.to("sim", non_blocking=True)))
    print(step if FIXED else loss)  # blame
    time.sleep(0.025)
