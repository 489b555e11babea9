"""A resume from any step is the unbroken run: its validations, its epoch's hooks, its metrics and its attributes."""

import random
from collections import Counter, defaultdict, deque
from enum import Enum

import lightning as L
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import BackboneFinetuning, EarlyStopping, ModelCheckpoint, StochasticWeightAveraging
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, random_split
from torchmetrics import MaxMetric, SumMetric

from lightning_hetero.elastic import encoding
from support.models import Net, Recorder, Stream, samples, weights


def resumed_from_each(rig, make, steps, split="lopsided", saving=None, data=None, **options):
    """Assert that a resume from each of ``steps`` ends as the unbroken run does, and return that run's step."""

    def train(folder, **resume):
        L.seed_everything(1, verbose=False)
        model, callbacks = make()
        saver = ModelCheckpoint(rig.folder / folder, "{step}", save_top_k=-1, **saving or {"every_n_train_steps": 1})
        trainer = rig.trainer(
            split, callbacks=[*callbacks, saver], logger=(logger := Recorder()), enable_checkpointing=True, **options
        )
        given = data() if data else rig.loader(samples(32), 4, True)
        trainer.fit(model, given, None if isinstance(given, Chunks) else rig.loader(samples(8, 1), 4), **resume)
        last = {name: rows[-1] for name, rows in logger.values.items()}
        return getattr(model, "results", []), trainer.global_step, weights(model), last

    unbroken = train("unbroken")
    for step in steps:
        torch.load(path := rig.folder / f"unbroken/step={step}.ckpt", weights_only=True)
        again = train(f"from {step}", ckpt_path=path)
        # Nothing is logged again for the steps that are done.
        expected = (*unbroken[:3], {name: unbroken[3][name] for name in again[3]})
        torch.testing.assert_close(again, expected, rtol=0, atol=0, msg=lambda text, step=step: f"from {step}: {text}")
    return unbroken[1]


class Validated(Net):
    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("rising", float(self.global_step))


def test_a_validation_that_was_due_runs_and_early_stopping_ends_at_the_same_step(two_ranks):
    def scenario(rig):
        make = lambda: (Validated(), [EarlyStopping("rising", patience=5)])  # noqa: E731
        return resumed_from_each(rig, make, [3, 4, 6, 12], val_check_interval=2, max_epochs=9)

    assert two_ranks.run(scenario) == [12, 12]


class Everything(Validated):
    """Its weights depend on all that an epoch keeps, and on what its hooks draw."""

    def __init__(self):
        super().__init__(nn.Dropout(0.2))
        self.total, self.best, self.outputs, self.results = SumMetric(), MaxMetric(), [], []
        self.calls, self.phase, self.scale, self.average = 0, 0, np.float64(1), None

    def on_train_epoch_start(self):
        self.phase += 1
        self.activation = random.choice([torch.tanh, torch.sin, torch.atan]) if self.phase > 1 else torch.positive
        self.layers[-1].reset_parameters()
        self.optimizers().param_groups[0]["lr"] *= 0.9
        if self.current_epoch == 1:
            self.layers[0].bias.requires_grad_(False)
            self.layers[1].eval()

    def training_step(self, batch):
        self.calls += 1
        self.total.update(batch[2])
        self.outputs.append(batch[2])
        self.log("total", self.total, on_step=False, on_epoch=True)
        self.log("loss", loss := self.loss([self.activation(batch[0]), batch[1]]), on_step=False, on_epoch=True)
        return loss * self.scale * (1 + self.calls / 20)

    def on_train_batch_end(self, outputs, *_):
        weight = self.layers[0].weight.data
        self.average = weight.clone() if self.average is None else self.average.lerp_(weight, 0.5)
        self.log("in_hook", float(self.global_step), on_step=False, on_epoch=True)

    def on_validation_epoch_end(self):
        self.best.update(-self.global_step if self.global_step else -99)

    def on_train_epoch_end(self):
        indices = self.all_gather(torch.cat(self.outputs)).flatten().sort().values.cpu()
        logged = [self.trainer.callback_metrics[name].item() for name in ("loss", "total", "in_hook", "rising")]
        self.results.append((indices, logged, self.best.compute().item()))
        self.scale *= logged[0] + random.random() / 10
        self.layers[0].weight.data.copy_(self.average)
        self.outputs.clear()

    def configure_optimizers(self):
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer := super().configure_optimizers(), patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "rising"}}


