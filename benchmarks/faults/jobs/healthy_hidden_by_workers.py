"""Storage is slow, and four workers hide it."""

import time

import torch
from common import BATCH, on_the_cpu, rows, update
from torch.utils.data import DataLoader


def slowly(samples):
    time.sleep(0.02)
    return torch.stack(samples)


model, optimizer = on_the_cpu(1536)
for x in DataLoader(rows(150), BATCH, num_workers=4, collate_fn=slowly):  # step
    update(optimizer, model(x))
