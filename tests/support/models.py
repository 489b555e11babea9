"""Small models and data. A sample is ``(features, label, index)``."""

import time

import lightning as L
import torch
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset, default_collate, get_worker_info

FEATURES, CLASSES = 6, 3


def samples(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(count, FEATURES, generator=generator)
    return TensorDataset(features, torch.randint(CLASSES, (count,), generator=generator), torch.arange(count))


class Stream(IterableDataset):
    """Streams a dataset. With workers, each takes one of ``parts``."""

    def __init__(self, dataset, parts=None):
        self.dataset, self.parts = dataset, parts

    def __iter__(self):
        worker = get_worker_info()
        indices = self.parts[worker.id] if worker and self.parts else range(len(self.dataset))
        return (self.dataset[index] for index in indices)


class Spawning(L.LightningDataModule):
    """Its loader's worker gets a pickle of the collate method, and so of this object and its Trainer."""

    def __init__(self, rig):
        super().__init__()
        self.loader = rig.loader(
            samples(16), 4, collate_fn=self.collate, num_workers=1, multiprocessing_context="spawn"
        )

    def train_dataloader(self):
        return self.loader

    def collate(self, items):
        assert self.trainer.state.fn == "fit"
        return default_collate(items)


def mlp(*middle):
    return nn.Sequential(nn.Linear(FEATURES, 8), *middle, nn.Tanh(), nn.Linear(8, CLASSES))


class Net(L.LightningModule):
    """SGD with momentum and weight decay: unlike Adam, it shows a gradient of the wrong scale, or a spurious zero."""

    def __init__(self, *middle):
        super().__init__()
        self.layers = mlp(*middle)
        self.seen = []
        """The indices of each real training batch, with its epoch and batch number."""

    def forward(self, features):
        return self.layers(features)

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        self.seen.append((self.current_epoch, batch_idx, batch[2].tolist()))
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


class Counting(Net):
    """It would show a step that counted twice. Its weights start alike in any process."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.count = 0

    def training_step(self, batch):
        self.count += 1
        return self.loss(batch) * (1 + self.count / 10)


class SlowSecondRank(Net):
    def training_step(self, batch):
        time.sleep(len(batch[0]) * (0.001, 0.005)[self.global_rank])
        return self.loss(batch)


def weights(model):
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def fitted(trainer, model, *args, **kwargs):
    trainer.fit(model, *args, **kwargs)
    return weights(model)


def global_batches(seen_by_rank):
    """Each step's indices over all ranks, in order, by ``(epoch, batch number)``."""
    batches = {}
    for seen in seen_by_rank:
        for epoch, batch_idx, indices in seen:
            batches.setdefault((epoch, batch_idx), []).extend(indices)
    return dict(sorted(batches.items()))


class Recorder(L.pytorch.loggers.Logger):
    """Keeps each name's ``(step, value)`` pairs. It records on every rank."""

    name, version = "recorder", 0

    def __init__(self):
        super().__init__()
        self.all = {}

    @property
    def values(self):
        return {name: pairs for name, pairs in self.all.items() if not name.startswith("hetero/")}

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            self.all.setdefault(name, []).append((step, float(value)))

    def log_hyperparams(self, *args, **kwargs):
        pass
