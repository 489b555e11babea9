"""The models that the benchmarks train, on random data."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import TensorDataset


class Classifier(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch):
        inputs, targets = batch
        loss = nn.functional.cross_entropy(self.net(inputs).flatten(0, -2), targets.flatten())
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def conv_net(samples):
    layers = []
    for inputs, outputs in [(3, 32), (32, 64), (64, 128)]:
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.ReLU(), nn.MaxPool2d(2)]
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 4 * 4, 10))
    return Classifier(net), TensorDataset(torch.randn(samples, 3, 32, 32), torch.randint(10, (samples,)))


def transformer(samples):
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
    net = nn.Sequential(nn.Embedding(256, 128), nn.TransformerEncoder(layer, 2), nn.Linear(128, 256))
    return Classifier(net), TensorDataset(torch.randint(256, (samples, 64)), torch.randint(256, (samples, 64)))


# Each with its batch size on one rank.
WORKLOADS = {"conv net": (conv_net, 64), "transformer": (transformer, 32)}