@pytest.mark.parametrize(
    ("saving", "options", "steps"),
    [
        (None, {"max_epochs": 3}, [1, 4, 6, 8, 9, 12]),
        (None, {"max_steps": 12}, [8, 10, 12]),
        ({"save_on_train_epoch_end": False}, {"max_epochs": 3, "val_check_interval": 2}, [2, 4, 6, 8]),
    ],
    ids=["steps", "steps, by max_steps", "validations"],
)
def test_an_epochs_hooks_metrics_and_attributes(two_ranks, saving, options, steps):
    two_ranks.run(lambda rig: resumed_from_each(rig, lambda: (Everything(), []), steps, saving=saving, **options))


def test_an_epochs_metrics_and_lists_are_whole_on_another_number_of_ranks(two_ranks, three_ranks):
    class Counting(Validated):
        def __init__(self):
            super().__init__()
            self.total, self.outputs, self.own, self.everyones = SumMetric(), [], 0, 0

        def training_step(self, batch):
            self.total.update(batch[2])
            self.outputs.append(batch[2])
            return self.loss(batch)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.own += len(batch[0])
            self.everyones += 12

        def on_train_epoch_end(self):
            indices = self.all_gather(torch.cat(self.outputs)).flatten().sort().values.tolist()
            self.result = indices, self.total.compute().item(), self.everyones, self.all_gather(self.own).sum().item()

    def train(folder, **resume):
        def scenario(rig):
            saver = ModelCheckpoint(rig.folder / folder, "{step}", save_top_k=-1, every_n_train_steps=2)
            options = {"callbacks": saver, "enable_checkpointing": True, "hetero": {"global_batch_size": 12}}
            trainer = rig.trainer("equal", max_epochs=1, **options)
            trainer.fit(model := Counting(), rig.loader(samples(60), 4), **resume)
            return model.result

        return scenario

    expected = (list(range(60)), 1770, 60, 60)
    assert two_ranks.run(train("two")) == [expected] * 2
    assert three_ranks.run(train("three", ckpt_path=two_ranks.folder / "two/step=2.ckpt")) == [expected] * 3
    assert two_ranks.run(train("back", ckpt_path=two_ranks.folder / "three/step=4.ckpt"))[1][:3] == expected[:3]
    assert "missing from own" in two_ranks.output


@pytest.mark.parametrize("middle", [(), (nn.BatchNorm1d(8),)], ids=["plain", "BatchNorm"])
def test_stochastic_weight_averaging(two_ranks, middle):
    def make():
        return Validated(*(type(each)(8) for each in middle)), [StochasticWeightAveraging(0.05, 2, 2, device=None)]

    two_ranks.run(lambda rig: resumed_from_each(rig, make, [3, 6, 8, 10], max_epochs=4))


def test_fine_tuning_that_unfreezes_in_the_resumed_epoch(two_ranks):
    class Tuned(Validated):
        def __init__(self):
            super().__init__()
            self.backbone = nn.Linear(6, 6)

        def forward(self, features):
            return self.layers(self.backbone(features))

        def configure_optimizers(self):
            return torch.optim.SGD(self.layers.parameters(), 0.1, 0.9)

    two_ranks.run(lambda rig: resumed_from_each(rig, lambda: (Tuned(), [BackboneFinetuning(1)]), [6, 10], max_epochs=3))


