"""The data set caches without a bound.

Fix: a bound.
Expect: MEMORY_CREEP workers
"""

import functools

import numpy as np
from common import BATCH, FEATURES, FIXED, on_the_cpu, update
from torch.utils.data import DataLoader, Dataset


@functools.lru_cache(maxsize=64 if FIXED else None)
def recording(index):
    return np.ones(8000, dtype="f")


class Clips(Dataset):
    def __len__(self):
        return 400 * BATCH

    def __getitem__(self, index):
        return recording(index)[:FEATURES].copy()


model, optimizer = on_the_cpu()
for x in DataLoader(Clips(), BATCH, num_workers=1):  # step
    update(optimizer, model(x))
