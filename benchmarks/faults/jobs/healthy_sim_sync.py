"""A blocking copy and an .item() in each step, with nothing behind them."""

from common import BATCH, on_the_device, rows, simulated, update
from torch.utils.data import DataLoader

simulated(12)
model, optimizer = on_the_device()
losses = []
for x in DataLoader(rows(50), BATCH):  # step
    losses.append(update(optimizer, model(x.to("sim"))).item())
