"""Each new worker builds an index on its first read.

Fix: persistent workers.
Expect: INPUT_BOUND worker_startup
"""

import itertools

import torch
from common import BATCH, FEATURES, FIXED, on_the_cpu, update
from torch.utils.data import DataLoader, Dataset


class Indexed(Dataset):
    offsets = None

    def __len__(self):
        return 20 * BATCH

    def __getitem__(self, index):
        if self.offsets is None:
            self.offsets = list(itertools.accumulate(len(str(n)) for n in range(4_000_000)))[:999]
        return torch.full((FEATURES,), self.offsets[index] / 1e4)


model, optimizer = on_the_cpu()
loader = DataLoader(Indexed(), BATCH, num_workers=1, persistent_workers=FIXED)  # blame
for _ in range(8):
    for x in loader:  # step
        update(optimizer, model(x))
