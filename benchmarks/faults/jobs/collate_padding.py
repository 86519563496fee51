"""Sequences are padded element by element.

Fix: pad_sequence.
Expect: INPUT_BOUND collate
"""

import torch
from common import BATCH, FEATURES, FIXED, on_the_cpu, rows, update
from torch import nn
from torch.utils.data import DataLoader


def gather(sequences):
    if FIXED:
        return nn.utils.rnn.pad_sequence(sequences, batch_first=True)
    padded = torch.zeros(len(sequences), FEATURES)
    for _ in range(3):
        for row, sequence in enumerate(sequences):
            for column, value in enumerate(sequence):  # blame
                padded[row, column] = value  # blame
    return padded


model, optimizer = on_the_cpu()
for x in DataLoader(rows(100), BATCH, collate_fn=gather):  # step
    update(optimizer, model(x))