def test_gradients_that_a_manual_step_has_accumulated(two_ranks):
    class Accumulating(Validated):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            if batch_idx % 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

    def scenario(rig):
        options = {"saving": {"save_on_train_epoch_end": False}, "val_check_interval": 3}
        return resumed_from_each(rig, lambda: (Accumulating(), []), [1, 3], **options)

    two_ranks.run(scenario)


class Noisy(Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        features, *rest = samples(32)[index]
        return features + np.random.rand(), *rest


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "worker_init_fn": np.random.seed}], ids=["here", "workers"])
def test_augmentation(two_ranks, options):
    two_ranks.run(
        lambda rig: resumed_from_each(
            rig, lambda: (Validated(), []), [2], data=lambda: DataLoader(Noisy(), 4, **options)
        )
    )


def test_generators_that_the_model_and_the_dataset_keep(two_ranks):
    class Drawing(Validated):
        def __init__(self):
            super().__init__()
            self.generators = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
            self.own, self.phase = torch.Generator().manual_seed(0), Phase.WARM_UP

        def training_step(self, batch):
            scale = sum(each.random() for each in self.generators) + torch.rand((), generator=self.own).item()
            return self.loss(batch) * scale * self.phase.value

        def on_train_batch_end(self, *_):
            self.phase = Phase.MAIN

    class Jittered(Noisy):
        def __init__(self):
            self.generator = np.random.default_rng(0)

        def __getitem__(self, index):
            features, *rest = samples(32)[index]
            return features + self.generator.random(), *rest

    def scenario(rig):
        resumed_from_each(rig, lambda: (Drawing(), []), [2, 4])
        rig.folder /= "dataset"
        resumed_from_each(rig, lambda: (Validated(), []), [2, 4], data=lambda: DataLoader(Jittered(), 4))

    two_ranks.run(scenario)


class Phase(Enum):
    WARM_UP, MAIN = 0.1, 1.0


