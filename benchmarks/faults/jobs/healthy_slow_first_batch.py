"""The first batch takes two seconds."""

import time

import torch
from common import BATCH, FEATURES, on_the_cpu, update
from torch.utils.data import DataLoader, Dataset


class Cold(Dataset):
    def __len__(self):
        return 200 * BATCH

    def __getitem__(self, index):
        if index == 0:
            time.sleep(2)
        return torch.randn(FEATURES)


model, optimizer = on_the_cpu()
for x in DataLoader(Cold(), BATCH):  # step
    update(optimizer, model(x))
