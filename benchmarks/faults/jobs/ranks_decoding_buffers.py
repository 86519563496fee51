"""Rank 0's shard is compressed, and BatchNorm moves the wait into forward.

Fix: decompress it once.
Expect: INPUT_STRAGGLER preprocessing
Rank: 0
"""

import gzip
import random

import torch
from common import BATCH, FEATURES, FIXED, Mixer, in_parallel, join_ranks, update
from torch import nn
from torch.utils.data import DataLoader, Dataset

PACKED = gzip.compress(bytes(random.choices(range(16), k=200_000)))


class Shard(Dataset):
    def __len__(self):
        return 80 * BATCH

    def __getitem__(self, index):
        raw = PACKED if rank or FIXED else gzip.decompress(PACKED)  # blame
        return torch.tensor(list(raw[index : index + FEATURES])) / 255


rank = join_ranks()
model, optimizer = in_parallel(nn.Sequential(nn.BatchNorm1d(FEATURES), Mixer()))
for x in DataLoader(Shard(), BATCH):  # step
    update(optimizer, model(x))
