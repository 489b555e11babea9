"""Hooks, optimizers and choices draw alike on all ranks, and what handles samples does not."""

import random

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset

from support.models import Net, samples

REPAIRED = "by more than rounding"


class Noting(Net):
    """Keeps the weights that each real forward pass starts from, and the last ones."""

    def __init__(self):
        super().__init__()
        self.starts = {}

    def training_step(self, batch):
        self.note()
        return self.loss(batch)

    def note(self):
        self.starts[self.global_step] = torch.cat([each.detach().flatten().cpu() for each in self.parameters()])

    def on_train_end(self):
        self.note()


class ResetAtTheStart(Noting):
    def on_train_start(self):
        self.layers[0].reset_parameters()


class ResetEachEpoch(Noting):
    def on_train_epoch_start(self):
        self.layers[0].reset_parameters()


class ResetBeforeALateStep(Noting):
    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 7:
            self.layers[0].weight.data[3].normal_()


class ResetAfterALateStep(Noting):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.global_step == 7:
            self.layers[0].weight.data[3].normal_()


class LateLayer(Noting):
    def configure_optimizers(self):
        self.layers[-1] = nn.Linear(8, 3, device=self.device)
        return super().configure_optimizers()


class NoisyGradients(Noting):
    def on_before_optimizer_step(self, optimizer):
        for each in self.parameters():
            each.grad += 0.1 * torch.randn_like(each) * random.random() * np.random.rand()


class Langevin(torch.optim.SGD):
    def step(self, closure):
        loss = super().step(closure)
        for each in self.param_groups[0]["params"]:
            each.data += 0.01 * torch.randn_like(each)
        return loss


class NoisyOptimizer(Noting):
    def configure_optimizers(self):
        return Langevin(self.parameters(), lr=0.1)


class FreezingInAHook(Noting):
    def on_train_batch_start(self, batch, batch_idx):
        self.requires_grad_(True)
        random.choice([self.layers[0], self.layers[-1]]).requires_grad_(False)


class FreezingInTheStep(Noting):
    def training_step(self, batch):
        FreezingInAHook.on_train_batch_start(self, batch, 0)
        return super().training_step(batch)


class SometimesTwice(NoisyOptimizer):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.note()
        # As many draws as this rank has samples come first.
        torch.randn(len(batch[0]))
        for _ in range(1 + (random.random() < 0.5) + (torch.rand(1, device=self.device).item() < 0.5)):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()


class LoggingOnRankZero(FreezingInAHook):
    def on_train_batch_end(self, *_):
        if self.trainer.is_global_zero:
            random.random(), torch.randn(3, device=self.device)


PROGRAMS = [ResetAtTheStart, ResetEachEpoch, ResetBeforeALateStep, ResetAfterALateStep, LateLayer, NoisyGradients]
PROGRAMS += [NoisyOptimizer, FreezingInAHook, FreezingInTheStep, LoggingOnRankZero]


def starts(rig, kind, split="lopsided", **options):
    L.seed_everything(3, verbose=False)
    rig.trainer(split, **options).fit(model := kind(), rig.loader(samples(80), 4))
    return model.starts


@pytest.mark.parametrize("kind", [*PROGRAMS, SometimesTwice])
def test_replicas_stay_identical_with_no_repair(two_ranks, kind):
    first, second = two_ranks.run(lambda rig: starts(rig, kind))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert REPAIRED not in two_ranks.output or two_ranks.device != "cpu"


@pytest.mark.parametrize("kind", [NoisyGradients, FreezingInAHook])
def test_what_hooks_draw_does_not_depend_on_the_split(two_ranks, kind):
    def scenario(rig):
        return [starts(rig, kind, split, accumulate_grad_batches=3)[8] for split in ("equal", "idle first")]

    torch.testing.assert_close(*two_ranks.run(scenario)[1])


@pytest.mark.parametrize("kind", PROGRAMS)
def test_unlike_devices_are_equal_at_the_next_forward_pass(mixed, kind):
    torch.testing.assert_close(*mixed.run(lambda rig: starts(rig, kind)))
    assert (REPAIRED in mixed.output) == (kind not in (FreezingInAHook, FreezingInTheStep, LoggingOnRankZero))


def test_noise_that_a_step_adds_to_the_weights_itself_is_repaired_and_reported(two_ranks):
    class Jittering(Noting):
        def __init__(self):
            super().__init__()
            self.wide = nn.Linear(256, 256)

        def training_step(self, batch):
            self.note()
            self.wide.reset_parameters()
            return self.loss(batch)

    torch.testing.assert_close(*two_ranks.run(lambda rig: starts(rig, Jittering)), rtol=0, atol=0)
    assert f"wide.weight differed between ranks {REPAIRED}" in two_ranks.output


class Augmented(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return *samples(16)[index], torch.tensor([random.random(), np.random.rand(), torch.rand(())]).float()


@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 2}, {"hetero": {"max_batch_size": 2}}])
def test_samples_never_get_the_same_noise(two_ranks, options):
    class Drawing(Net):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [*batch, torch.rand(len(batch[0]), device=self.device)]

        def training_step(self, batch):
            noise = torch.rand(len(batch[0]), device=self.device)
            self.seen.append(torch.cat([batch[3].flatten(), batch[4], noise]).cpu())
            return self.loss(batch)

        predict_step = training_step

    def scenario(rig):
        (trainer := rig.trainer("equal", **options)).fit(model := Drawing(), loader := rig.loader(Augmented(), 4))
        trainer.predict(model, loader), trainer.predict(model, loader)
        return torch.cat(model.seen)

    drawn = torch.cat(two_ranks.run(scenario))
    assert len(drawn.unique()) == len(drawn) == 4 * 16 * 5


@pytest.mark.parametrize("hook", ["on_validation_start", "on_validation_batch_start"])
def test_a_seed_that_a_hook_sets_gives_every_validation_the_same_noise(two_ranks, hook):
    class Fixed(Net):
        def training_step(self, batch):
            return self.loss(batch)

        def validation_step(self, batch):
            self.seen.append(torch.rand(2, device=self.device).cpu())

    setattr(Fixed, hook, lambda *_: torch.manual_seed(5))

    def scenario(rig):
        trainer = rig.trainer("equal", num_sanity_val_steps=0)
        trainer.fit(model := Fixed(), rig.loader(samples(16), 4), rig.loader(samples(8), 4))
        return model.seen

    for first, second in two_ranks.run(scenario):
        assert torch.equal(first, second)


def test_ranks_that_the_user_has_seeded_apart_draw_differently_in_hooks(two_ranks):
    class Sampling(Net):
        def on_train_epoch_end(self):
            self.drawn = torch.rand(()).item()

    def scenario(rig):
        torch.manual_seed(rig.rank)
        rig.trainer().fit(model := Sampling(), rig.loader(samples(16), 4))
        return model.drawn

    assert len(set(two_ranks.run(scenario))) == 2
