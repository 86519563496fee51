"""Hashing samples outlasts the device's work.

Fix: drop it.
Expect: INPUT_BOUND preprocessing
"""

import hashlib

import torch
from common import BATCH, FIXED, on_the_device, simulated, update
from torch.utils.data import DataLoader, Dataset


class Verified(Dataset):
    blob = bytes(1 if FIXED else 1_500_000)

    def __len__(self):
        return 40 * BATCH

    def __getitem__(self, index):
        digest = hashlib.sha512(self.blob).digest()  # blame
        return torch.tensor(list(digest)) / 255


simulated()
model, optimizer = on_the_device()
for x in DataLoader(Verified(), BATCH):  # step
    update(optimizer, model(x.to("sim", non_blocking=True)))
