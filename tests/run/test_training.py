"""Optimisation beyond one loss and one optimizer step a batch."""

from unittest import mock

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch import nn

from lightning_hetero.devices.cpu import Cpu
from support.models import FEATURES, Net, fitted, mlp, samples, weights


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


@pytest.mark.parametrize("toggled", [True, False])
def test_a_gan(ranks, toggled):
    class Gan(Manual):
        def __init__(self):
            super().__init__()
            self.generator = nn.Linear(FEATURES, FEATURES)

        def training_step(self, batch, batch_idx):
            real, (for_generator, for_critic) = batch[0], self.optimizers()
            if toggled:
                self.toggle_optimizer(for_generator)
            for_generator.zero_grad()
            self.manual_backward(nn.functional.softplus(-self(self.generator(real.flip(1)))).mean())
            for_generator.step()
            if toggled:
                self.untoggle_optimizer(for_generator)
            for_critic.zero_grad()
            self.manual_backward(nn.functional.softplus(-self(real)).mean())
            self.manual_backward(nn.functional.softplus(self(self.generator(real.flip(1)).detach())).mean())
            for_critic.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), lr=0.1, momentum=0.5) for part in (self.generator, self.layers)]

    ranks.match_reference(lambda rig: fitted(rig.trainer(), Gan(), rig.loader(samples(49), 4)))


@pytest.mark.parametrize("sync", ["always", "last", "never"])
def test_manual_accumulation(ranks, sync):
    class Accumulating(Manual):
        def training_step(self, batch, batch_idx):
            optimizer, last = self.optimizers(), batch_idx % 3 == 2
            with optimizer.toggle_model(sync_grad=sync == "always" or (sync == "last" and last)):
                self.manual_backward(self.loss(batch))
            if last:
                optimizer.step()
                optimizer.zero_grad()

    ranks.match_reference(lambda rig: fitted(rig.trainer(), Accumulating(), rig.loader(samples(69), 4)))


@pytest.mark.parametrize("automatic", [True, False])
def test_lbfgs(ranks, automatic):
    class Lbfgs(Net):
        def training_step(self, batch, batch_idx):
            if automatic:
                return self.loss(batch)

            def closure():
                self.optimizers().zero_grad()
                self.manual_backward(loss := self.loss(batch))
                return loss

            self.optimizers().step(closure=closure)
            return None

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def scenario(rig):
        model = Lbfgs()
        model.automatic_optimization = automatic
        return fitted(rig.trainer(precision="64-true", max_epochs=1), model, rig.loader(samples(72), 6))

    ranks.match_reference(scenario, tolerance=1e-7)


def test_a_backward_that_bypasses_the_strategy_is_refused(two_ranks):
    class Direct(Manual):
        def training_step(self, batch, batch_idx):
            self.loss(batch).backward()
            self.optimizers().step()

    two_ranks.refuse(lambda rig: rig.trainer().fit(Direct(), rig.loader(samples(16), 4)), "self.manual_backward")


def test_a_direct_backward_whose_gradients_are_cleared_is_harmless(two_ranks):
    class Adversarial(Net):
        def training_step(self, batch, batch_idx):
            features = batch[0].clone().requires_grad_()
            self.loss((features, batch[1])).backward()
            return self.loss((batch[0] + 0.1 * features.grad.sign(), batch[1]))

    two_ranks.match_reference(lambda rig: fitted(rig.trainer(), Adversarial(), rig.loader(samples(29), 4)))


