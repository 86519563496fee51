"""An ordinary loop that prints its loss."""

from common import BATCH, on_the_cpu, rows, update
from torch.utils.data import DataLoader

model, optimizer = on_the_cpu()
for x in DataLoader(rows(300), BATCH, shuffle=True):  # step
    print(f"loss {update(optimizer, model(x)).item():.4f}")
