"""Ranks of a script that sit out and come back, at steps that each test names."""

import csv
import json
import os
import random
import re
import signal
import time
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lightning_hetero.parallel.local import outer
from support.absences import scripted
from support.faults import Average, Stateful
from support.hidden_state import hidden_state
from support.models import Net, Stream, fitted, samples, weights


class Attendance(L.Callback):
    """Notes in a file of each process's own which steps it has run, since an attribute would be sent along."""

    def __init__(self, rig):
        self.path = str(rig.folder / f"steps-{os.getpid()}")
        rig.folder.mkdir(exist_ok=True)
        open(self.path, "w").close()

    def __reduce__(self):
        raise TypeError

    def on_before_backward(self, trainer, *_):
        with open(trainer.default_root_dir + f"/steps-{os.getpid()}", "a") as file:
            print(trainer.global_step, file=file)


def steps_run(rig):
    return sorted({int(each) for each in (rig.folder / f"steps-{os.getpid()}").read_text().split()})


def between(first, last, *ranks):
    return lambda step: set(ranks) if first <= step < last else set()


def play(ranks, absent_at, scenario, tolerance=1e-5):
    """Match the reference, and return the steps that each rank has run and the obstacles that were found."""

    def whole(rig):
        def trainer(split="moving", callbacks=(), **options):
            return rig.trainer(split, reviews=True, callbacks=[Attendance(rig), *callbacks], **options)

        with scripted(absent_at) as obstacles:
            return scenario(rig, trainer), steps_run(rig), obstacles

    results, steps, obstacles = zip(*ranks.run(whole), strict=True)
    expected = ranks.reference(whole)[0]
    for result in results:
        torch.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance)
    return steps, set().union(*obstacles)


def plain_fit(rig, trainer):
    return fitted(trainer(max_epochs=3), Net(), rig.loader(samples(14 * rig.size), 4, True))


def test_a_rank_stays_out_across_epochs_and_has_the_weights_when_the_fit_ends(two_ranks):
    def scenario(rig, trainer):
        final = fitted(first := trainer(max_epochs=3), model := Net(), rig.loader(samples(28), 4, True))
        if not rig.reference:
            assert (first.world_size, dist.get_world_size(), first.global_rank) == (2, 2, rig.rank)
            assert (first.strategy.plan.batch_sizes, first.global_step, first.current_epoch) == ((8, 0), 12, 3)
        return final, fitted(rig.trainer(), model, rig.loader(samples(16), 4))

    steps, _ = play(two_ranks, between(2, 99, 1), scenario)
    assert steps == ([*range(12)], [0, 1, 2]), "it has no share in its last step"
    assert re.search(r"\n +1 +\S+ +\S+ +32-true +sits out", two_ranks.output)


def test_a_rank_comes_back_in_a_later_epoch(two_ranks):
    steps, _ = play(two_ranks, between(2, 9, 1), plain_fit)
    assert steps[1] == [0, 1, 2, 9, 10, 11]


