"""A worker rebuilds a vocabulary for each batch.

Fix: build it once.
Expect: INPUT_BOUND collate
"""

import torch
from common import BATCH, FIXED, on_the_cpu, rows, update
from torch.utils.data import DataLoader


class Encoder:
    words = tuple(f"word{index}" for index in range(250_000))
    table = None

    def __call__(self, samples):
        if self.table is None or not FIXED:
            self.table = {word: index for index, word in enumerate(self.words)}  # blame
        return torch.stack(samples) + self.table["word0"]


model, optimizer = on_the_cpu()
for x in DataLoader(rows(100), BATCH, num_workers=1, collate_fn=Encoder()):  # step
    update(optimizer, model(x))
