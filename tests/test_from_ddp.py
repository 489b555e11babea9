"""What people bring along from "ddp" works, or says what to do."""

from datetime import timedelta

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import default_collate

from lightning_hetero import HeteroStrategy
from support.models import Net, fitted, samples


@pytest.mark.parametrize("use", [torch.conj, lambda weight: weight.mH], ids=["conj", "mH"])
def test_a_complex_weight_that_is_used_conjugated(ranks, use):
    class Complex(Net):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(6, 6, dtype=torch.complex64))

        def forward(self, features):
            return self.layers((features.to(self.weight.dtype) @ use(self.weight)).abs())

    ranks.match_reference(lambda rig: fitted(rig.trainer(), Complex(), rig.loader(samples(24), 4)))


def test_a_sharded_optimizer_resumes(two_ranks):
    class Sharded(Net):
        def configure_optimizers(self):
            if self.trainer.world_size == 1:
                return torch.optim.Adam(self.parameters(), lr=0.01)
            return ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam, lr=0.01)

    def scenario(rig):
        saver = ModelCheckpoint(rig.folder, "{step}", save_top_k=-1, every_n_train_steps=2)
        rig.trainer(callbacks=saver, enable_checkpointing=True).fit(Sharded(), loader := rig.loader(samples(24), 4))
        return fitted(rig.trainer(), Sharded(), loader, ckpt_path=rig.folder / "step=2.ckpt")

    def unbroken(rig):
        return fitted(rig.trainer(), Sharded(), rig.loader(samples(24), 4))

    torch.testing.assert_close(two_ranks.run(scenario), [two_ranks.reference(unbroken)] * 2)


def test_sharpness_aware_steps_under_no_sync_are_those_of_one_process(two_ranks):
    class Sharp(Net):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch):
            with self.trainer.model.no_sync() if self.trainer.world_size > 1 else torch.enable_grad():
                self.manual_backward(self.loss(batch))
            moves = [0.05 * each.grad.sign() for each in self.parameters()]
            torch._foreach_add_([each.data for each in self.parameters()], moves)
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            torch._foreach_sub_([each.data for each in self.parameters()], moves)
            self.optimizers().step()
            self.optimizers().zero_grad()

    def scenario(rig):
        final = fitted(rig.trainer(), model := Sharp(), rig.loader(samples(24), 4))
        assert not hasattr(model, "no_sync")
        return final

    two_ranks.match_reference(scenario)


def test_unequal_numbers_of_backward_calls_are_named(two_ranks):
    class Truncated(Net):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch):
            for _ in range(1 + int(batch[2].max() > 29)):
                self.manual_backward(self.loss(batch))
            self.optimizers().step()

    two_ranks.refuse(
        lambda rig: rig.trainer("equal").fit(Truncated(), rig.loader(samples(32), 4)),
        "`manual_backward`",
        "equally often",
    )


def test_loaders_of_batches_that_cannot_be_indexed_validate_under_a_cap(two_ranks):
    class Packed:
        def __init__(self, items):
            self.fields = default_collate(items)

        def to(self, device):
            self.fields = [each.to(device) for each in self.fields]
            return self

    class Unpacking(Net):
        def training_step(self, batch):
            return self.loss(batch.fields)

        def validation_step(self, batch):
            self.log("loss", self.loss(batch.fields), batch_size=len(batch.fields[0]))

    def scenario(rig):
        trainer = rig.trainer("measured", hetero={"global_batch_size": 6, "max_batch_size": 3})
        train = rig.loader(samples(24), 3 if rig.reference else 4, collate_fn=Packed)
        return fitted(
            trainer, Unpacking(), train, rig.loader(samples(16), 4, collate_fn=Packed)
        ), trainer.callback_metrics

    two_ranks.match_reference(scenario)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"find_unused_parameters": True}, "takes no find_unused_parameters. Leave it out"),
        ({"share": [1, 1]}, "Did you mean shares"),
        ({"shares": {0: 3, 1: 1}}, "shares must be a list of numbers, one a rank"),
        ({"shares": {3, 1}}, "shares must be a list"),
        *(({"timeout": each}, "timeout must be a positive") for each in (0, True, "300", float("nan"))),
    ],
)
def test_arguments_that_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        HeteroStrategy(**arguments)


@pytest.mark.parametrize("timeout", [timedelta(days=365_000), float("inf")])
def test_an_endless_timeout_trains(ranks, timeout):
    ranks.match_reference(
        lambda rig: fitted(rig.trainer(hetero={"timeout": timeout}), Net(), rig.loader(samples(8), 4))
    )


@pytest.mark.parametrize("timeout", ["300", "300.0", "'0:05:00'"])
def test_yaml_takes_seconds_amounts_of_memory_and_the_word_none(tmp_path, monkeypatch, timeout):
    from lightning.pytorch.cli import LightningCLI
    from lightning.pytorch.demos.boring_classes import BoringModel

    arguments = f"timeout: {timeout}, compression: none, sharding: none, max_memory: [6GB, null, 2000000000, 2e9]"
    ours = f"class_path: lightning_hetero.HeteroStrategy, init_args: {{{arguments}}}"
    (path := tmp_path / "config.yaml").write_text(f"trainer:\n  accelerator: cpu\n  strategy: {{{ours}}}")
    monkeypatch.setattr("sys.argv", ["train.py", "--config", str(path)])
    settings = LightningCLI(BoringModel, run=False, seed_everything_default=False).trainer.strategy.settings
    assert (settings.timeout, settings.compression) == (timedelta(minutes=5), None)
    assert (settings.sharding, settings.max_memory) == ("none", (6 * 10**9, None, 2 * 10**9, 2 * 10**9))
