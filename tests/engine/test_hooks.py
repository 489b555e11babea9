"""Batch hooks run once a step, however often the step's own method does."""

import time

import pytest
import torch
from lightning.pytorch.callbacks import Callback, LambdaCallback
from torch import nn
from torchmetrics import SumMetric
from torchmetrics.classification import MulticlassAccuracy

from support.models import CLASSES, Net, Recorder, fitted, samples, weights

WAYS = {
    "slices": ("lopsided", {}),
    "micro-batches": ("lopsided", {"hetero": {"max_batch_size": 2}}),
    "a window": ("lopsided", {"accumulate_grad_batches": 4}),
    "a window with a rank idle": ("idle first", {"accumulate_grad_batches": 4}),
}


def fit(rig, model, way, batch_size=4, **more):
    split, options = WAYS[way]
    (trainer := rig.trainer(split, **options, **more)).fit(model, rig.loader(samples(64), batch_size, True))
    return weights(model), {
        name: float(value) for name, value in trainer.callback_metrics.items() if "step" not in name
    }


@pytest.mark.parametrize("way", WAYS)
def test_a_start_hook_that_keeps_something_of_each_sample(two_ranks, way):
    class Stashing(Net):
        starts = 0

        def on_train_epoch_start(self):
            self.starts = 0

        def on_train_batch_start(self, batch, batch_idx):
            self.starts, self.scales = self.starts + 1, 1 + batch[0][:, :1].abs()

        def training_step(self, batch):
            return self.loss([batch[0] * self.scales, batch[1]]) / self.starts

    two_ranks.match_reference(lambda rig: fit(rig, Stashing(), way))
    assert "whole loader batches" not in two_ranks.output


@pytest.mark.parametrize("way", ["slices", "a window"])
def test_a_start_hook_that_keeps_a_statistic_of_the_batch(two_ranks, way):
    class Scaling(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.scale = batch[0].abs().mean().item()

        def training_step(self, batch):
            return self.loss([batch[0] / self.scale, batch[1]])

    two_ranks.match_ddp(lambda rig: fit(rig, Scaling(), way))


class Handing(Net):
    def __init__(self):
        super().__init__()
        self.accuracy = MulticlassAccuracy(CLASSES)

    def training_step(self, batch):
        self.last = (self(batch[0]).detach(), batch[1])
        return self.loss(batch)

    def on_train_batch_end(self, *_):
        self.accuracy.update(*self.last)
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)


@pytest.mark.parametrize("way", ["a window", "a window with a rank idle"])
def test_an_end_hook_that_reads_what_the_step_has_kept(two_ranks, way):
    two_ranks.match_reference(lambda rig: fit(rig, Handing(), way))


def test_such_a_step_has_no_micro_batches(two_ranks):
    two_ranks.refuse(lambda rig: fit(rig, Handing(), "micro-batches"), "leaves self.last")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_callback_that_counts_its_batches_sees_every_sample(two_ranks, way, batch_size):
    def count(trainer, model, outputs, batch, batch_idx):
        model.log("samples", float(len(batch[0])), reduce_fx="sum", on_step=False, on_epoch=True)

    def scenario(rig):
        return fit(rig, Net(), way, batch_size, callbacks=LambdaCallback(on_train_batch_end=count))[1]

    assert two_ranks.run(scenario) == [{"samples": 64}] * 2


@pytest.mark.parametrize("way", WAYS)
def test_metrics_and_lists_at_the_end_of_an_epoch(two_ranks, way):
    class Collecting(Net):
        def __init__(self):
            super().__init__()
            self.losses, self.total = [], SumMetric()

        def training_step(self, batch):
            self.total(torch.ones_like(batch[0][:, 0]))
            self.log("total", self.total, on_step=True, on_epoch=True)
            self.losses.append((loss := self.loss(batch)).detach())
            return loss

        def on_train_epoch_end(self):
            self.log("mean", torch.stack(self.losses).mean(), sync_dist=True)
            self.losses.clear()

    assert two_ranks.match_reference(lambda rig: fit(rig, Collecting(), way))[1]["total_epoch"] == 64


