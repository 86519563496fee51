"""Each batch is a hundred small tensors.

Fix: one.
Expect: INPUT_BOUND handoff
"""

import torch
from common import BATCH, FEATURES, FIXED, on_the_cpu, rows, update
from torch.utils.data import DataLoader


def as_pieces(samples):
    return [piece.clone() for piece in torch.cat(samples).chunk(1 if FIXED else 128)]


model, optimizer = on_the_cpu()
loader = DataLoader(rows(60), BATCH, num_workers=1, collate_fn=as_pieces)  # blame
for pieces in loader:  # step
    update(optimizer, model(torch.cat(pieces).view(BATCH, FEATURES)))
