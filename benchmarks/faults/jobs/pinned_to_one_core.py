"""The trainer and its worker are pinned to one core.

Fix: unpin them.
Expect: CPU_CONTENTION affinity
"""

import os

import numpy as np
from common import BATCH, FEATURES, FIXED, on_the_cpu, update
from torch.utils.data import DataLoader, Dataset


class Sorted(Dataset):
    values = np.random.rand(50_000)

    def __len__(self):
        return 200 * BATCH

    def __getitem__(self, index):
        return np.sort(self.values)[:FEATURES].astype("f")


if not FIXED:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
model, optimizer = on_the_cpu()
for x in DataLoader(Sorted(), BATCH, num_workers=1):  # step
    update(optimizer, model(x))
