"""`hetero benchmark` times this script by default. It trains a conv net of 0.4M parameters on 32 by 32 noise."""

from itertools import pairwise

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset


class ConvNet(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise([3, 64, 128, 256]):
            layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.ReLU(), nn.MaxPool2d(2)]
        self.net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(256 * 4 * 4, 10))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    L.seed_everything(0, verbose=False)
    data = TensorDataset(torch.randn(256, 3, 32, 32), torch.randint(10, (256,)))
    loader = DataLoader(data, 32, sampler=RandomSampler(data, replacement=True, num_samples=1 << 20), drop_last=True)
    L.Trainer(max_epochs=-1).fit(ConvNet(), loader)
