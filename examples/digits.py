"""Train a conv net on scikit-learn's handwritten digits, across unequal ranks.

python examples/digits.py                  # batches sized by each rank's speed
python examples/digits.py --strategy ddp   # equal batches, for comparison
"""

import argparse
import time

import lightning as L
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

import lightning_hetero  # noqa: F401  (registers strategy="hetero")


class Digits(L.LightningModule):
    def __init__(self):
        super().__init__()
        layers = [nn.Upsample(scale_factor=2, mode="bilinear")]
        for inputs, outputs in [(1, 32), (32, 64), (64, 64)]:
            layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.ReLU()]
        self.net = nn.Sequential(*layers, nn.MaxPool2d(4), nn.Flatten(), nn.Linear(64 * 4 * 4, 10))
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def training_step(self, batch):
        images, labels = batch
        loss = nn.functional.cross_entropy(self.net(images), labels, label_smoothing=0.1)
        self.log("loss", loss, prog_bar=True)
        return loss

    def test_step(self, batch):
        images, labels = batch
        self.accuracy.update(self.net(images), labels)
        self.log("test_accuracy", self.accuracy)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class SlowDown(L.Callback):
    """Makes the last rank act like a device `factor` times slower, by pausing for as long as it computes."""

    def __init__(self, factor):
        self.factor = factor

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        self.started = time.perf_counter()

    def on_fit_start(self, trainer, model):
        if trainer.global_rank == trainer.world_size - 1:
            # The first layer's gradient is the last that backward computes.
            next(model.parameters()).register_hook(self.pause)

    def pause(self, gradient):
        if gradient.is_cuda:
            torch.cuda.synchronize()
        time.sleep((self.factor - 1) * (time.perf_counter() - self.started))


class Stopwatch(L.Callback):
    def on_train_start(self, trainer, model):
        self.seconds = -time.perf_counter()

    def on_train_end(self, trainer, model):
        self.seconds += time.perf_counter()


def datasets():
    digits = load_digits()
    images, labels = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1), torch.tensor(digits.target)
    parts = train_test_split(range(len(labels)), test_size=0.2, random_state=0, stratify=digits.target)
    return [TensorDataset(images[part], labels[part]) for part in parts]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--strategy", default="hetero", choices=["hetero", "ddp"])
    parser.add_argument("--epochs", type=int, default=15)
    args = parser.parse_args()

    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    accelerator, names = ("cuda", gpus) if len(gpus) > 1 else ("cpu", ["cpu", "cpu"])
    equal = len(set(names)) == 1
    stopwatch = Stopwatch()

    L.seed_everything(0, verbose=False)
    train, test = datasets()
    model = Digits()
    trainer = L.Trainer(
        strategy=args.strategy,
        accelerator=accelerator,
        devices=len(names),
        max_epochs=args.epochs,
        callbacks=[stopwatch, SlowDown(3)] if equal else [stopwatch],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    if equal:
        trainer.print(
            f"The {len(names)} devices here are equal, so rank {len(names) - 1} is slowed 3 times on purpose."
        )
    trainer.fit(model, DataLoader(train, batch_size=48, shuffle=True))
    (result,) = trainer.test(model, DataLoader(test, batch_size=60), verbose=False)

    trainer.print(f"{args.strategy}: {args.epochs * len(train) / stopwatch.seconds:,.0f} samples/s")
    trainer.print(f"test accuracy: {result['test_accuracy']:.1%}")


if __name__ == "__main__":
    main()
