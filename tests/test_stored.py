"""What earlier releases wrote still opens. Each file in `stored/` was written by the commit in its name."""

from pathlib import Path

import pytest
import torch

from hetero_cli import record
from support.models import Net, fitted, samples

STORED = Path(__file__).with_name("stored")


class Validated(Net):
    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))


class Weighted(Validated):
    def training_step(self, batch):
        weights = 1.0 + batch[1]
        losses = torch.nn.functional.cross_entropy(self(batch[0]), batch[1], reduction="none")
        return {"loss": (losses * weights).sum() / weights.sum(), "loss_weight": weights.sum()}


def fit(rig, model, resume=None, **options):
    trainer = rig.trainer(accumulate_grad_batches=3, val_check_interval=4, **options)
    loaders = rig.loader(samples(48), 4, shuffle=True), rig.loader(samples(8), 4)
    return fitted(trainer, model, *loaders, ckpt_path=resume)


@pytest.mark.parametrize("kind", [Validated, Weighted])
def test_a_checkpoint_from_inside_a_window_leads_to_the_unbroken_result(two_ranks, kind):
    path = STORED / f"checkpoint-1-{kind.__name__.lower()}-2b9f8f7.ckpt"
    assert torch.load(path)["hetero"]["window"]["gradients"]
    resumed, unbroken = two_ranks.run(lambda rig: fit(rig, kind(), path)), two_ranks.run(lambda rig: fit(rig, kind()))
    torch.testing.assert_close(resumed, unbroken)


def test_a_record_is_read_whole():
    read = record.read(STORED / "record-1-2b9f8f7.jsonl")
    assert read.skipped == 0
    assert sum(spell.steps for spell in read.intervals) == 12
    assert sum(work.samples for spell in read.intervals for work in spell.ranks.values()) == 96
