"""The cache is emptied in each step.

Fix: do not.
Expect: RESIDUAL_HEAVY empty_cache
"""

import torch
from common import BATCH, FIXED, on_the_device, rows, simulated, update
from torch.utils.data import DataLoader

simulated().stream.empty_cache_s = 0.03
model, optimizer = on_the_device()
for x in DataLoader(rows(50), BATCH):  # step
    update(optimizer, model(x.to("sim", non_blocking=True)))
    if not FIXED:
        torch.sim.empty_cache()  # blame
