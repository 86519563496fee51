"""One rank of a sharded model reads from a slow disk.

Fix: a fast one.
Expect: INPUT_STRAGGLER storage
Rank: 1
"""

import time

import torch
from common import BATCH, FEATURES, FIXED, Mixer, join_ranks, update
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, Dataset


class Shard(Dataset):
    def __len__(self):
        return 80 * BATCH

    def __getitem__(self, index):
        if rank == 1 and not FIXED:
            time.sleep(0.0015)  # blame
        return torch.ones(FEATURES)


rank = join_ranks()
model = fully_shard(Mixer())
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for x in DataLoader(Shard(), BATCH):  # step
    update(optimizer, model(x))
