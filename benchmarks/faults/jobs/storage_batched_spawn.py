"""A spawned worker runs a slow tool for each batch.

Fix: read directly.
Expect: INPUT_BOUND storage
"""

import subprocess

import torch
from common import BATCH, FEATURES, FIXED, on_the_cpu, update
from torch.utils.data import DataLoader, Dataset


class Archive(Dataset):
    def __len__(self):
        return 80 * BATCH

    def __getitems__(self, indices):
        return self.augment(len(indices))

    def augment(self, count):
        if not FIXED:
            subprocess.run(["sleep", "0.04"], check=True)  # blame
        return list(torch.randn(count, FEATURES))


if __name__ == "__main__":
    model, optimizer = on_the_cpu()
    loader = DataLoader(Archive(), BATCH, num_workers=1, multiprocessing_context="spawn")
    for x in loader:  # step
        update(optimizer, model(x))
