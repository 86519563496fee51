"""CUDA_LAUNCH_BLOCKING was left set.

Fix: unset it.
Expect: DEBUG_MODE launch_blocking
"""

import os

from common import BATCH, FIXED, on_the_device, rows, simulated, update
from torch import nn
from torch.utils.data import DataLoader

os.environ["CUDA_LAUNCH_BLOCKING"] = "0" if FIXED else "1"
simulated(product_ms=0.6)
model, optimizer = on_the_device(nn.Sequential(*(nn.Linear(64, 64) for _ in range(12))))
for x in DataLoader(rows(70), BATCH):  # step
    update(optimizer, model(x.to("sim", non_blocking=True)))
