"""A worker decodes large JPEGs to shrink them.

Fix: store them small.
Expect: INPUT_BOUND preprocessing
"""

import functools
import io

import numpy as np
import torch
from common import BATCH, FIXED, on_the_cpu, update
from PIL import Image
from torch.utils.data import DataLoader, Dataset


class Decode:
    def __call__(self, data):
        return Image.open(io.BytesIO(data)).convert("L")  # blame


class Shrink:
    def __call__(self, image):
        return torch.tensor(np.array(image.resize((8, 8), Image.NEAREST))).flatten() / 255


class Photos(Dataset):
    def __init__(self, side):
        file = io.BytesIO()
        Image.effect_noise((side, side), 60).convert("RGB").save(file, "JPEG")
        self.data, self.steps = file.getvalue(), [Decode(), Shrink()]

    def __len__(self):
        return 80 * BATCH

    def __getitem__(self, index):
        return functools.reduce(lambda value, step: step(value), self.steps, self.data)


if __name__ == "__main__":
    model, optimizer = on_the_cpu()
    photos = Photos(8 if FIXED else 640)
    for x in DataLoader(photos, BATCH, num_workers=1, multiprocessing_context="forkserver"):  # step
        update(optimizer, model(x))
