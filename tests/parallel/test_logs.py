import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

from support.models import Net, Recorder, samples, weights

SPLITS = ["moving", "idle first"]


def logged(make_model, split="moving", train=49, validation=13, **options):
    def scenario(rig):
        logger = Recorder()
        trainer = rig.trainer(split, logger=logger, **{"log_every_n_steps": 1, **options})
        trainer.fit(make_model(), rig.loader(samples(train), 4), rig.loader(samples(validation, seed=1), 2))
        return logger.values, {name: value.cpu() for name, value in trainer.callback_metrics.items()}

    return scenario


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("sync_dist", [True, False])
def test_each_reduction_per_step_and_per_epoch(ranks, split, sync_dist):
    class Reducing(Net):
        def log_all(self, stage, batch):
            values = self(batch[0])[:, 0]
            for name in ("mean", "sum", "min", "max"):
                value = getattr(values, name)()
                self.log(f"{stage}_{name}", value, on_step=True, on_epoch=True, reduce_fx=name, sync_dist=sync_dist)

        def training_step(self, batch):
            self.log_all("train", batch)
            return self.loss(batch)

        def validation_step(self, batch):
            self.log_all("val", batch)

    values, _ = ranks.match_reference(logged(Reducing, split))
    assert len(values) == 2 * 4 * 2 + 1


@pytest.mark.parametrize("split", SPLITS)
def test_ranks_may_log_different_names_in_different_orders(ranks, split):
    class ByClass(Net):
        def log_classes(self, stage, batch):
            for label in dict.fromkeys(batch[1].tolist()):
                values = batch[0][batch[1] == label, 0]
                name = f"{stage}_class{label}"
                self.log(name, values.mean(), on_step=False, on_epoch=True, batch_size=len(values), sync_dist=True)

        def training_step(self, batch):
            self.log_classes("train", batch)
            return self.loss(batch)

        def validation_step(self, batch):
            self.log_classes("val", batch)

    ranks.match_reference(logged(ByClass, split))


@pytest.mark.parametrize("batch_size", [lambda batch: 32, lambda batch: len(batch[0])], ids=["constant", "real"])
def test_a_given_batch_size(ranks, batch_size):
    class Sized(Net):
        def training_step(self, batch):
            self.log("first", batch[0][:, 0].mean(), on_epoch=True, batch_size=batch_size(batch), sync_dist=True)
            return self.loss(batch)

        def validation_step(self, batch):
            self.log("val", batch[0][:, 0].mean(), batch_size=batch_size(batch), sync_dist=True)

    ranks.match_reference(logged(Sized, "lopsided", validation=12))


@pytest.mark.parametrize("every", [1, 3])
def test_values_logged_after_backward_and_outside_steps(ranks, every):
    class Late(Net):
        def validation_step(self, batch):
            pass

        def on_train_start(self):
            self.log("started", 1.0, sync_dist=True)

        def on_before_optimizer_step(self, optimizer):
            self.log("gradient", self.layers[0].weight.grad.norm())

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.log("late", batch[0].mean(), on_epoch=True, sync_dist=True)
            if 20 in batch[2]:
                self.log("rare", 1.0, on_step=False, on_epoch=True, reduce_fx="sum", sync_dist=True)

        def on_train_epoch_end(self):
            self.log("count", float(sum(len(indices) for _, _, indices in self.seen)), reduce_fx="sum", sync_dist=True)
            assert "count" in self.trainer.callback_metrics
            if self.trainer.is_global_zero:
                self.log("first only", 5.0, rank_zero_only=True)

    ranks.match_reference(logged(Late, "lopsided", log_every_n_steps=every))


@pytest.mark.parametrize("count", [1, 2, 11])
@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("stage", ["validate", "test"])
def test_evaluation_counts_each_sample_once(ranks, count, batch_size, stage):
    class Counting(Net):
        def __init__(self):
            super().__init__()
            self.outputs = []

        def validation_step(self, batch):
            assert batch_size > 1 or self.trainer.world_size == 1 or len(batch[0]) == 1
            self.log("loss", self.loss(batch), sync_dist=True, batch_size=len(batch[0]))
            self.log("count", float(len(batch[0])), reduce_fx="sum", sync_dist=True)
            self.outputs.append(batch[0][:, 0])

        def on_validation_epoch_end(self):
            own = torch.cat(self.outputs)
            self.log("own mean", own.mean(), sync_dist=True)
            self.log("gathered", self.all_gather(own).square().sum())
            self.outputs.clear()

        test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    def scenario(rig):
        return getattr(rig.trainer(), stage)(Counting(), rig.loader(samples(count), batch_size), verbose=False)

    assert ranks.match_reference(scenario)[0]["count"] == count


