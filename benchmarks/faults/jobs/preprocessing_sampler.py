"""The batch sampler sorts the whole data set for each batch.

Fix: sort once.
Expect: INPUT_BOUND preprocessing
"""

import random

from common import BATCH, FIXED, on_the_cpu, rows, update
from torch.utils.data import DataLoader


class Hardest:
    def __init__(self):
        self.scores = [random.random() for _ in range(100_000)]

    def __iter__(self):
        order = None
        for _ in range(100):
            if order is None or not FIXED:
                order = sorted(range(len(self.scores)), key=self.scores.__getitem__)  # blame
            yield [index % BATCH for index in order[:BATCH]]


model, optimizer = on_the_cpu()
for x in DataLoader(rows(1), batch_sampler=Hardest(), num_workers=1):  # step
    update(optimizer, model(x))
