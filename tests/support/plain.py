"""A model's factory and loaders, as users of `lightning_hetero.plain` write them."""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import default_collate

from lightning_hetero.devices import rng
from lightning_hetero.plain import DistributedTrainer, TrainingConfig


class Factory:
    def create_model(self):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(10, 8), nn.Tanh(), nn.Linear(8, 3))

    def create_optimizer(self, model, config):
        return torch.optim.SGD(model.parameters(), lr=config.learning_rate, momentum=0.9)

    def create_criterion(self):
        return nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2]))


class Noise:
    def get_batch(self, batch_size, device):
        return torch.randn(batch_size, 10).to(device), torch.randint(3, (batch_size,)).to(device)

    def get_dataset_size(self):
        return 100


class InTurn(Noise):
    """It keeps a position."""

    def __init__(self):
        self.position = 0

    def get_batch(self, batch_size, device):
        numbers = torch.arange(self.position, self.position + batch_size, device=device)
        self.position += batch_size
        return (numbers[:, None] * torch.arange(1.0, 11)).sin(), numbers * numbers // 7 % 3


def rank():
    """A worker's rank, or ``None`` in the test's own process."""
    return dist.get_rank() if dist.is_initialized() and "RANK" in os.environ else None


class Net(nn.Sequential):
    """``before`` sees each batch of inputs, on the workers and in the reference."""

    def __init__(self, *middle, before=None):
        torch.manual_seed(0)
        super().__init__(nn.Linear(10, 8), *middle, nn.Tanh(), nn.Linear(8, 3))
        self.before = before

    def forward(self, inputs):
        changed = self.before and self.before(self, inputs)
        return super().forward(changed if isinstance(changed, torch.Tensor) else inputs)


class Parts(Factory):
    """A factory for the given parts, each of which is a function that makes it."""

    def __init__(self, model=Net, criterion=None, optimizer=None):
        self.create_model = model
        self.create_criterion = criterion or self.create_criterion
        self.create_optimizer = optimizer or self.create_optimizer


def note(folder, name, value):
    """On a worker, add a number to those that `noted` returns."""
    if rank() is not None:
        with open(folder / f"{name}-{rank()}", "a") as file:
            print(value, file=file)


def noted(folder, name):
    return [list(map(int, each.read_text().split())) for each in sorted(folder.glob(f"{name}-*"))]


def slow_last_rank(folder):
    """Return a ``before`` under which the last rank gets a small share. It notes the batch sizes."""

    def before(_, inputs):
        note(folder, "sizes", len(inputs))
        if rank() is not None:
            time.sleep(len(inputs) * (1.5e-3 if rank() == dist.get_world_size() - 1 else 3e-4))

    return before


def once(path):
    """Return true in the first worker that calls this."""
    if rank() is None or path.exists():
        return False
    path.touch()
    return True


def config(workers=2, **changes):
    return TrainingConfig(
        **{"batch_size": 12, "learning_rate": 0.1, "num_gpu_workers": 0, "num_cpu_workers": workers} | changes
    )


def reference(factory, loader, settings, seed, steps, loss_of=None):
    """Return the model and the losses of one process. ``loss_of`` takes a function for the loss of some rows."""
    model, criterion, losses = factory.create_model(), factory.create_criterion(), []
    optimizer, size = factory.create_optimizer(model, settings), settings.batch_size
    size *= settings.num_cpu_workers + settings.num_gpu_workers
    for iteration in range(steps):
        rng.seed_host(rng.derive_seed(seed, iteration))
        inputs, targets = (default_collate(list(each)) for each in loader.get_batch(size, torch.device("cpu")))

        def closure(inputs=inputs, targets=targets):
            def of_rows(rows=slice(None)):
                return criterion(model(inputs[rows]), targets[rows])

            optimizer.zero_grad()
            (loss := loss_of(of_rows) if loss_of else of_rows()).backward()
            closure.last = loss.item()
            return loss

        optimizer.step(closure)
        losses.append(closure.last)
    return model, losses


def in_loader_batches(count):
    return lambda of_rows: sum(of_rows(slice(start, None, count)) for start in range(count)) / count


def match_one_process(factory, make_loader, settings, calls, loss_of=None, tolerance=1e-5, **options):
    """Call ``train`` for each number of steps in ``calls``, compare with the reference, and return what it gave."""
    trainer = DistributedTrainer(factory, make_loader(), settings)
    results = [each for steps in calls for each in trainer.train(steps, **options)]
    model, losses = reference(factory, make_loader(), settings, seed_of(trainer), sum(calls), loss_of)
    assert [each["iteration"] for each in results] == list(range(1, sum(calls) + 1))
    close = {"atol": tolerance, "rtol": tolerance}
    torch.testing.assert_close([each["avg_loss"] for each in results], losses, **close)
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict(), **close)
    return trainer, results


def seed_of(trainer):
    return trainer._state.checkpoint()["seed"]
