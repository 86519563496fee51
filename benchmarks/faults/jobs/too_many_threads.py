"""torch's pool has 32 threads for each core.

Fix: one.
Expect: CPU_CONTENTION threads
"""

import os

import torch
from common import BATCH, FIXED, on_the_cpu, rows, update
from torch.utils.data import DataLoader

torch.set_num_threads(len(os.sched_getaffinity(0)) * (1 if FIXED else 32))
model, optimizer = on_the_cpu()
for x in DataLoader(rows(150), BATCH):  # step
    update(optimizer, model(x))
