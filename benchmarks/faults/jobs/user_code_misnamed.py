"""A function named like a checkpoint ranks pairs in Python.

Fix: drop it.
Expect: RESIDUAL_HEAVY user_code
"""

from common import BATCH, FIXED, on_the_cpu, rows, update
from torch.utils.data import DataLoader


def save_checkpoint(scores):
    return sum(a > b for a in scores for b in scores)  # blame


model, optimizer = on_the_cpu()
for x in DataLoader(rows(120), BATCH):  # step
    output = model(x)
    update(optimizer, output)
    if not FIXED:
        concordance = save_checkpoint(output.flatten()[:700].tolist())
