"""One rank reads from a slow disk.

Fix: a fast one.
Expect: INPUT_STRAGGLER storage
Rank: 1
"""

import time

import torch
from common import BATCH, FEATURES, FIXED, in_parallel, join_ranks, update
from torch.utils.data import DataLoader, Dataset


class Shard(Dataset):
    def __len__(self):
        return 80 * BATCH

    def __getitem__(self, index):
        if rank == 1 and not FIXED:
            time.sleep(0.0015)  # blame
        return torch.ones(FEATURES)


rank = join_ranks()
model, optimizer = in_parallel()
for x in DataLoader(Shard(), BATCH):  # step
    update(optimizer, model(x))