def test_a_bank_in_a_buffer_that_is_not_saved_follows_ddp(two_ranks):
    class Bank(Net):
        def __init__(self):
            super().__init__()
            self.bank = nn.Buffer(torch.zeros(6), persistent=False)

        def training_step(self, batch):
            loss = self.loss([batch[0] - self.bank, batch[1]])
            self.bank.copy_(batch[0][0])
            return loss

    two_ranks.match_ddp(lambda rig: fitted(rig.trainer("lopsided"), Bank(), rig.loader(samples(32), 4, True)))


def hook_logs(rig, value_of, split="lopsided"):
    class Logging(Handing):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.log("value", value_of(self(batch[0]).detach(), batch), sync_dist=True)

    trainer = rig.trainer(split, logger=(logger := Recorder()), log_every_n_steps=1)
    trainer.fit(model := Logging(), rig.loader(samples(64), 8, True))
    return weights(model), [value for _, value in logger.values["value"]]


def test_a_masked_mean_that_a_hook_logs_is_pooled_by_its_own_count(two_ranks):
    def masked(output, batch):
        return (output[:, 0] * (mask := batch[2] % 3 > 0)).sum() / mask.sum()

    two_ranks.match_reference(lambda rig: hook_logs(rig, masked, "moving"))
    assert "whole loader batches" not in two_ranks.output


@pytest.mark.parametrize(
    "root", [torch.sqrt, lambda mean: mean.item() ** 0.5, lambda mean: float(mean.cpu().numpy() ** 0.5)]
)
def test_a_root_that_a_hook_logs_is_that_of_ddp_once_it_has_been_seen(two_ranks, root):
    def scenario(rig):
        final, values = hook_logs(rig, lambda output, _: root(output.square().mean()))
        return final, values[1:]

    two_ranks.match_ddp(scenario)
    assert "'value' comes from a batch hook" in two_ranks.output


def test_a_hook_that_logs_its_speed_costs_no_balance(two_ranks):
    two_ranks.run(lambda rig: hook_logs(rig, lambda _, batch: len(batch[0]) / time.perf_counter()))
    assert "whole loader batches" not in two_ranks.output


@pytest.mark.parametrize("count", [17, 18, 19])
@pytest.mark.parametrize("split", ["equal", "idle first"])
def test_a_hook_counts_no_borrowed_samples_and_every_step(two_ranks, count, split):
    class Counting(Callback):
        def __init__(self):
            self.rows, self.steps, self.labels = 0, 0, torch.zeros(CLASSES)

        def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
            self.rows, self.steps = self.rows + len(batch[0]), self.steps + 1
            self.labels += batch[1].bincount(minlength=CLASSES).cpu()

    def scenario(rig):
        rig.trainer(split, callbacks=(own := Counting()), max_epochs=1).fit(Net(), rig.loader(samples(count), 4))
        return own.rows, own.labels, own.steps

    rows, labels, steps = zip(*two_ranks.run(scenario), strict=True)
    assert (sum(rows), sum(labels).tolist(), steps) == (count, samples(count).tensors[1].bincount().tolist(), (3, 3))


@pytest.mark.parametrize(("count", "on_step"), [(2, False), (10, True)])
def test_an_evaluation_step_counts_no_borrowed_samples(two_ranks, count, on_step):
    class Counting(Net):
        def __init__(self):
            super().__init__()
            self.rows = self.batches = 0

        def test_step(self, batch):
            self.rows, self.batches = self.rows + len(batch[0]), self.batches + 1
            self.log("loss", self.loss(batch), on_step=on_step)

    def scenario(rig):
        rig.trainer().test(model := Counting(), rig.loader(samples(count), 4), verbose=False)
        return model.rows, model.batches

    assert [*map(sum, zip(*two_ranks.run(scenario), strict=True))] == [count, -(-count // 4)]
