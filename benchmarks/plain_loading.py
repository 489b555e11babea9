"""What `lightning_hetero.plain` gains when its two workers take turns to load, with a loader that is slow."""

import os
import tempfile
from contextlib import chdir, redirect_stdout
from functools import partial

import torch
from harness import Targets, interleaved, ratios, spread
from torch import nn

from lightning_hetero.plain import DistributedTrainer, TrainingConfig

ROUNDS, STEPS, WARM_UP = 7, 60, 12
CONFIG = TrainingConfig(batch_size=32, num_gpu_workers=0, num_cpu_workers=2)


class Factory:
    def create_model(self):
        layers = [each for size in (3, 16, 16) for each in (nn.Conv2d(size, 16, 3, padding=1), nn.ReLU())]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 32 * 32, 10))

    def create_optimizer(self, model, config):
        return torch.optim.SGD(model.parameters(), lr=config.learning_rate)

    def create_criterion(self):
        return nn.CrossEntropyLoss()


class Images:
    """Shrinks large random images, as a loader that decodes and resizes files would."""

    def get_batch(self, batch_size, device):
        large = torch.rand(batch_size, 3, 192, 192, device=device)
        return nn.functional.avg_pool2d(large, 6), torch.randint(10, (batch_size,), device=device)

    def get_dataset_size(self):
        return 10_000


class CountedImages(Images):
    """It has state, so every worker loads every batch."""

    calls = 0

    def get_batch(self, batch_size, device):
        self.calls += 1
        return super().get_batch(batch_size, device)


def step_time(name, loader):
    with open(os.devnull, "w") as nothing, redirect_stdout(nothing):
        results = DistributedTrainer(Factory(), loader(), CONFIG).train(STEPS)[WARM_UP:]
    assert {each["num_workers"] for each in results} == {2}
    return {name: 1e3 * sum(each["total_step_time"] for each in results) / len(results)}


def main():
    cases = [partial(step_time, "in turns", Images), partial(step_time, "on both", CountedImages)]
    with Targets() as targets, tempfile.TemporaryDirectory() as folder, chdir(folder):
        rounds = interleaved(cases, ROUNDS, "ms a step")
        for name in rounds[0]:
            print(f"| ms a step, loading {name} | {spread((each[name] for each in rounds), '.0f')} | |")
        targets.check("Speed with loading in turns", ratios(rounds, "on both", "in turns"), ".2f", least=1.2)


if __name__ == "__main__":
    main()
