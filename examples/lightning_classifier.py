"""Train a small convolutional classifier with Lightning, validating twice an epoch."""

import argparse
import tempfile
from pathlib import Path

import lightning
import torch
from stopwatch import Stopwatch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

CLASSES = 10
BATCH = 32


class Classifier(lightning.LightningModule):
    def __init__(self, stopwatch: Stopwatch) -> None:
        super().__init__()
        self.stopwatch = stopwatch
        self.layers = nn.Sequential(
            nn.Conv2d(3, 32, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3, stride=2),
            nn.ReLU(),
            nn.Conv2d(64, 128, 3, stride=2),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(128, CLASSES),
        )

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self.layers(images), labels)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        images, labels = batch
        self.log("accuracy", (self.layers(images).argmax(1) == labels).float().mean())

    def on_train_batch_end(self, *args: object) -> None:
        self.stopwatch.step_done()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def tinted_noise(batches: int) -> TensorDataset:
    labels = torch.randint(CLASSES, (batches * BATCH,))
    return TensorDataset(torch.randn(len(labels), 3, 32, 32) + labels.view(-1, 1, 1, 1) / 5, labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batches", type=int, default=60, help="in each epoch")
    parser.add_argument("--stopwatch", type=Path, help="where to save the time of each step")
    options = parser.parse_args()

    lightning.seed_everything(0)
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as scratch:
        trainer = lightning.Trainer(
            max_epochs=options.epochs,
            val_check_interval=0.5,
            devices=1,
            default_root_dir=scratch,
            logger=False,
        )
        trainer.fit(
            Classifier(stopwatch),
            DataLoader(tinted_noise(options.batches), BATCH, shuffle=True),
            DataLoader(tinted_noise(4), BATCH),
        )
    stopwatch.finish(options.stopwatch)


if __name__ == "__main__":
    main()
