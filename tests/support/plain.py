"""A model's factory and loaders, as users of `lightning_hetero.plain` write them."""

import torch
from torch import nn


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
