"""The whole state is saved every other step.

Fix: once, at the end.
Expect: RESIDUAL_HEAVY checkpoint
"""

import torch
from common import BATCH, FIXED, on_the_cpu, rows, update
from torch.utils.data import DataLoader


def note_progress():
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "bank": bank}
    torch.save(state, "state.pt")  # blame


model, optimizer = on_the_cpu()
bank = torch.randn(8_000_000)
for step, x in enumerate(DataLoader(rows(120), BATCH)):  # step
    update(optimizer, model(x))
    if step % 2 == 0 and not FIXED:
        note_progress()
