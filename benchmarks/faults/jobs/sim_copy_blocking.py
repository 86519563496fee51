"""A blocking copy comes just before host work.

Fix: non_blocking.
Expect: H2D_BOUND blocking
"""

import math

from common import BATCH, FIXED, on_the_device, rows, simulated, update
from torch.utils.data import DataLoader

simulated()
model, optimizer = on_the_device()
for x in DataLoader(rows(60), BATCH):  # step
    x = x.to(0, non_blocking=FIXED)  # blame
    curriculum = sum(math.log1p(i) for i in range(300_000))
    update(optimizer, model(x))
