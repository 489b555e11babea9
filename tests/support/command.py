"""The `hetero` command, as users run it."""

import json
import sys
from pathlib import Path

from click.testing import CliRunner

from hetero_cli.__main__ import main

HETERO = Path(sys.executable).with_name("hetero")

STOCK_SCRIPT = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
import lightning as L, torch
from torch.utils.data import DataLoader
from support.models import Net, fitted, samples

class Sized(Net):
    def train_dataloader(self):
        return DataLoader(samples(53), 12 // self.trainer.world_size, shuffle=True)

torch.manual_seed(0)
trainer = L.Trainer(strategy="ddp", accelerator="cpu", devices=1, max_epochs=2, enable_progress_bar=False)
weights = fitted(trainer, Sized())
torch.save({{"weights": weights, "ranks": trainer.world_size, "arguments": sys.argv[1:]}}, "result.pt")
sys.exit(7 if "--fail" in sys.argv else 0)
"""
"""It never imports the package, and trains as `support.nodes.reference` does for two epochs."""

LEGACY_APP = """
import pytorch_lightning as pl, torch
from pytorch_lightning.cli import LightningCLI

class Line(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(900, 2), 4)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

LightningCLI(Line)
"""


def invoke(*arguments, **options):
    """In this process, for commands that start nothing."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)


def finished(program, code=0, timeout=300):
    with program:
        assert program.finish(timeout) == code, program.output
        return program.output


def json_in(output):
    """From standard output and error together."""
    return json.JSONDecoder().raw_decode(output[f"\n{output}".index("\n{\n") :])[0]
