"""Two workers take a long FFT of each sample.

Fix: a short one.
Expect: INPUT_BOUND preprocessing
"""

import numpy as np
from common import BATCH, FEATURES, FIXED, on_the_cpu, update
from torch.utils.data import DataLoader, IterableDataset


class Spectra(IterableDataset):
    def __iter__(self):
        audio = np.random.rand(128 if FIXED else 200_000)
        for _ in range(40 * BATCH):
            spectrum = np.fft.rfft(audio)  # blame
            yield np.tanh(spectrum[:FEATURES].real).astype("f")


model, optimizer = on_the_cpu()
for x in DataLoader(Spectra(), BATCH, num_workers=2):  # step
    update(optimizer, model(x))
