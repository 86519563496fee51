"""The data is sorted by length, so rank 1 has the long sequences.

Fix: shuffle first.
Expect: COMPUTE_STRAGGLER larger_batches
Rank: 1
"""

from common import BATCH, FEATURES, FIXED, in_parallel, join_ranks, rows, update
from torch import nn
from torch.utils.data import DataLoader

rank = join_ranks()
layers = nn.Sequential(nn.Linear(FEATURES, 256), nn.Tanh(), nn.Linear(256, FEATURES))
model, optimizer = in_parallel(layers)

for x in DataLoader(rows(80), BATCH):  # step
    length = 200 if FIXED else (50, 350)[rank]
    update(optimizer, model(x[:, None].expand(-1, length, -1)))