@pytest.mark.parametrize("whole", [True, False], ids=["module", "submodule"])
def test_a_compiled_model_is_not_recompiled_for_each_split(two_ranks, whole):
    class Logging(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.log("loss", outputs["loss"])

    def scenario(rig):
        torch._dynamo.reset()
        model, compiled_at, sizes = Logging(), set(), set()

        def backend(graph, inputs):
            compiled_at.add(trainer.global_step)
            return graph.forward

        watcher = callbacks.LambdaCallback(on_train_batch_start=lambda _, __, batch, ___: sizes.add(len(batch[0])))
        trainer = rig.trainer(callbacks=watcher)
        if not whole:
            model.layers = torch.compile(model.layers, backend=backend)
        trainer.fit(torch.compile(model, backend=backend) if whole else model, rig.loader(samples(192), 16))
        # torch always gives a batch of one its own graph.
        assert 1 <= len(compiled_at) <= 1 + (1 in sizes)
        assert rig.reference or len(sizes) >= 5
        return weights(model)

    two_ranks.match_reference(scenario)


def test_configure_model_with_unequal_seeds(ranks):
    class Late(Net):
        def configure_model(self):
            torch.manual_seed(self.global_rank)
            self.layers = mlp()

    ranks.match_reference(lambda rig: fitted(rig.trainer(), Late(), rig.loader(samples(29), 4)))


def test_ranks_draw_different_noise(ranks):
    class Noisy(Net):
        def training_step(self, batch, batch_idx):
            self.noise = torch.rand(1, device=self.device).item()
            return self.loss(batch)

    def scenario(rig):
        L.seed_everything(1)
        rig.trainer().fit(model := Noisy(), rig.loader(samples(8), 4))
        return model.noise

    first, again = ranks.run(scenario), ranks.run(scenario)
    assert len(set(first)) == ranks.size
    assert first == again


def test_a_loss_scaler_skips_an_overflow_on_every_rank(two_ranks):
    class Overflowing(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (1e30 if 9 in batch[2] else 1)

    def scenario(rig):
        scaler = torch.amp.GradScaler(rig.accelerator, init_scale=256)
        trainer = rig.trainer("lopsided", plugins=MixedPrecision("16-mixed", rig.accelerator, scaler))
        with mock.patch.object(Cpu, "is_fast_in", return_value=True):
            return fitted(trainer, Overflowing(), rig.loader(samples(32), 4)), scaler.get_scale()

    assert two_ranks.match_reference(scenario, tolerance=5e-3)[1] == 64


def test_bf16_mixed(two_ranks):
    two_ranks.match_reference(
        lambda rig: fitted(rig.trainer(precision="bf16-mixed", max_epochs=1), Net(), rig.loader(samples(32), 4)), 1e-2
    )


class Validated(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))


STOCK_CALLBACKS = {
    "early stopping": lambda: [callbacks.EarlyStopping("val_loss", patience=1, min_delta=10)],
    "weight averaging": lambda: [callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=1)],
    "accumulation": lambda: [callbacks.GradientAccumulationScheduler({0: 1, 1: 3, 3: 1})],
    "pruning": lambda: [callbacks.ModelPruning("l1_unstructured", amount=0.1, use_lottery_ticket_hypothesis=False)],
    "finder": lambda: [callbacks.LearningRateFinder(1e-3, 0.3, num_training_steps=20, early_stop_threshold=None)],
    "monitors": lambda: [
        callbacks.Timer("00:01:00:00"),
        callbacks.LearningRateMonitor(),
        callbacks.DeviceStatsMonitor(),
        callbacks.TQDMProgressBar(),
        callbacks.ModelSummary(),
    ],
}


class Tunable(Validated):
    lr = 0.1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


@pytest.mark.parametrize("name", STOCK_CALLBACKS)
def test_stock_callbacks(ranks, name):
    def scenario(rig):
        best = callbacks.ModelCheckpoint(monitor="val_loss", save_last=True)
        trainer = rig.trainer(
            callbacks=[*STOCK_CALLBACKS[name](), best],
            max_epochs=4,
            enable_checkpointing=True,
            enable_progress_bar=True,
            logger=L.pytorch.loggers.CSVLogger(rig.folder),
            sync_batchnorm=not rig.reference,
        )
        model = Tunable(nn.BatchNorm1d(8))
        trainer.fit(model, rig.loader(samples(54), 4), rig.loader(samples(11, seed=1), 2))
        return weights(model), trainer.global_step, best.best_model_score.cpu()

    ranks.match_reference(scenario)


def test_the_learning_rate_finder(ranks):
    def scenario(rig):
        trainer, model, loader = rig.trainer(), Tunable(), rig.loader(samples(53), 4, shuffle=True)
        finder = Tuner(trainer).lr_find(model, loader, min_lr=1e-3, num_training=20, early_stop_threshold=None)
        return finder.results["loss"], model.lr, fitted(trainer, model, loader)

    ranks.match_reference(scenario)


def test_reduce_on_plateau_follows_the_global_value(ranks):
    class Plateau(Validated):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}

    def scenario(rig):
        trainer = rig.trainer(max_epochs=5)
        final = fitted(trainer, Plateau(), rig.loader(samples(53), 4), rig.loader(samples(9, seed=1), 2))
        return final, trainer.optimizers[0].param_groups[0]["lr"]

    assert ranks.match_reference(scenario)[1] < 0.1
