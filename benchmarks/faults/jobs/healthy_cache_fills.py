"""A cache grows by 100 MiB in the first epoch, and then stays."""

import functools

import numpy as np
from common import BATCH, FEATURES, on_the_cpu, update
from torch.utils.data import DataLoader, Dataset


@functools.cache
def decoded(index):
    return np.ones(16_000, dtype="f")


class Cached(Dataset):
    def __len__(self):
        return 50 * BATCH

    def __getitem__(self, index):
        return decoded(index)[:FEATURES]


model, optimizer = on_the_cpu()
for _ in range(6):
    for x in DataLoader(Cached(), BATCH):  # step
        update(optimizer, model(x))
