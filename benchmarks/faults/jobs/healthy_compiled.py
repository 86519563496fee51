"""A compiled model meets a short last batch."""

import torch
from common import BATCH, on_the_cpu, rows, update
from torch.utils.data import DataLoader

body, optimizer = on_the_cpu()
model = torch.compile(body, backend="aot_eager")
for _ in range(3):
    for x in DataLoader(rows(70)[:-5], BATCH):  # step
        update(optimizer, model(x))
