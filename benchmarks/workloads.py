"""The models that the benchmarks train. Each function takes a number of samples, and returns a model and its data."""

import runpy
import time
from functools import partial
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import Dataset, TensorDataset

OPTIMIZERS = {
    "fused": partial(torch.optim.AdamW, fused=True),
    "default": torch.optim.AdamW,
    "ZeRO": partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW, fused=True),
}


class Classifier(L.LightningModule):
    def __init__(self, net, rate=1e-3, anneals=False):
        super().__init__()
        self.net, self.rate, self.anneals = net, rate, anneals
        self.make_optimizer = OPTIMIZERS["fused"]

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
        optimizer = self.make_optimizer(self.parameters(), lr=self.rate)
        if not self.anneals:
            return optimizer
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Scored(Classifier):
    """It is validated by its loss, and keeps each score with its time."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.scores = []

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch[0]).flatten(0, -2), batch[1].flatten())

    def validation_step(self, batch):
        self.log("held_out", self.loss(batch))

    def on_validation_end(self):
        self.scores.append((time.monotonic(), self.trainer.callback_metrics["held_out"].item()))


class FullySharded(Classifier):
    """An MLP under FSDP2, in which each layer's weights are gathered only while it runs."""

    def configure_model(self):
        for layer in (*(each for each in self.net if isinstance(each, nn.Linear)), self.net):
            fully_shard(layer, mesh=self.device_mesh["data_parallel"])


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


class Repeated(TensorDataset):
    """Any number of samples, from a few rows."""

    def __init__(self, count, *tensors):
        super().__init__(*tensors)
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return super().__getitem__(index % len(self.tensors[0]))


class ImageClassifier(Classifier):
    def forward(self, pixels):
        """Images stay bytes until they are on the device, so that loading them keeps up with a GPU."""
        return self.net(pixels / 64 - 2)


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        path = [_normed(inputs, width, 1), nn.ReLU(), _normed(width, width, 3, stride), nn.ReLU()]
        self.path = nn.Sequential(*path, _normed(width, 4 * width, 1))
        self.shortcut = nn.Identity() if inputs == 4 * width else _normed(inputs, 4 * width, 1, stride)

    def forward(self, x):
        return (self.path(x) + self.shortcut(x)).relu()


class Chain(nn.ModuleList):
    def __init__(self, depth, width):
        super().__init__(nn.Linear(width, width) for _ in range(depth))

    def forward(self, x):
        for layer in self:
            x = x.add(layer(x), alpha=1 / len(self))
        return x


class Decoder(nn.Module):
    def __init__(self, words, length, width, depth):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(words, width), nn.Parameter(torch.zeros(length, width))
        layer = nn.TransformerEncoderLayer(width, 8, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, depth, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, words)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        return self.head(self.layers(self.embedding(tokens) + self.positions, mask, is_causal=True))


@torch.no_grad()
def accuracy(model, data):
    inputs, targets = data.tensors
    return (model(inputs).argmax(-1) == targets).float().mean().item()


def conv_net(samples, size=32):
    alike = {"generator": torch.Generator().manual_seed(0)}
    data = TensorDataset(torch.randn(samples, 3, size, size, **alike), torch.randint(10, (samples,), **alike))
    return Classifier(_convolutions(3, size)), data


def many_tensors(samples):
    return Classifier(nn.Sequential(nn.Linear(64, 16), Chain(2499, 16))), Noise(samples, 64)


def transformer(samples):
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
    net = nn.Sequential(nn.Embedding(256, 128), nn.TransformerEncoder(layer, 2), nn.Linear(128, 256))
    return Classifier(net), TensorDataset(torch.randint(256, (samples, 64)), torch.randint(256, (samples, 64)))


