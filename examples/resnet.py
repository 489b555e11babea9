"""ResNet-18 or -50 on CIFAR or on a folder of images, with torchmetrics and MLflow.

    python examples/resnet.py fit --config examples/resnet.yaml --data.root cifar-10-batches-bin

`--data.root` is the unpacked binary version of CIFAR-10 or CIFAR-100 (by Alex Krizhevsky), or a folder with `train` and
`val` in the layout of ImageNet or TinyImageNet. For those, also pass `--data.size 224` or `64`.
"""

import os
from pathlib import Path
from typing import Literal

import lightning as L
import numpy as np
import torch
from lightning.pytorch.cli import LightningCLI
from PIL import Image, ImageOps
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics.classification import MulticlassAccuracy

import lightning_hetero  # noqa: F401

# The config logs to a folder, and MLflow would rather have a database.
os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")


def convolution(inputs, outputs, kernel, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs, width, stride, bottleneck):
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            path = [convolution(inputs, width, 1), nn.ReLU(), convolution(width, width, 3, stride), nn.ReLU()]
        else:
            path = [convolution(inputs, width, 3, stride), nn.ReLU()]
        self.path = nn.Sequential(*path, convolution(width, self.outputs, 1 if bottleneck else 3))
        same = stride == 1 and inputs == self.outputs
        self.shortcut = nn.Identity() if same else convolution(inputs, self.outputs, 1, stride)

    def forward(self, x):
        return (self.path(x) + self.shortcut(x)).relu()


class ResNet(L.LightningModule):
    def __init__(self, classes: int, size: int, depth: Literal[18, 50] = 18, width: int = 64, lr: float = 0.1):
        super().__init__()
        self.save_hyperparameters()
        # Small images cannot spare the first two halvings.
        layers = [convolution(3, width, 3)] if size <= 64 else [convolution(3, width, 7, 2), nn.MaxPool2d(3, 2, 1)]
        layers, channels = [*layers, nn.ReLU()], width
        for stage, blocks in enumerate((2, 2, 2, 2) if depth == 18 else (3, 4, 6, 3)):
            for block in range(blocks):
                layers.append(Block(channels, width << stage, 2 if stage and not block else 1, depth == 50))
                channels = layers[-1].outputs
        self.net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))
        self.accuracy = MulticlassAccuracy(classes, average="micro")

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        self.accuracy.update(self.net(batch[0]), batch[1])
        self.log("accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.9, weight_decay=5e-4)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Pictures(Dataset):
    """Pairs of a label and a file or an array. In training, each is flipped and shifted at random."""

    def __init__(self, pairs, size, training):
        self.pairs, self.size, self.training = pairs, size, training

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, index):
        label, source = self.pairs[index]
        picture = Image.open(source).convert("RGB") if isinstance(source, Path) else Image.fromarray(source)
        pixels = torch.from_numpy(np.array(ImageOps.fit(picture, (self.size,) * 2))).permute(2, 0, 1) / 64 - 2
        if self.training:
            margin = self.size // 8
            top, left = torch.randint(2 * margin + 1, (2,)).tolist()
            pixels = nn.functional.pad(pixels, [margin] * 4)[:, top : top + self.size, left : left + self.size]
            pixels = pixels.flip(2) if torch.rand(()) < 0.5 else pixels
        return pixels, label


class Images(L.LightningDataModule):
    def __init__(self, root: str, size: int = 32, batch_size: int = 64, workers: int = 2):
        super().__init__()
        self.root, self.size, self.batch_size, self.workers = Path(root), size, batch_size, workers
        self.names = sorted(each.name for each in self.root.glob("train/*") if each.is_dir())
        self.classes = len(self.names) or (100 if (self.root / "train.bin").exists() else 10)
        if not self.names and not any(self.root.glob("*.bin")):
            raise FileNotFoundError(f"{root} has neither CIFAR's .bin files nor a train folder. Set --data.root.")

    def train_dataloader(self):
        pictures = Pictures(self.folder("train") if self.names else self.cifar(False), self.size, training=True)
        return DataLoader(pictures, self.batch_size, shuffle=True, num_workers=self.workers, drop_last=True)

    def val_dataloader(self):
        pictures = Pictures(self.folder("val") if self.names else self.cifar(True), self.size, training=False)
        return DataLoader(pictures, self.batch_size, num_workers=self.workers)

    def cifar(self, test):
        """A row is the label, after a coarser one in CIFAR-100, and then the pixels."""
        files = [each for each in sorted(self.root.glob("*.bin")) if each.name.startswith("test") == test]
        start = 2 if self.classes == 100 else 1
        rows = np.concatenate([np.fromfile(each, np.uint8) for each in files]).reshape(-1, start + 3072)
        return [(int(row[start - 1]), row[start:].reshape(3, 32, 32).transpose(1, 2, 0)) for row in rows]

    def folder(self, split):
        top, labels = self.root / split, {name: label for label, name in enumerate(self.names)}
        if (listing := top / "val_annotations.txt").exists():
            rows = (line.split() for line in listing.read_text().splitlines() if line.strip())
            return [(labels[name], top / "images" / file) for file, name, *_ in rows]
        files = (each for each in sorted(top.rglob("*")) if each.suffix.lower() in (".jpeg", ".jpg", ".png"))
        return [(labels[each.relative_to(top).parts[0]], each) for each in files]


class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.link_arguments("data.size", "model.size")
        parser.link_arguments("data.classes", "model.classes", apply_on="instantiate")


if __name__ == "__main__":
    CLI(ResNet, Images, save_config_kwargs={"overwrite": True})
