"""The device's queue hides a slow loader."""

import time

import torch
from common import BATCH, on_the_device, rows, simulated, update
from torch.utils.data import DataLoader


def slowly(samples):
    time.sleep(0.025)
    return torch.stack(samples)


simulated(12)
model, optimizer = on_the_device()
for x in DataLoader(rows(50), BATCH, collate_fn=slowly):  # step
    update(optimizer, model(x.to("sim")))