def resnet50(samples, size=224, width=64):
    layers, channels = [_normed(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], width
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(channels, width << stage, 2 if stage and not block else 1))
            channels = 4 * width << stage
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))
    alike = {"generator": torch.Generator().manual_seed(0)}
    images = torch.randint(256, (256, 3, size, size), dtype=torch.uint8, **alike)
    return ImageClassifier(net), Repeated(samples, images, torch.randint(1000, (256,), **alike))


def decoder(samples, words=8192, length=512, width=512, depth=6):
    rows = torch.randint(words, (256, length + 1), generator=torch.Generator().manual_seed(0))
    return Classifier(Decoder(words, length, width, depth)), Repeated(samples, rows[:, :-1], rows[:, 1:])


def mlp(width, depth):
    return lambda samples: (Classifier(_layers(width, depth)), Noise(samples, 64))


def digits_conv_net(_):
    def enlarged(inputs):
        return nn.functional.interpolate(inputs.view(-1, 1, 8, 8), 32, mode="bilinear")

    return Classifier(_convolutions(1)), *(TensorDataset(enlarged(x), y) for x, y in _digits(held_out=360))


def digits_mlp(_):
    return Classifier(_layers(2304, 2), anneals=True), *(TensorDataset(*each) for each in _digits(held_out=773))


def noisy_digits(samples):
    """Each sample is a digit with noise of its own, so that the loss stays well above zero."""

    def noisy(inputs, targets, count, **alike):
        chosen = torch.randint(len(inputs), (count,), **alike)
        return TensorDataset(
            (inputs[chosen] + 0.4 * torch.randn(count, 64, **alike)).view(-1, 1, 8, 8), targets[chosen]
        )

    (training, held_out), model = _digits(held_out=360), Scored(_convolutions(1, 8), rate=2e-3, anneals=True)
    return model, noisy(*training, samples), noisy(*held_out, 8192, generator=torch.Generator().manual_seed(0))


def text_decoder(samples, length, width, depth, anneals=True, held_out=1024):
    """On the characters of the language reference that comes with Python. Its last twentieth is held out."""
    from pydoc_data.topics import topics

    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    text = torch.tensor(list("\n\n".join(paragraphs).encode("ascii", "ignore")))
    training, last = (each.unfold(0, length + 1, 1) for each in text.tensor_split([len(text) * 19 // 20]))
    model = Scored(Decoder(128, length, width, depth), rate=5e-3, anneals=anneals)
    parts = training[torch.randint(len(training), (samples,))], last[:: len(last) // held_out][:held_out]
    return model, *(TensorDataset(each[:, :-1], each[:, 1:]) for each in parts)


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


def _convolutions(channels, size=32):
    layers = []
    for inputs, outputs in [(channels, 32), (32, 64), (64, 128)]:
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * (size // 8) ** 2, 10))


def _normed(inputs, outputs, kernel, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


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
    "small conv net": (partial(conv_net, size=16), 64),
    "5,000 tensors": (many_tensors, 8),
    "transformer": (transformer, 32),
    "tiny MLP": (mlp(64, 1), 32),
    "deep MLP": (mlp(512, 16), 1024),
    "33M MLP": (mlp(2048, 8), 128),
    "100M MLP": (mlp(2048, 24), 16),
    "digits conv net": (digits_conv_net, 64),
    "digits MLP": (digits_mlp, 32),
    "noisy digits": (noisy_digits, 32),
    "text decoder": (partial(text_decoder, length=64, width=128, depth=2, anneals=False, held_out=256), 16),
    "small text decoder": (partial(text_decoder, length=32, width=64, depth=2), 16),
    "tiny text decoder": (partial(text_decoder, length=16, width=32, depth=1), 16),
    "distilgpt2": (distilgpt2, 8),
    "LoRA": (lora, 1),
    "ResNet-50": (resnet50, 128),
    "decoder": (decoder, 32),
    "tiny ResNet-50": (partial(resnet50, size=32, width=2), 64),
    "tiny decoder": (partial(decoder, words=64, length=16, width=32, depth=1), 16),
}
