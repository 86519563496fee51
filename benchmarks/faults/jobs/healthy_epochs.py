"""Each epoch ends in a short validation and a checkpoint."""

import torch
from common import BATCH, on_the_cpu, rows, update
from torch.utils.data import DataLoader

model, optimizer = on_the_cpu()
for _ in range(3):
    for x in DataLoader(rows(100), BATCH):  # step
        update(optimizer, model(x))
    with torch.no_grad():
        errors = [model(x).square().mean() for x in DataLoader(rows(10), BATCH)]
    torch.save(model.state_dict(), "model.pt")
