import os
import sys

import pytest
import torch
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    LambdaCallback,
    ModelCheckpoint,
    OnExceptionCheckpoint,
)
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler

from lightning_hetero.elastic import checkpoints
from support.models import Net, Stream, fitted, global_batches, samples, weights
from support.processes import Program, run_python


class Scheduled(Net):
    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


def assert_identical(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


SAVES = {
    "every step": ({"every_n_train_steps": 1}, {}),
    "every epoch": ({}, {}),
    "every epoch, by max_steps": ({}, {"max_steps": 12}),
    "every step, by max_steps": ({"every_n_train_steps": 1}, {"max_steps": 12}),
    "inside accumulation windows": ({}, {"val_check_interval": 1, "accumulate_grad_batches": 3}),
}


@pytest.mark.parametrize("name", SAVES)
def test_resuming_from_any_checkpoint_repeats_the_run_bit_for_bit(ranks, name):
    saving, options = SAVES[name]

    def scenario(rig):
        def train(folder, **resume):
            class Saver(ModelCheckpoint):
                def _should_skip_saving_checkpoint(self, trainer):
                    return trainer.sanity_checking

            saver = Saver(rig.folder / folder, save_top_k=-1, **saving)
            limit = {} if "max_steps" in options else {"max_epochs": 3}
            trainer = rig.trainer("lopsided", callbacks=saver, enable_checkpointing=True, **limit, **options)
            model, data = Scheduled(nn.Dropout(0.3)), samples(15 * rig.size)
            trainer.fit(model, rig.loader(data, 4, shuffle=True), rig.loader(samples(5), 4), **resume)
            return weights(model)

        unbroken = train("unbroken")
        paths = sorted((rig.folder / "unbroken").iterdir())[:6]
        assert len(paths) >= 3
        for path in paths:
            torch.manual_seed(99)
            torch.testing.assert_close(train("again", ckpt_path=path), unbroken, rtol=0, atol=0, msg=path.name)

    ranks.run(scenario)


LOADERS = {
    "shuffled": lambda data, **options: DataLoader(data, shuffle=True, num_workers=1, **options),
    "global generator": lambda data, **options: DataLoader(data, sampler=SubsetRandomSampler(range(60)), **options),
    "own generator": lambda data, **options: DataLoader(
        data, sampler=RandomSampler(data, True, generator=torch.Generator().manual_seed(1)), **options
    ),
    "stream": lambda data, **options: DataLoader(Stream(data, [range(41), range(41, 60)]), num_workers=2, **options),
}


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("grow", [True, False], ids=["2 to 3", "3 to 2"])
def test_stopping_mid_epoch_and_resuming_on_another_number_of_ranks(two_ranks, three_ranks, name, grow):
    before, after = (two_ranks, three_ranks) if grow else (three_ranks, two_ranks)

    def train(save=None, resume=None, **limit):
        def scenario(rig):
            torch.manual_seed(5 if resume else 0)
            model, trainer = Scheduled(), rig.trainer(**limit)
            trainer.fit(model, LOADERS[name](samples(60), batch_size=4), ckpt_path=resume)
            if save:
                trainer.save_checkpoint(save)
            return weights(model), model.seen

        return scenario

    path = before.folder / "stopped.ckpt"
    unbroken = before.run(train(max_epochs=3))
    stopped = before.run(train(save=path, max_steps=11 if grow else 8))
    resumed = after.run(train(resume=path, max_epochs=3))
    assert global_batches([seen for _, seen in stopped + resumed]) == global_batches([seen for _, seen in unbroken])
    torch.testing.assert_close(resumed[0][0], unbroken[0][0])


def test_a_checkpoint_saved_after_an_exception_runs_the_open_window_again(two_ranks):
    def scenario(rig):
        def crash(trainer, model, batch, batch_idx):
            if batch_idx == 5:
                raise ZeroDivisionError

        options, loader = {"accumulate_grad_batches": 3}, rig.loader(samples(64), 4, shuffle=True)
        if rig.reference:
            return fitted(rig.trainer(**options), Net(), loader)
        callbacks = [LambdaCallback(on_train_batch_start=crash), OnExceptionCheckpoint(rig.folder)]
        with pytest.raises(ZeroDivisionError):
            rig.trainer(callbacks=callbacks, enable_checkpointing=True, **options).fit(Net(), loader)
        return fitted(rig.trainer(**options), Net(), loader, ckpt_path=rig.folder / "on_exception.ckpt")

    two_ranks.match_reference(scenario)


def stop_at(rig, steps, model=None, loader=None, **options):
    trainer = rig.trainer(max_steps=steps, **options)
    trainer.fit(model or Net(), rig.loader(samples(48), 4, shuffle=True) if loader is None else loader)
    trainer.save_checkpoint(path := rig.folder / "stopped.ckpt")
    return path


@pytest.mark.parametrize("source", ["ddp", "one device"])
def test_a_checkpoint_from_another_strategy_resumes(two_ranks, source):
    if source == "ddp":
        path = two_ranks.run(lambda rig: stop_at(rig, 6, strategy="ddp"))[0]
    else:
        path = two_ranks.reference(lambda rig: stop_at(rig, 6))
    two_ranks.match_reference(
        lambda rig: fitted(
            rig.trainer(), Net(), rig.loader(samples(48), 4, shuffle=True), ckpt_path=None if rig.reference else path
        )
    )


def test_what_a_checkpoint_holds_and_that_it_needs_nothing_of_ours(two_ranks):
    def scenario(rig):
        scaler = torch.amp.GradScaler(rig.accelerator, init_scale=64)
        return stop_at(rig, 10, split="measured", plugins=MixedPrecision("16-mixed", rig.accelerator, scaler))

    path = two_ranks.run(scenario)[0]
    state = torch.load(path, weights_only=True)["hetero"]
    assert (state["version"], state["global_batch_size"], state["scaler"]["scale"]) == (2, 8, 64)
    assert [state["position"][name] for name in ("epoch", "batches", "samples")] == [1, 4, 32]
    assert all(cost["points"] for cost in state["costs"]["costs"])
    check = (
        "import sys, torch; torch.load(sys.argv[1], weights_only=False); assert 'lightning_hetero' not in sys.modules"
    )
    run_python("-c", check, path, cwd=two_ranks.folder)


def test_a_resumed_run_starts_from_the_learned_split(two_ranks):
    def scenario(rig):
        path = stop_at(rig, 3, split=[3, 1])
        trainer = rig.trainer("measured", max_steps=4)
        trainer.fit(Net(), rig.loader(samples(48), 4), ckpt_path=path)
        return trainer.strategy.plan.batch_sizes

    assert two_ranks.run(scenario) == [(6, 2)] * 2


def test_another_global_batch_inside_an_epoch_is_refused(two_ranks):
    def scenario(rig):
        path = stop_at(rig, 2)
        rig.trainer(hetero={"global_batch_size": 12}).fit(Net(), rig.loader(samples(48), 4), ckpt_path=path)

    two_ranks.refuse(scenario, "global batch of 8", "cannot go on with 12")


def test_an_order_that_cannot_be_repeated_is_reported(two_ranks):
    def scenario(rig):
        path = stop_at(rig, 2, loader=rig.loader(samples(48), 4, sampler=range(48)))
        rig.trainer().fit(Net(), rig.loader(samples(48), 4, sampler=range(47, -1, -1)), ckpt_path=path)

    two_ranks.run(scenario)
    assert "this epoch's order differs" in two_ranks.output


def test_sharded_streams_resume_exactly_under_pinned_shares(two_ranks):
    def scenario(rig):
        options = {"split": [3, 1], "hetero": {"stream": "sharded"}}
        loader = DataLoader(Stream(samples(30, seed=rig.rank)), 4)
        unbroken = fitted(rig.trainer(**options), Net(), loader)
        torch.manual_seed(0)
        path = stop_at(rig, 3, loader=loader, **options)
        assert_identical(fitted(rig.trainer(**options), Net(), loader, ckpt_path=path), unbroken)

    two_ranks.run(scenario)


@pytest.mark.parametrize("damage", ["truncated", "empty", "newer"])
def test_a_checkpoint_that_cannot_be_read_is_named(two_ranks, damage):
    path = two_ranks.run(lambda rig: stop_at(rig, 1))[0]
    if damage == "newer":
        torch.save({**torch.load(path), "hetero": {"version": checkpoints.VERSION + 1}}, path)
    else:
        os.truncate(path, 0 if damage == "empty" else path.stat().st_size // 2)
    two_ranks.refuse(
        lambda rig: rig.trainer().fit(Net(), rig.loader(samples(48), 4), ckpt_path=path),
        "Upgrade lightning-hetero" if damage == "newer" else "truncated or damaged",
        str(path),
    )


def test_the_best_checkpoint_can_be_tested(two_ranks):
    class Tested(Scheduled):
        test_step = Scheduled.validation_step

    def scenario(rig):
        trainer = rig.trainer(callbacks=ModelCheckpoint(monitor="val_loss"), enable_checkpointing=True, max_epochs=3)
        trainer.fit(Tested(), rig.loader(samples(48), 4), held_out := rig.loader(samples(9, seed=1), 4))
        return trainer.test(dataloaders=held_out, ckpt_path="best", verbose=False)

    two_ranks.match_reference(scenario)


KILLED_WHILE_SAVING = """
import os, signal
import lightning as L, lightning_hetero, torch
from lightning.pytorch.demos.boring_classes import BoringModel

trainer = L.Trainer(strategy="hetero", accelerator="cpu", devices=1, max_steps=2, barebones=True)
trainer.fit(BoringModel())
trainer.save_checkpoint("last.ckpt")

def die_half_way(checkpoint, file):
    os.write(file.fileno(), b"PK")
    os.kill(os.getpid(), signal.SIGKILL)

torch.save = die_half_way
trainer.save_checkpoint("last.ckpt")
"""


def test_a_kill_during_a_save_leaves_the_previous_checkpoint_whole(tmp_path):
    with Program(sys.executable, "-c", KILLED_WHILE_SAVING, cwd=tmp_path) as program:
        assert program.finish() == -9, program.output
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 2


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        features, *rest = samples(32)[index]
        return features + torch.randn(6), *rest


class Plateauing(Net):
    def validation_step(self, batch):
        self.log("rising", float(self.current_epoch))

    def configure_optimizers(self):
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer := super().configure_optimizers(), patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "rising"}}


