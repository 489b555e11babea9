"""The models that the benchmarks train. Each function takes a number of samples, and returns a model and its data."""

import runpy
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset


class Classifier(L.LightningModule):
    def __init__(self, net, rate=1e-3, anneals=False):
        super().__init__()
        self.net, self.rate, self.anneals = net, rate, anneals

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch):
        inputs, targets = batch
        loss = nn.functional.cross_entropy(self(inputs).flatten(0, -2), targets.flatten())
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        inputs, targets = batch
        self.log("accuracy", (self(inputs).argmax(-1) == targets).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.rate, fused=True)
        if not self.anneals:
            return optimizer
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class LanguageModel(Classifier):
    def forward(self, inputs):
        return self.net(inputs, use_cache=False).logits


class Noise(Dataset):
    """Any number of samples, in no memory to speak of."""

    def __init__(self, count, width):
        self.count, self.rows = count, torch.randn(256, width, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.rows[index % 256], index % 10


@torch.no_grad()
def accuracy(model, data):
    inputs, targets = data.tensors
    return (model(inputs).argmax(-1) == targets).float().mean().item()


def conv_net(samples):
    alike = {"generator": torch.Generator().manual_seed(0)}
    data = TensorDataset(torch.randn(samples, 3, 32, 32, **alike), torch.randint(10, (samples,), **alike))
    return Classifier(_convolutions(3)), data


def transformer(samples):
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
    net = nn.Sequential(nn.Embedding(256, 128), nn.TransformerEncoder(layer, 2), nn.Linear(128, 256))
    return Classifier(net), TensorDataset(torch.randint(256, (samples, 64)), torch.randint(256, (samples, 64)))


def mlp(width, depth):
    return lambda samples: (Classifier(_layers(width, depth)), Noise(samples, 64))


def digits_conv_net(_):
    def enlarged(inputs):
        return nn.functional.interpolate(inputs.view(-1, 1, 8, 8), 32, mode="bilinear")

    return Classifier(_convolutions(1)), *(TensorDataset(enlarged(x), y) for x, y in _digits(held_out=360))


def digits_mlp(_):
    return Classifier(_layers(2304, 2), anneals=True), *(TensorDataset(*each) for each in _digits(held_out=773))


def distilgpt2(samples):
    """On the language reference that comes with Python."""
    from pydoc_data.topics import topics

    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name = "distilbert/distilgpt2"
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)("\n".join(topics.values())).input_ids)
    rows = tokens.unfold(0, 33, 32)[:samples]
    model = LanguageModel(transformers.AutoModelForCausalLM.from_pretrained(name).train(), rate=5e-5)
    return model, TensorDataset(rows[:, :-1], rows[:, 1:])


class Rows(list):
    collate = None


def lora(samples):
    """The example's job on a smaller model and shorter rows. Without dropout, so that weights can be compared."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    example, name = runpy.run_path(str(Path(__file__).parents[1] / "examples/lora.py")), "distilbert/distilgpt2"
    model, (rows, collate) = example["FineTuning"](name), example["paragraphs"](name, longest=32)
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
    data = Rows(rows[:samples])
    data.collate = collate
    return model, data


def _convolutions(channels):
    layers = []
    for inputs, outputs in [(channels, 32), (32, 64), (64, 128)]:
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 4 * 4, 10))


def _layers(width, depth):
    hidden = [each for _ in range(depth) for each in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), *hidden, nn.Linear(width, 10))


def _digits(held_out):
    """The UCI handwritten digits, by Alpaydin and Kaynak, as scikit-learn ships them."""
    from sklearn.datasets import load_digits

    inputs, targets = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))
    return [(inputs[part].float() / 16, targets[part]) for part in (order[held_out:], order[:held_out])]


# Each with its batch size on one rank.
WORKLOADS = {
    "conv net": (conv_net, 64),
    "transformer": (transformer, 32),
    "tiny MLP": (mlp(64, 1), 32),
    "deep MLP": (mlp(512, 16), 1024),
    "100M MLP": (mlp(2048, 24), 16),
    "digits conv net": (digits_conv_net, 64),
    "digits MLP": (digits_mlp, 32),
    "distilgpt2": (distilgpt2, 8),
    "LoRA": (lora, 1),
}
