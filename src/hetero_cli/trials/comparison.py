"""`hetero test` runs this script, which compares short fits on the ranks with plain PyTorch on one CPU."""

import copy
import math
import sys
from typing import Any, NamedTuple

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from hetero_cli.doctor import describe
from hetero_cli.trials.running import save
from lightning_hetero import HeteroStrategy

_PER_RANK, _BATCHES, _EPOCHS = 8, 6, 2
_EXACT, _MIXED = 1e-3, 0.05  # These limits are fractions of how far training moves the weights.


class Case(NamedTuple):
    name: str
    shares: list[int] | None
    options: dict[str, Any]
    cap: int | None = None
    resumes: bool = False


class SmoothNet(L.LightningModule):
    """This model is smooth, because at a kink such as ReLU's a rounding error could change a whole gradient."""

    def __init__(self, normalises: bool = False) -> None:
        super().__init__()
        torch.manual_seed(0)
        norm = nn.BatchNorm2d(4) if normalises else nn.GroupNorm(2, 4)
        self.net = nn.Sequential(nn.Conv2d(1, 4, 3, bias=False), norm, nn.Tanh(), nn.Flatten(), nn.Linear(144, 4))
        self.replicas: list[list[float]] = []
        self.ranks: list[dict[str, str]] = []

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("loss", self.training_step(batch), sync_dist=True)

    def on_validation_end(self) -> None:
        run: Any = self.trainer.strategy.run  # type: ignore[attr-defined]
        kinds = run.world.channel.exchange("describing devices", describe(self.device))
        labels = zip(run.display.labels, kinds, strict=True)
        self.ranks = [{**label._asdict(), "kind": kind, "backend": run.world.backend} for label, kind in labels]

    def on_train_epoch_end(self) -> None:
        """Gather all ranks' weights here, because the end of training makes differing replicas equal."""
        gathered: Any = self.all_gather(self.flat_weights())
        self.replicas = gathered.reshape(self.trainer.world_size, -1).tolist()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)

    def flat_weights(self) -> Tensor:
        return torch.cat([each.detach().flatten() for each in self.state_dict().values() if each.is_floating_point()])


def make_data(count: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(1)
    images = torch.randn(count, 1, 8, 8, generator=generator)
    return TensorDataset(images, images.flatten(1)[:, :4].argmax(1))


def make_trainer(strategy: HeteroStrategy, **options: Any) -> L.Trainer:
    return L.Trainer(strategy=strategy, logger=False, enable_checkpointing=False, enable_progress_bar=False, **options)


def reference(model: SmoothNet, data: TensorDataset, batch_size: int, options: dict[str, Any]) -> Tensor:
    """Train in plain PyTorch, and return the weights that the ranks should reach."""
    optimizer, accumulation = model.configure_optimizers(), options.get("accumulate_grad_batches", 1)
    for _ in range(_EPOCHS):
        for number, batch in enumerate(DataLoader(data, batch_size), 1):
            (model.training_step(batch) / accumulation).backward()
            if number % accumulation == 0:
                nn.utils.clip_grad_norm_(model.parameters(), options.get("gradient_clip_val", math.inf))
                optimizer.step()
                optimizer.zero_grad()
    return model.flat_weights()


def train(case: Case, ranks: int, folder: str) -> dict[str, Any]:
    batch_size = _PER_RANK * ranks
    data, model = make_data(_BATCHES * batch_size - 3), SmoothNet("sync_batchnorm" in case.options)
    start, expected = model.flat_weights(), reference(copy.deepcopy(model), data, batch_size, case.options)
    checkpoint = None
    for steps in [_BATCHES + 2, -1] if case.resumes else [-1]:
        strategy = HeteroStrategy(global_batch_size=batch_size, shares=case.shares, max_batch_size=case.cap)
        trainer = make_trainer(strategy, max_epochs=_EPOCHS, max_steps=steps, limit_val_batches=0, **case.options)
        model = SmoothNet("sync_batchnorm" in case.options)
        trainer.fit(model, DataLoader(data, _PER_RANK), ckpt_path=checkpoint)
        if steps > 0:
            trainer.save_checkpoint(checkpoint := f"{folder}/half.ckpt")
    error = (torch.tensor(model.replicas) - expected).abs().max() / (expected - start).abs().max()
    return {"name": case.name, "error": error.item(), "limit": _MIXED if "precision" in case.options else _EXACT}


def main(folder: str) -> None:
    # TF32 keeps only 10 bits of a float32's fraction.
    torch.backends.cudnn.allow_tf32 = False
    data, model = make_data(101), SmoothNet()
    expected = model.training_step(list(data.tensors)).item()
    (found,) = make_trainer(HeteroStrategy()).validate(model, DataLoader(data, _PER_RANK), verbose=False)
    results = [{"name": "a logged mean", "error": abs(found["loss"] / expected - 1), "limit": _EXACT}]
    count = len(model.ranks)
    uneven = [1 + 2 * (rank % 3) for rank in range(count)]
    cases = [
        Case("unequal shares", uneven, {}),
        Case("micro-batches", uneven[::-1], {}, cap=3),
        Case("accumulation and clipping", uneven, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}),
        Case("synchronised BatchNorm", uneven, {"sync_batchnorm": True}),
        Case("resuming inside an epoch", uneven, {}, resumes=True),
        Case("mixed precision", uneven, {"precision": "16-mixed"}),
        Case("measured shares", None, {}),
    ]
    save({"ranks": model.ranks, "results": results + [train(case, count, folder) for case in cases]}, folder)


if __name__ == "__main__":
    main(sys.argv[1])
