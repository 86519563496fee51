"""Weights are pruned by a quantile in every third step.

Fix: drop it.
Expect: RESIDUAL_HEAVY user_code
"""

from common import BATCH, FIXED, on_the_cpu, rows, update
from torch.utils.data import DataLoader

model, optimizer = on_the_cpu()
for step, x in enumerate(DataLoader(rows(120), BATCH)):  # step
    update(optimizer, model(x))
    if step % 3 == 0 and not FIXED:
        threshold = model[2].weight.detach().abs().quantile(0.1)  # blame