@pytest.mark.parametrize("case", ["accumulation scheduler", "augmenting workers", "plateau"])
@pytest.mark.parametrize(
    "saving", [{"every_n_train_steps": 5}, {}, {"save_on_train_epoch_end": False}], ids=["step", "epoch", "validation"]
)
def test_what_lightning_alone_loses_across_a_resume(two_ranks, case, saving):
    def scenario(rig):
        def train(folder, **resume):
            torch.manual_seed(0)
            callbacks = [ModelCheckpoint(rig.folder / folder, "{step:02d}", save_top_k=-1, **saving)]
            callbacks += [GradientAccumulationScheduler({0: 2})] * (case == "accumulation scheduler")
            trainer = rig.trainer("lopsided", callbacks=callbacks, enable_checkpointing=True, max_epochs=4)
            workers = {"num_workers": 1, "persistent_workers": True} if case == "augmenting workers" else {}
            loaders = rig.loader(Noisy() if workers else samples(32), 4, **workers), rig.loader(samples(4), 4)
            return fitted(trainer, Plateauing() if case == "plateau" else Scheduled(), *loaders, **resume)

        unbroken = train("unbroken")
        for path in sorted((rig.folder / "unbroken").iterdir())[:2]:
            torch.testing.assert_close(train("again", ckpt_path=path), unbroken, rtol=0, atol=0, msg=path.name)

    two_ranks.run(scenario)


def test_learned_costs_outlive_a_resume(two_ranks):
    def scenario(rig):
        path = stop_at(rig, 6, split="measured")
        (trainer := rig.trainer("measured", max_steps=7)).fit(Net(), rig.loader(samples(48), 4, True), ckpt_path=path)
        saved = torch.load(path)["hetero"]["costs"]["costs"]
        assert all(each["points"] for each in saved)
        assert trainer.strategy.fit_state["costs"]["costs"] == saved

    two_ranks.run(scenario)
