"""Half a millisecond of Python per sample, before a torch call.

Fix: NumPy.
Expect: INPUT_BOUND preprocessing
"""

import math

import numpy as np
import torch
from common import BATCH, FEATURES, FIXED, on_the_cpu, update
from torch.utils.data import DataLoader, Dataset


def read_file(values):
    if FIXED:
        return values.cumsum()
    total, sums = 0.0, []
    for value in values.tolist():  # blame
        total += math.sin(value) * 0.5  # blame
        sums.append(total)  # blame
    return np.array(sums[:FEATURES])


class Signals(Dataset):
    values = np.random.rand(FEATURES if FIXED else 8000)

    def __len__(self):
        return 100 * BATCH

    def __getitem__(self, index):
        smooth = read_file(self.values)
        return torch.tensor(smooth, dtype=torch.float32).tanh()


model, optimizer = on_the_cpu()
for x in DataLoader(Signals(), BATCH):  # step
    update(optimizer, model(x))
