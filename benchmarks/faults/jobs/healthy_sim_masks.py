"""A mask and torch.nonzero wait for the device, and cost nothing."""

import torch
from common import BATCH, on_the_device, rows, simulated, update
from torch.utils.data import DataLoader

simulated(12)
model, optimizer = on_the_device()
for x in DataLoader(rows(50), BATCH):  # step
    output = model(x.to("sim", non_blocking=True))
    update(optimizer, output)
    hits = len(torch.nonzero(output.detach() > 0))