class Chunks(L.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.requests = 0

    def train_dataloader(self):
        self.requests += 1
        data = samples(48, seed=100 * self.requests + self.trainer.current_epoch)
        return DataLoader(Subset(data, torch.randperm(48)[:24]), 4)

    def val_dataloader(self):
        return DataLoader(samples(8), 4)


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("saving", [None, {"every_n_epochs": 1}], ids=["steps", "epochs"])
def test_reloaded_loaders_are_those_of_the_latest_reload(two_ranks, every, saving):
    def scenario(rig):
        options = {"reload_dataloaders_every_n_epochs": every, "max_epochs": 4, "saving": saving, "data": Chunks}
        return resumed_from_each(rig, lambda: (Validated(), []), [3, 6, 9] if saving else [1, 5, 10], **options)

    two_ranks.run(scenario)
    assert "another Subset" not in two_ranks.output


def test_data_that_a_checkpoint_cannot_bring_back_is_named(two_ranks):
    class Shrinking(Validated):
        def on_train_epoch_start(self):
            data = self.trainer.train_dataloader.dataset.dataset
            data.scales = data.scales * 0.9

    class Scaled(Noisy):
        def __init__(self):
            self.scales = torch.ones(32)

    def scenario(rig):
        for steps, resume in [(5, None), (6, rig.folder / "a.ckpt")]:
            trainer = rig.trainer(max_steps=steps)
            trainer.fit(Shrinking(), DataLoader(random_split(Scaled(), [24, 8])[0], 4), ckpt_path=resume)
            trainer.save_checkpoint(rig.folder / "a.ckpt")

    two_ranks.run(scenario)
    assert "another Subset than the checkpoint's" in two_ranks.output
    assert "had set scales to a Tensor" in two_ranks.output


def test_attributes_that_are_cyclic_or_very_long(two_ranks):
    class Holding(Validated):
        def __init__(self):
            super().__init__()
            self.tree, self.counts = {"children": []}, dict.fromkeys(range(20_000), 0)
            self.tree["children"].append({"parent": self.tree})

        def on_train_batch_end(self, *_):
            self.counts[15_000] += 1
            self.layers[0].bias.data += self.counts[15_000] / 100

    two_ranks.run(lambda rig: resumed_from_each(rig, lambda: (Holding(), []), [2], max_epochs=1))


def test_sharded_streams_go_on_from_their_place_under_another_split(two_ranks):
    def scenario(rig):
        def train(split, steps, **resume):
            trainer = rig.trainer(split, hetero={"stream": "sharded"}, max_steps=steps, max_epochs=1)
            trainer.fit(model := Net(), DataLoader(Stream(samples(30, seed=rig.rank)), 4), **resume)
            trainer.save_checkpoint(rig.folder / f"{steps}.ckpt")
            return [index for _, _, indices in model.seen for index in indices]

        train([3, 1], 2)
        train([1, 1], 3, ckpt_path=rig.folder / "2.ckpt")
        return train([1, 3], 99, ckpt_path=rig.folder / "3.ckpt")

    assert two_ranks.run(scenario) == [list(range(16, 30)), list(range(8, 30))]
    assert "not exact" not in two_ranks.output


def test_a_flag_is_not_restored_without_the_object_that_it_stands_for(two_ranks):
    class Lazy(Validated):
        is_ready = False

        def on_train_batch_start(self, *_):
            if not self.is_ready:
                self.is_ready, self.draw = True, random.Random(0).random
            self.draw()

    two_ranks.run(lambda rig: resumed_from_each(rig, lambda: (Lazy(), []), [2]))
    assert "the attributes of model start afresh, because the fit had also set draw" in two_ranks.output


@pytest.mark.parametrize("saving", [None, {"every_n_epochs": 1}], ids=["inside an epoch", "at its end"])
def test_an_object_that_only_an_earlier_epoch_has_set(two_ranks, saving):
    class Switching(Validated):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.layers[1] = nn.Softsign()
                self.layers[0].reset_parameters()

    steps = [8, 12] if saving else [6, 10]
    two_ranks.run(lambda rig: resumed_from_each(rig, lambda: (Switching(), []), steps, saving=saving, max_epochs=4))
    assert "cannot hold" not in two_ranks.output


def test_an_object_that_another_hook_has_set_is_named(two_ranks):
    class Switching(Validated):
        def on_train_batch_start(self, *_):
            if self.global_step == 1:
                self.layers[1] = nn.Softsign()

    def scenario(rig):
        (trainer := rig.trainer(max_steps=2)).fit(Switching(), loader := rig.loader(samples(32), 4))
        trainer.save_checkpoint(path := rig.folder / "a.ckpt")
        rig.trainer(max_steps=3).fit(Switching(), loader, ckpt_path=path)

    two_ranks.run(scenario)
    assert "had set layers.1 to a Softsign" in two_ranks.output


def test_samples_that_nothing_will_read_again_stay_out_of_a_checkpoint(two_ranks):
    class Keeping(Validated):
        def training_step(self, batch):
            self.last = batch[0]
            self.seen.append(batch[0])
            return self.loss(batch)

    def scenario(rig):
        (trainer := rig.trainer(max_steps=2)).fit(Keeping(), rig.loader(samples(32), 4))
        trainer.save_checkpoint(path := rig.folder / "a.ckpt")
        return torch.load(path)["hetero"]["user_state"]

    state = two_ranks.run(scenario)[0]
    assert [state["attributes"], *(each["attributes"] for each in state["ranks"])] == [{}, {}, {}]


ATOMS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
VALUES = st.recursive(
    ATOMS | st.sets(st.integers()) | st.builds(Counter, st.lists(st.text())),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.builds(deque, st.lists(inner), st.none() | st.just(3))
        | st.dictionaries(ATOMS, inner)
        | st.builds(defaultdict, st.just(list), st.dictionaries(st.text(), inner))
    ),
    max_leaves=8,
)


@given(VALUES)
def test_what_is_stored_comes_back_as_it_was(value):
    cpu = torch.device("cpu")
    back = encoding.decode(encoding.encode(value, cpu), cpu)
    assert (back, type(back)) == (value, type(value))
