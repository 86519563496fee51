"""A full validation runs every ten steps.

Fix: once, at the end.
Expect: RESIDUAL_HEAVY validation
"""

import torch
from common import BATCH, FIXED, on_the_cpu, rows, update
from torch.utils.data import DataLoader


@torch.no_grad()
def peek():
    model.eval()
    errors = [model(x).square().mean() for x in DataLoader(held_out, BATCH)]  # blame
    model.train()
    return torch.stack(errors).mean()


model, optimizer = on_the_cpu()
held_out = rows(80)
for step, x in enumerate(DataLoader(rows(160), BATCH)):  # step
    update(optimizer, model(x))
    if step % 10 == 5 and not FIXED:
        peek()
