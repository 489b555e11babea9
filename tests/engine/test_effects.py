"""What a step does to its module's own numbers and lists comes out as in the reference."""

from collections import deque

import pytest
import torch
from torch import nn

from support.models import Net, samples, weights


class Schedule(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("ticks", torch.zeros(()))

    def forward(self):
        self.calls += 1
        self.ticks += 1
        return min(1.0, self.calls / 9) * (self.ticks / 7).clamp(max=1)


class WarmingUp(Net):
    def __init__(self, fits=None):
        super().__init__()
        self.fits, self.k, self.history, self.schedule = fits, 0, [], Schedule()

    def training_step(self, batch):
        self.k += 1
        self.history.append(self.k)
        loss = self.loss(batch) * min(1.0, self.k / 5) * min(1.0, len(self.history) / 3) * self.schedule()
        if self.fits and len(batch[0]) > self.fits and self.global_step >= 2:
            raise torch.OutOfMemoryError
        return loss


WAYS = {
    "micro-batches": ("lopsided", {"hetero": {"max_batch_size": 2}}, None),
    "a retry": ("lopsided", {}, 3),
    "borrowed samples": ("idle first", {}, None),
    "a window": ("moving", {"accumulate_grad_batches": 3}, None),
    "a window with a rank idle": ("idle first", {"accumulate_grad_batches": 3}, None),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_counter_counts_global_batches(ranks, way):
    split, options, fits = WAYS[way]

    def scenario(rig):
        model = WarmingUp(None if rig.reference else fits)
        rig.trainer(split, **options).fit(model, rig.loader(samples(72), 4))
        return weights(model), model.k, model.history, model.schedule.calls

    ranks.match_reference(scenario)
    assert "whole loader batches" not in ranks.output


def test_a_counter_that_starts_inside_an_epoch(two_ranks):
    class Late(Net):
        def __init__(self):
            super().__init__()
            self.k = 0

        def training_step(self, batch):
            self.k += self.global_step >= 3
            return self.loss(batch) / (1 + self.k)

    def scenario(rig):
        rig.trainer("lopsided", hetero={"max_batch_size": 2}).fit(model := Late(), rig.loader(samples(72), 4))
        return weights(model), model.k

    two_ranks.match_reference(scenario)


class BySamples(Net):
    count = 0

    def training_step(self, batch):
        self.count += len(batch[0])
        return self.loss(batch) * (1.0 if self.count > 20 else 0.1)


class Smoothed(Net):
    average = 0.0

    def training_step(self, batch):
        loss = self.loss(batch)
        self.average = 0.9 * self.average + 0.1 * loss.item()
        return loss


class Bank(Net):
    def __init__(self):
        super().__init__()
        self.bank = deque(maxlen=3)

    def training_step(self, batch):
        loss = self.loss([batch[0] - sum(self.bank) / 3, batch[1]])
        self.bank.append(batch[0].mean(0))
        return loss


class Centred(Net):
    def __init__(self):
        super().__init__()
        self.centre = torch.zeros(6)

    def training_step(self, batch):
        self.centre = 0.9 * self.centre + 0.1 * batch[0].mean(0).cpu()
        return self.loss(batch)


class Gathering(BySamples):
    def training_step(self, batch):
        self.all_gather(batch[2])
        return super().training_step(batch)


STATES = [(BySamples, "count"), (Smoothed, "average"), (Bank, "bank"), (Centred, "centre"), (Gathering, "count")]


@pytest.mark.parametrize(("kind", "name"), STATES)
@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_step_that_builds_on_its_own_samples_is_not_split(two_ranks, kind, name, accumulation):
    def scenario(rig):
        trainer = rig.trainer("lopsided", accumulate_grad_batches=accumulation)
        trainer.fit(model := kind(), rig.loader(samples(48), 4, shuffle=True))
        return weights(model), torch.as_tensor(sum(model.bank) if kind is Bank else getattr(model, name))

    expected = two_ranks.run(lambda rig: scenario(rig.under_ddp()))
    torch.testing.assert_close(two_ranks.run(scenario), expected)
    assert f"builds up self.{name}" in two_ranks.output


def test_a_counter_is_found_in_a_step_that_takes_only_whole_batches(two_ranks):
    class Fixed(WarmingUp):
        def training_step(self, batch):
            return super().training_step([batch[0].view(4, 6), batch[1]])

    def scenario(rig):
        rig.trainer("lopsided", accumulate_grad_batches=4).fit(model := Fixed(), rig.loader(samples(64), 4, True))
        return weights(model), model.k

    two_ranks.match_ddp(scenario)


def test_values_that_are_only_kept_cost_no_balance_and_leave_one_entry_a_step(two_ranks):
    class Keeping(Net):
        def __init__(self):
            super().__init__()
            self.losses = []

        def training_step(self, batch):
            self.latest = self.loss(batch)
            self.losses.append(self.latest.detach())
            self.seen.extend(batch[2].tolist())
            return self.latest

    def scenario(cap):
        def run(rig):
            rig.trainer("lopsided", hetero={"max_batch_size": cap}).fit(model := Keeping(), rig.loader(samples(32), 4))
            return model.losses, model.seen

        return run

    torch.testing.assert_close(two_ranks.run(scenario(4)), two_ranks.run(scenario(None)))
    assert "whole loader batches" not in two_ranks.output
