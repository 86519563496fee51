"""Hand-written attention on sequences of varying length, with no DataLoader."""

import random

import torch
from common import BATCH, FEATURES, update
from torch import nn


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.out = nn.Linear(FEATURES, 3 * 256), nn.Linear(256, FEATURES)

    def forward(self, x):
        query, key, value = self.project(x).chunk(3, dim=-1)
        weights = (query @ key.transpose(1, 2) / 16).softmax(dim=-1)
        return x + self.out(weights @ value)


model = nn.Sequential(Attention(), Attention())
optimizer, data = torch.optim.AdamW(model.parameters()), torch.randn(BATCH, 64, FEATURES)
for _ in range(200):  # step
    x = data[:, : random.randint(24, 64)]
    update(optimizer, model(x))
