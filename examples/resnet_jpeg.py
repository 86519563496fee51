"""Train a ResNet-18 in a plain loop, on JPEG files read from disk."""

import argparse
import random
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from stopwatch import Stopwatch
from torch import nn
from torch.utils.data import DataLoader, Dataset

CLASSES = 4
BATCH = 16
PHOTO_PIXELS = (1600, 1200)
CROP_PIXELS = 64


class Photos(Dataset):
    """A folder with a subfolder of JPEG files for each class."""

    def __init__(self, root: Path) -> None:
        self.files = sorted(root.glob("*/*.jp*g"))
        self.classes = sorted({file.parent.name for file in self.files})

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        file = self.files[index]
        image = Image.open(file).convert("RGB")
        side = min(image.size) * 3 // 4
        left, top = (random.randint(0, length - side) for length in image.size)
        image = image.resize((CROP_PIXELS,) * 2, box=(left, top, left + side, top + side))
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255
        return pixels, self.classes.index(file.parent.name)


def convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.main = nn.Sequential(
            convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs, 3, 1)
        )
        self.skip = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.main(x) + self.skip(x)).relu()


def resnet18(classes: int) -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(
        convolution(3, 64, 7, 2),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        *map(Block, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, classes),
    )


def write_photos(root: Path, count: int) -> None:
    generator = np.random.default_rng(0)
    for index in range(count):
        label = index % CLASSES
        pattern = generator.integers(0, 128, (120, 160, 3), dtype=np.uint8) + 32 * label
        (root / str(label)).mkdir(exist_ok=True)
        Image.fromarray(pattern).resize(PHOTO_PIXELS).save(root / str(label) / f"{index}.jpg")


def train(photos: Photos, workers: int, epochs: int, stopwatch: Stopwatch) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = resnet18(len(photos.classes)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    loader = DataLoader(photos, BATCH, shuffle=True, num_workers=workers)
    for epoch in range(epochs):
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            stopwatch.step_done()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="class folders of JPEGs (default: generated)")
    parser.add_argument("--batches", type=int, default=20, help="of generated photos")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--stopwatch", type=Path, help="where to save the time of each step")
    options = parser.parse_args()

    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as scratch:
        if options.data is None:
            write_photos(Path(scratch), options.batches * BATCH)
        train(Photos(options.data or Path(scratch)), options.workers, options.epochs, stopwatch)
    stopwatch.finish(options.stopwatch)


if __name__ == "__main__":
    main()