@pytest.mark.parametrize("accumulation", [1, 3])
def test_any_ranks_come_and_go_with_every_kind_of_state(ranks, accumulation):
    def absent_at(step):
        rng = random.Random(step // 4)
        return set(rng.sample(range(ranks_size), rng.randrange(1, ranks_size)))

    def scenario(rig, trainer):
        options = {"accumulate_grad_batches": accumulation, "val_check_interval": 10, "sync_batchnorm": True}
        fit = trainer(callbacks=[average := Average()], max_epochs=2 + accumulation, **options)
        final = fitted(fit, model := Stateful(), rig.loader(samples(45 * rig.size), 4, True), rig.loader(samples(9), 2))
        return final, average.weight, model.count, dict(fit.callback_metrics)

    ranks_size = ranks.size
    steps, obstacles = play(ranks, absent_at, scenario, 1e-4)
    assert not obstacles
    assert sum(map(len, steps)) < 0.95 * ranks.size * len(set().union(*steps))


def test_rank_zero_sits_out_and_still_gets_every_log_and_checkpoint(two_ranks):
    class Logging(Net):
        def training_step(self, batch):
            self.log("loss", loss := self.loss(batch), on_epoch=True, prog_bar=True)
            self.print(f"printed at {self.global_step}")
            return loss

        def on_train_epoch_end(self):
            if self.trainer.is_global_zero:
                self.written.append(weights(self)["layers.0.bias"].clone())

        def setup(self, stage):
            if self.trainer.is_global_zero:
                self.written = []

    def scenario(rig, trainer):
        saving = [ModelCheckpoint(rig.folder, "{step}", save_top_k=-1, every_n_train_steps=7), LearningRateMonitor()]
        saving += [ModelCheckpoint(rig.folder, "{epoch}", monitor="loss_epoch", save_last=True)]
        options = {"enable_checkpointing": True, "enable_progress_bar": True, "log_every_n_steps": 1}
        fit = trainer(callbacks=saving, logger=CSVLogger(rig.folder, version=0), **options)
        fit.fit(model := Logging(), rig.loader(samples(80), 4, True))
        fit.strategy.barrier()
        with open(rig.folder / "lightning_logs/version_0/metrics.csv") as file:
            rows = list(csv.DictReader(file))
        logs = {name: [float(row[name]) for row in rows if row[name]] for name in ("loss_step", "loss_epoch", "lr-SGD")}
        saved = {each.name: torch.load(each, weights_only=False) for each in rig.folder.glob("*.ckpt")}
        states = {name: (each["state_dict"], each["optimizer_states"][0]["state"]) for name, each in saved.items()}
        assert (len(logs["loss_step"]), len(saved)) == (20, 4)
        return logs, states, fit.strategy.broadcast(getattr(model, "written", None))

    steps, _ = play(two_ranks, between(2, 99, 0), scenario)
    assert steps == ([0, 1, 6, 13], [*range(20)]), "it runs the steps that end in a checkpoint"
    assert "printed at 17" in two_ranks.output
    assert two_ranks.output.count("going on with a global batch") == 1
    (record,) = two_ranks.folder.glob("lightning_logs/version_0/hetero-*.jsonl")
    lines = list(map(json.loads, record.read_text().splitlines()))
    assert sum(each["steps"] for each in lines if each["kind"] == "spell") == 20


@pytest.mark.parametrize(("absent", "first"), [(0, 2), (1, 2), (1, 5)], ids=["rank 0", "rank 1", "at an epoch's end"])
def test_a_rank_brings_its_own_metrics_and_lists_to_the_end_of_the_epoch(two_ranks, absent, first):
    class Summing(Net):
        def __init__(self):
            super().__init__()
            self.correlation, self.indices, self.results = torchmetrics.PearsonCorrCoef(), [], []

        def on_train_epoch_start(self):
            self.indices = []

        def training_step(self, batch):
            self.indices.append(batch[2])
            self.correlation.update(batch[0][:, 0], batch[0][:, 1])
            return self.loss(batch)

        def on_train_epoch_end(self):
            indices = self.all_gather(torch.cat(self.indices)).sum()
            self.results.append((indices, self.correlation.compute().cpu()))
            self.correlation.reset()

    def scenario(rig, trainer):
        trainer("measured", max_epochs=3).fit(model := Summing(), rig.loader(samples(48), 4, True))
        return model.results

    steps, _ = play(two_ranks, between(first, 99, absent), scenario)
    assert steps[absent] == [*range(first + 1), 6, 12]
    assert "partial" not in two_ranks.output


def test_what_the_others_collect_in_a_validation_is_not_copied_to_a_rank_that_comes_back(two_ranks):
    class Validating(Net):
        def __init__(self):
            super().__init__()
            self.validated = []

        def validation_step(self, batch):
            self.validated += batch[2].tolist()

    def scenario(rig):
        with scripted(between(1, 99, 1)):
            fit = rig.trainer(reviews=True, max_epochs=1, num_sanity_val_steps=0)
            fit.fit(model := Validating(), rig.loader(samples(32), 4), rig.loader(samples(8), 2))
        return sorted(model.validated)

    assert two_ranks.run(scenario) == [[*range(8)], []]


def test_a_list_of_objects_stays_with_the_rank_whose_samples_they_describe(two_ranks):
    class Collecting(Net):
        def setup(self, stage):
            self.outputs = []

        def training_step(self, batch):
            self.outputs.append(SimpleNamespace(indices=batch[2]))
            return self.loss(batch)

    def scenario(rig):
        with scripted(between(1, 99, 1)):
            rig.trainer("measured", reviews=True, max_epochs=1).fit(model := Collecting(), rig.loader(samples(48), 4))
        return [index for each in model.outputs for index in each.indices.tolist()]

    first, second = two_ranks.run(scenario)
    assert (sorted(first + second), len(second)) == ([*range(48)], 4)


@pytest.mark.parametrize("how", ["should_stop", "-1", "early stopping", "max_steps"])
def test_rank_zero_is_back_however_an_epoch_ends(two_ranks, how):
    class Stopping(Net):
        ends = ()

        def on_train_batch_start(self, _, batch_idx):
            self.trainer.should_stop |= how == "should_stop" and batch_idx == 9
            return -1 if how == "-1" and batch_idx == 9 else None

        def validation_step(self, batch):
            self.log("step", float(self.global_step))

        def on_train_epoch_end(self):
            self.ends += (self.global_step,)

    def scenario(rig, trainer):
        callbacks = [EarlyStopping("step", patience=1)] * (how == "early stopping")
        options = {"max_steps": 5} if how == "max_steps" else {}
        fit = trainer(callbacks=callbacks, accumulate_grad_batches=2, val_check_interval=7, **options)
        return fitted(fit, model := Stopping(), rig.loader(samples(128), 4), rig.loader(samples(8), 2)), model.ends

    steps, _ = play(two_ranks, between(1, 99, 0), scenario)
    assert 2 not in steps[0]


@pytest.mark.parametrize(("absent", "accumulation"), [(0, 1), (1, 1), (0, 3)])
def test_with_local_steps_a_rank_that_sits_out_leaves_its_progress_and_gets_the_others(
    three_ranks, absent, accumulation
):
    class Climbing(Net):
        def __init__(self):
            super().__init__()
            self.height = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            return self.loss(batch) - self.height * batch[0].new_ones(len(batch[0])).mean()

        def validation_step(self, batch):
            self.log("held_out", self.loss(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def scenario(rig):
        options = {"accumulate_grad_batches": accumulation, "val_check_interval": 11, "callbacks": Attendance(rig)}
        with scripted(between(5, 18, absent)), mock.patch.object(outer, "GAIN", 0.0):
            trainer = rig.trainer("measured", reviews=True, hetero={"local_steps": 4}, **options)
            loaders = rig.loader(samples(12 * 15 * accumulation), 4), rig.loader(samples(12), 4)
            return fitted(trainer, Climbing(), *loaders), steps_run(rig)

    finals, steps = zip(*three_ranks.run(scenario), strict=True)
    for each in finals[1:]:
        torch.testing.assert_close(each, finals[0], rtol=0, atol=0)
    # A rank that comes back inside a window may have no batch left in it, and so miss that step.
    assert finals[0]["height"] == pytest.approx(3.0, abs=1e-5 if accumulation == 1 else 0.05)
    assert (9 in steps[absent], 29 in steps[absent]) == (False, True)
    assert "differed between ranks" not in three_ranks.output


def test_with_local_steps_rank_0_comes_back_for_a_checkpoint_inside_a_round(three_ranks):
    def scenario(rig):
        saving = ModelCheckpoint(rig.folder, "{step}", save_top_k=-1, every_n_train_steps=21)
        options = {"hetero": {"local_steps": 8}, "callbacks": [saving, Attendance(rig)], "enable_checkpointing": True}
        with scripted(between(1, 999, 0)):
            rig.trainer("measured", reviews=True, max_steps=30, **options).fit(Net(), rig.loader(samples(600), 4))
        return steps_run(rig)

    assert 10 not in three_ranks.run(scenario)[0]
    assert (three_ranks.folder / "step=21.ckpt").exists()
    assert "another rank" not in three_ranks.output


def test_the_clock_of_max_time_and_of_timed_checkpoints_goes_on(two_ranks):
    class Slow(Net):
        def training_step(self, batch):
            time.sleep(0.02)
            return self.loss(batch)

    def scenario(rig):
        saving = ModelCheckpoint(rig.folder, save_top_k=-1, train_time_interval=timedelta(seconds=0.5))
        # These steps span two intervals, even if a pause of the machine uses up `max_time`.
        options = {"max_time": timedelta(seconds=2), "min_steps": 60, "max_epochs": -1, "enable_checkpointing": True}
        started = time.monotonic()
        with scripted(between(1, 999, 0)):
            rig.trainer("measured", reviews=True, callbacks=saving, **options).fit(Slow(), rig.loader(samples(80), 4))
        return time.monotonic() - started

    assert min(two_ranks.run(scenario)) > 2
    assert len(list(two_ranks.folder.glob("*.ckpt"))) >= 2
    assert "another rank" not in two_ranks.output


@pytest.mark.parametrize("hetero", [{"sharding": "optimizer"}, {"max_batch_size": [3, 5]}], ids=lambda each: min(each))
@pytest.mark.parametrize("absent", [0, 1])
def test_shards_and_limits_stay_with_their_ranks(two_ranks, hetero, absent):
    class Adaptive(Net):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.01)

    def scenario(rig, trainer):
        return fitted(trainer(hetero=hetero, max_epochs=3), Adaptive(), rig.loader(samples(40), 4, True))

    steps, _ = play(two_ranks, between(2, 12, absent), scenario)
    assert 8 not in steps[absent]


@pytest.mark.parametrize("data", ["generator", "stream", "workers"])
def test_the_order_of_the_samples_goes_on(two_ranks, data):
    class Shuffled(torch.utils.data.Sampler):
        def __init__(self):
            self.rng = np.random.default_rng(3)

        def __iter__(self):
            return iter(self.rng.permutation(40).tolist())

        def __len__(self):
            return 40

    def scenario(rig, trainer):
        options = {"generator": {"sampler": Shuffled()}, "workers": {"num_workers": 1, "persistent_workers": True}}
        loader = rig.loader(Stream(samples(40)) if data == "stream" else samples(40), 4, **options.get(data, {}))
        return fitted(trainer(max_epochs=3), Net(), loader)

    steps, _ = play(two_ranks, between(7, 13, 0), scenario)
    assert 8 not in steps[0]


def test_hooks_that_edit_a_checkpoint_and_frozen_weights_do_not_affect_a_return(two_ranks):
    class Editing(Net):
        def __init__(self):
            super().__init__()
            self.layers[0].requires_grad_(False)
            self.recent = {}

        def on_train_batch_end(self, *_):
            self.recent = {} if self.global_step % 4 == 0 else self.recent | {self.global_step: 1}

        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"].update({name: each.half() for name, each in checkpoint["state_dict"].items()})
            del checkpoint["optimizer_states"]

    def scenario(rig, trainer):
        return fitted(trainer(), model := Editing(), rig.loader(samples(40), 4)), list(model.recent)

    steps, _ = play(two_ranks, between(2, 99, 0), scenario)
    assert steps[0] == [0, 1, 2, 5]


@pytest.mark.parametrize(("absent", "last"), [(0, 99), (1, 8)])
def test_a_rank_gets_the_variables_and_objects_that_hooks_have_changed_or_made(two_ranks, absent, last):
    def scenario(rig, trainer):
        model, found = hidden_state()
        fit = trainer(max_epochs=2, gradient_clip_val=5.0)
        return fitted(fit, model, rig.loader(samples(40), 4, True)), found(), fit.global_step

    steps, obstacles = play(two_ranks, between(1, last, absent), scenario)
    assert not obstacles
    assert 3 not in steps[absent]


class Printing(Net):
    def on_train_batch_end(self, *_):
        self.report()

    @L.pytorch.utilities.rank_zero_only
    def report(self):
        pass


class Writing(Net):
    def setup(self, stage):
        self.writer = print if self.trainer.is_global_zero else None

    def on_train_batch_end(self, *_):
        if self.writer:
            self.writer(end="")


class CountingRanks(Net):
    def on_train_batch_end(self, *_):
        self.tokens = self.global_step * self.trainer.world_size


class Grouped(Net):
    def on_train_start(self):
        self.trainer.my_group = dist.new_group([0]) if dist.is_initialized() else None

    def on_fit_end(self):
        if self.trainer.my_group and self.global_rank == 0:
            dist.destroy_process_group(self.trainer.my_group)


class Writer:
    @L.pytorch.utilities.rank_zero_only
    def write(self):
        pass


class WritingToSeveral(Net):
    def setup(self, stage):
        self.writers = [Writer()]

    def on_train_batch_end(self, *_):
        for each in self.writers:
            each.write()


class SummingLosses(Net):
    total = 0.0

    def training_step(self, batch):
        self.total += (loss := self.loss(batch)).item()
        return loss


class SummingInPlace(Net):
    def setup(self, stage):
        self.total = torch.zeros(())

    def training_step(self, batch):
        self.total.add_((loss := self.loss(batch)).item())
        return loss


class ListingLosses(Net):
    def setup(self, stage):
        self.losses = []

    def training_step(self, batch):
        self.losses.append((loss := self.loss(batch)).detach())
        return loss


class CountingSamples(Net):
    count = 0

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.count += len(batch[0])


class CountingInClass(Net):
    count = 0

    def on_train_batch_end(self, outputs, batch, batch_idx):
        CountingInClass.count += len(batch[0])


class Iterating(Net):
    def setup(self, stage):
        self.schedule = iter(range(99))

    def on_train_batch_start(self, *_):
        self.weight = next(self.schedule)


class Hooking(Net):
    def on_train_batch_start(self, *_):
        if self.global_step == 3:
            self.layers.register_forward_hook(lambda *each: each[-1] / 2)


@pytest.mark.parametrize(
    ("model", "absent", "phrase"),
    [
        (Printing, 0, "use `rank_zero_only`"),
        (Writing, 0, "use `writer`, which differs"),
        (WritingToSeveral, 0, "use `rank_zero_only`"),
        (CountingRanks, 1, "reads `world_size`"),
        (SummingLosses, 1, "own samples in `total`"),
        (SummingInPlace, 1, "own samples in `total`"),
        (ListingLosses, 1, "own samples in `losses`"),
        (CountingSamples, 1, "own samples in `count`"),
        (CountingInClass, 1, "`CountingInClass.count` a different value"),
        (Iterating, 1, "holds an iterator"),
        (Hooking, 1, "use `register_forward_hook`"),
        (Grouped, 1, "process groups of its own"),
    ],
)
def test_a_rank_that_the_code_needs_stays(two_ranks, model, absent, phrase):
    def scenario(rig, trainer):
        return fitted(trainer("measured", max_epochs=1), model(), rig.loader(samples(32), 4))

    steps, (obstacle,) = play(two_ranks, between(1, 99, absent), scenario)
    assert phrase in obstacle
    assert steps[absent] == [0, 1, 2, 3]


def test_code_for_rank_zero_does_not_keep_another_rank_in(two_ranks):
    steps, _ = play(
        two_ranks, between(1, 99, 1), lambda rig, new: fitted(new(), Printing(), rig.loader(samples(32), 4))
    )
    assert steps[1] == [0, 1]


@pytest.mark.parametrize("data", ["sampler", "stream"])
def test_data_that_cannot_be_read_again_keeps_the_ranks_in(two_ranks, data):
    class Unseeded(torch.utils.data.Sampler):
        def __iter__(self):
            return iter(np.random.default_rng().permutation(40).tolist())

    class OneShot(torch.utils.data.IterableDataset):
        def __init__(self):
            self.source = iter(samples(40))

        def __iter__(self):
            yield from self.source

    def scenario(rig):
        loader = rig.loader(OneShot(), 4) if data == "stream" else rig.loader(samples(40), 4, sampler=Unseeded())
        with scripted(between(1, 99, 1)) as obstacles:
            rig.trainer("measured", reviews=True, max_epochs=1).fit(model := Net(), loader)
        return obstacles, [index for *_, indices in model.seen for index in indices]

    (obstacles, first), (_, second) = two_ranks.run(scenario)
    assert "again" in obstacles.pop()
    assert sorted(first + second) == list(range(40))


@pytest.mark.parametrize("absent", [0, 1])
def test_an_error_of_the_ranks_that_train_can_be_caught_on_all_and_rank_zero_has_the_weights(ranks, absent):
    class Pruned(Net):
        def on_train_batch_end(self, *_):
            if self.global_step == 5:
                raise LookupError("pruned")

    def scenario(rig, trainer):
        with pytest.raises(LookupError, match="pruned"):
            trainer().fit(model := Pruned(), loader := rig.loader(samples(32 * rig.size), 4))
        assert rig.reference or dist.get_world_size() == rig.size
        return fitted(rig.trainer(max_steps=2), model, loader)

    steps, _ = play(ranks, between(1, 99, absent), scenario)
    assert steps[absent] == [0, 1]


@pytest.mark.parametrize("absent", [0, 1])
def test_sigterm_to_a_rank_that_sits_out_stops_the_fit_with_a_checkpoint(two_ranks, absent):
    def scenario(rig):
        class Signalled(Net):
            def on_train_batch_end(self, *_):
                if self.global_step == 4:
                    os.kill(int((rig.folder / "pid").read_text()), signal.SIGTERM)
                time.sleep(0.02)

        if rig.rank == absent:
            (rig.folder / "pid").write_text(str(os.getpid()))
        with scripted(between(1, 999, absent)), pytest.raises(SystemExit) as caught:
            rig.trainer(reviews=True).fit(Signalled(), rig.loader(samples(1600), 4))
        return caught.value.code

    assert two_ranks.run(scenario) == [143, 143]
    saved = torch.load(two_ranks.folder / "interrupted.ckpt", weights_only=False)
    assert 4 <= saved["global_step"] < 200
    expected = two_ranks.reference(
        lambda rig: fitted(rig.trainer(max_steps=saved["global_step"]), Net(), rig.loader(samples(1600), 4))
    )
    torch.testing.assert_close(saved["state_dict"], expected, check_device=False)
