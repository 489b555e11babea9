"""A decoder-only language model of bytes, on text that is streamed from files.

    python examples/language_model.py fit --config examples/language_model.yaml
    python examples/language_model.py fit --config examples/language_model_1b.yaml --data.files "corpus/**/*.txt"

Without `--data.files`, it learns from the source of Python's standard library.
"""

import glob
import os
import random

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

import lightning_hetero  # noqa: F401

START, PAD = 256, 257


def rotated(heads):
    """RoPE: turns each pair of a head's features by an angle that grows with the position."""
    length, half = heads.shape[-2], heads.shape[-1] // 2
    rates = 10_000 ** -(torch.arange(half, device=heads.device) / half)
    angles = torch.arange(length, device=heads.device)[:, None] * rates
    cos, sin, (x, y) = angles.cos(), angles.sin(), heads.chunk(2, -1)
    return torch.cat([x * cos - y * sin, x * sin + y * cos], -1).to(heads.dtype)


class Layer(nn.Module):
    def __init__(self, width, heads, kv_heads, hidden):
        super().__init__()
        self.heads, self.kv_heads = heads, kv_heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.qkv = nn.Linear(width, (heads + 2 * kv_heads) * (width // heads), bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 2 * hidden, bias=False), nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        counts = [self.heads, self.kv_heads, self.kv_heads]
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (sum(counts), -1)).transpose(1, 2).split(counts, 1)
        # Grouped-query attention. Not every device's fused kernel can share the heads itself.
        k, v = (each.repeat_interleave(self.heads // self.kv_heads, 1) for each in (rotated(k), v))
        x = x + self.out(F.scaled_dot_product_attention(rotated(q), k, v, is_causal=True).transpose(1, 2).flatten(2))
        gate, value = self.up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


class Decoder(L.LightningModule):
    def __init__(self, layers: int, width: int, heads: int, kv_heads: int, hidden: int, lr: float = 1e-3):
        super().__init__()
        self.save_hyperparameters()
        self.embedding = nn.Embedding(PAD + 1, width)
        self.layers = nn.ModuleList(Layer(width, heads, kv_heads, hidden) for _ in range(layers))
        self.head = nn.Sequential(nn.RMSNorm(width, 1e-5), nn.Linear(width, PAD + 1, bias=False))

    def forward(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return self.head(x)

    def training_step(self, tokens):
        targets = tokens[:, 1:]
        loss = F.cross_entropy(self(tokens[:, :-1]).flatten(0, 1), targets.flatten(), ignore_index=PAD)
        self.log("loss", loss, prog_bar=True)
        # The loss is a mean over tokens, of which rows have different numbers.
        return {"loss": loss, "loss_weight": (targets != PAD).sum()}

    def configure_optimizers(self):
        optimizer, steps = torch.optim.AdamW(self.parameters(), self.hparams.lr, (0.9, 0.95)), self.trainer.max_steps
        if steps < 1:
            raise ValueError("The learning rate falls to zero at the last step. Set --trainer.max_steps.")
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(20 * (n + 1) / steps, 1 - n / steps))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Passages(IterableDataset):
    """Rows of whole lines, from several files at a time. Every rank reads the same stream, and is given its share."""

    def __init__(self, files, context):
        self.files, self.context = files, context

    def __iter__(self):
        waiting, streams = random.sample(self.files, len(self.files)), []
        while waiting or streams:
            if waiting and len(streams) < 32:
                streams.append(self.rows(waiting.pop()))
            elif (row := next(stream := random.choice(streams), None)) is None:
                streams.remove(stream)
            else:
                yield torch.tensor([START, *row])

    def rows(self, path):
        row = b""
        with open(path, "rb") as file:
            while line := file.readline(self.context):
                if len(row) + len(line) > self.context:
                    yield row
                    row = b""
                row += line
        yield from [row] if row else []


def padded(rows):
    return pad_sequence(rows, batch_first=True, padding_value=PAD)


class Text(L.LightningDataModule):
    def __init__(self, files: str | None = None, context: int = 128, batch_size: int = 16):
        super().__init__()
        self.pattern = files or os.path.join(os.path.dirname(os.__file__), "*.py")
        self.context, self.batch_size = context, batch_size

    def train_dataloader(self):
        if not (files := sorted(filter(os.path.isfile, glob.glob(self.pattern, recursive=True)))):
            raise FileNotFoundError(f"No file matches {self.pattern}. Set --data.files.")
        return DataLoader(Passages(files, self.context), self.batch_size, collate_fn=padded)


if __name__ == "__main__":
    LightningCLI(Decoder, Text)