def test_several_evaluation_loaders(ranks):
    class Several(Net):
        def test_step(self, batch, batch_idx, dataloader_idx):
            self.log("loss", self.loss(batch), sync_dist=True)

    def scenario(rig):
        loaders = [rig.loader(samples(1), 2), rig.loader(samples(50, seed=1), 3), rig.loader(samples(9, seed=2), 1)]
        return rig.trainer().test(Several(), loaders, verbose=False)

    assert len(ranks.match_reference(scenario)) == 3


@pytest.mark.parametrize("batch_size", [1, 4])
def test_evaluation_deals_whole_batches_by_the_plan(two_ranks, batch_size):
    class Sizes(Net):
        def test_step(self, batch):
            self.seen.append(len(batch[0]))

    def scenario(rig):
        rig.trainer([3, 1]).test(model := Sizes(), DataLoader(samples(34 * batch_size), batch_size), verbose=False)
        return model.seen

    assert two_ranks.run(scenario) == [[batch_size] * 25, [batch_size] * 9]


@pytest.mark.parametrize("askers", ["all", "one"])
def test_a_request_to_stop_reaches_every_rank(ranks, askers):
    def scenario(rig):
        def ask(trainer, *_):
            if trainer.global_step == 2 and (askers == "all" or trainer.global_rank == 1):
                trainer.should_stop = True

        model, trainer = Net(), rig.trainer(callbacks=L.pytorch.callbacks.LambdaCallback(on_train_batch_end=ask))
        trainer.fit(model, rig.loader(samples(96), 4))
        return trainer.global_step, weights(model)

    assert {step for step, _ in ranks.run(scenario)} == {2 if askers == "all" else 3}


def test_a_value_can_be_read_back_where_it_is_logged(ranks):
    class Reading(Net):
        def training_step(self, batch):
            self.log("own", own := batch[0].mean())
            assert self.trainer.callback_metrics["own"] == own
            self.log("shared", own, sync_dist=True)
            self.read.append(float(self.trainer.callback_metrics["shared"]))
            self.seen.append(batch[0])
            return self.loss(batch)

        def on_train_epoch_end(self):
            self.log("epoch mean", torch.cat(self.seen).mean(), sync_dist=True)
            self.read.append(float(self.trainer.callback_metrics["epoch mean"]))
            self.log("first", 30.0 * self.trainer.is_global_zero, rank_zero_only=True)

    def scenario(rig):
        (model := Reading()).read = []
        (trainer := rig.trainer("lopsided")).fit(model, rig.loader(samples(48), 8))
        return model.read, float(trainer.callback_metrics["first"])

    assert ranks.match_reference(scenario)[1] == 30


def test_a_constant_batch_size_for_each_loader(two_ranks):
    class Sized(Net):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("loss", self.loss(batch), batch_size=4 << dataloader_idx)

    def scenario(rig):
        loaders = [rig.loader(samples(32), 4), rig.loader(samples(32, seed=1), 8)]
        return rig.trainer([7, 1]).validate(Sized(), loaders, verbose=False)

    two_ranks.match_reference(scenario)


def test_borrowed_samples_stay_out_of_nested_lists_and_callbacks_lists(ranks):
    class Collecting(L.Callback):
        def __init__(self):
            self.rows, self.by_loader = [], [[]]

        def on_test_batch_end(self, trainer, model, outputs, batch, *_):
            self.rows.append(batch[2])
            self.by_loader[0].append(batch[2])

        def on_test_epoch_end(self, trainer, model):
            for name, rows in {"flat": self.rows, "nested": self.by_loader[0]}.items():
                model.log(name, float(model.all_gather(torch.cat(rows)).numel()))

    class Idle(Net):
        def test_step(self, batch):
            pass

    def scenario(rig):
        return rig.trainer("idle first", callbacks=Collecting()).test(Idle(), rig.loader(samples(33), 4), verbose=False)

    assert ranks.match_reference(scenario) == [{"flat": 33, "nested": 33}]
