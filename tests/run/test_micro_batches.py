"""Micro-batches, and running out of memory."""

import gc
import itertools
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC

from support.models import CLASSES, Net, Recorder, fitted, samples, weights
from support.rig import Rig

ERRORS = {
    "cuda": lambda: torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
    "cpu": lambda: torch.empty(1 << 60),
}


class Logging(Net):
    """Counts samples in every way that a module can, and may run out of memory above ``fits`` of them."""

    def __init__(self, *middle, fits=None, when="forward", error=ERRORS["cuda"]):
        super().__init__(*middle)
        self.accuracy, self.auroc, self.mean = MulticlassAccuracy(CLASSES), MulticlassAUROC(CLASSES), MeanMetric()
        self.fits, self.when, self.error, self.largest = fits, when, error, 0
        # Out of the module's reach, since what a failed call has done to the module is undone.
        self.count_failure = itertools.count().__next__

    def overflow(self, *_):
        self.count_failure()
        raise self.error()

    def training_step(self, batch):
        hidden = self.layers[:-1](batch[0])
        loss = nn.functional.cross_entropy(output := self.layers[-1](hidden), batch[1])
        stage = "train" if self.training else "val"
        self.log(f"{stage}_loss", loss, on_step=True, on_epoch=True)
        self.log(f"{stage}_count", float(len(output)), reduce_fx="sum", on_epoch=True)
        self.log(f"{stage}_most", output.max(), reduce_fx="max")
        self.seen.extend(batch[2].tolist())
        if self.training:
            self.accuracy(output, batch[1])
            self.mean(loss)
            self.log_dict({"accuracy": self.accuracy, "mean": self.mean}, on_epoch=True)
        else:
            self.auroc.update(output.softmax(1), batch[1])
            self.log("auroc", self.auroc)
        if self.fits is not None and len(output) > self.fits:
            if self.when == "backward" and self.training:
                hidden.register_hook(self.overflow)
            else:
                self.overflow()
        else:
            self.largest = max(self.largest, len(output))
        return {"loss": loss, "indices": batch[2]}

    validation_step = training_step

    def on_train_batch_end(self, outputs, batch, *_):
        assert torch.equal(outputs["indices"], batch[2])

    on_validation_batch_end = on_train_batch_end

    def on_fit_end(self):
        self.total = int(self.trainer.strategy.reduce(torch.tensor(len(self.seen)), reduce_op="sum"))


def run_logging(rig, model, split="lopsided", **options):
    trainer = rig.trainer(split, logger=(logger := Recorder()), log_every_n_steps=1, num_sanity_val_steps=0, **options)
    trainer.fit(model, rig.loader(samples(85), 8, shuffle=True), rig.loader(samples(37, seed=1), 8))
    return weights(model), logger.values, model.total


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("split", ["lopsided", "moving"])
def test_updates_logs_and_metrics_match_the_reference(ranks, split, accumulation):
    def scenario(rig):
        caps = [5, 3, None][: rig.size]
        options = {"hetero": {"max_batch_size": caps}, "accumulate_grad_batches": accumulation}
        result = run_logging(rig, model := Logging(), split, **options)
        assert rig.reference or model.largest <= (caps[rig.rank] or 24)
        return result

    ranks.match_reference(scenario)


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("how", ["loss_weight", "sum"])
@pytest.mark.parametrize("fits", [None, 2])
def test_losses_that_are_not_a_mean_over_samples(two_ranks, how, accumulation, fits):
    class Weighted(Logging):
        def training_step(self, batch):
            hidden, counted = self.layers[:-1](batch[0]), batch[1] > 0
            losses = nn.functional.cross_entropy(self.layers[-1](hidden), batch[1], reduction="none")
            if self.fits and len(hidden) > self.fits:
                hidden.register_hook(self.overflow)
            output = {"loss": losses.sum() / 16, "indices": batch[2]}
            if how == "loss_weight":
                output |= {"loss": losses[counted].mean(), "loss_weight": counted.sum()}
            self.log("loss", output["loss"])
            return output

    def scenario(capped):
        def run(rig):
            arguments = {"loss_reduction": "sum" if how == "sum" else "mean", "max_batch_size": 5 if capped else None}
            options = {"hetero": arguments, "accumulate_grad_batches": accumulation, "limit_val_batches": 0}
            return run_logging(rig, Weighted(fits=fits if capped else None), **options)

        return run

    torch.testing.assert_close(two_ranks.run(scenario(True)), two_ranks.run(scenario(False)))


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize(("when", "kind"), [("forward", "cuda"), ("backward", "cuda"), ("backward", "cpu")])
def test_running_out_of_memory_loses_nothing_and_counts_nothing_twice(ranks, when, kind, accumulation):
    def scenario(rig):
        stricken = not rig.reference and rig.rank == rig.size - 2
        model = Logging(fits=3 if stricken else None, when=when, error=ERRORS[kind])
        result = run_logging(rig, model, accumulate_grad_batches=accumulation)
        assert (model.count_failure() >= 2) == stricken
        return result

    ranks.match_reference(scenario)
    assert f"rank {ranks.size - 2} ({ranks.device}) ran out of memory on" in ranks.output


def test_running_out_of_memory_after_buckets_have_been_sent(ranks):
    def scenario(rig):
        model = Logging(fits=7 if rig.rank == 1 else None, when="backward")
        model.layers = nn.Sequential(nn.Linear(6, 512), nn.Sequential(nn.Linear(512, 600), nn.Linear(600, CLASSES)))
        return run_logging(rig, model, "equal", max_steps=2)

    ranks.match_reference(scenario)
    assert "ran out of memory on 8 samples" in ranks.output


def test_the_gpus_own_error_is_recognised(mixed):
    # torch aborts if a backward on a device written in Python raises.
    when = "forward" if mixed.kind == "standin" else "backward"
    kind = "standin" if (mixed.kind, mixed.flavour) == ("standin", "cuda") else mixed.flavour

    def scenario(rig):
        errors = {
            "cuda": lambda: torch.empty(1 << 42, device="cuda"),
            "standin": lambda: torch.empty(1 << 42, device="standin"),
            "mps": lambda: RuntimeError("MPS backend out of memory"),
        }
        stricken = not rig.reference and rig.rank == 0
        return run_logging(rig, Logging(fits=6 if stricken else None, when=when, error=errors[kind]), max_epochs=1)

    mixed.match_reference(scenario)
    assert "now runs at most 6 at once" in mixed.output


@pytest.mark.parametrize("when", ["forward", "backward"])
def test_one_rank_frees_the_failed_pass_and_restores_running_statistics(tmp_path, when):
    saved = []

    class Watching(Logging):
        def training_step(self, batch):
            assert all(each() is None for each in saved)
            if len(batch[0]) > 16:
                saved.append(weakref.ref(features := batch[0].clone()))
                batch = [features, *batch[1:]]
            return super().training_step(batch) | {"indices": batch[2]}

    def scenario(rig):
        gc.collect()
        model = Watching(nn.BatchNorm1d(8), fits=16, when=when)
        rig.trainer(max_steps=1).fit(model, DataLoader(samples(32), 32))
        return model.count_failure(), int(model.layers[1].num_batches_tracked)

    assert Rig(1, tmp_path).play(scenario) == (1, 2)


def test_if_one_sample_does_not_fit_every_rank_says_so(two_ranks):
    two_ranks.refuse(lambda rig: run_logging(rig, Logging(fits=0)), "ran out of memory on one sample")


def test_a_gradient_left_half_done_is_refused(two_ranks):
    class Twice(Logging):
        def training_step(self, batch):
            hidden = checkpoint(self.layers[1], self.layers[0](batch[0]), use_reentrant=True)
            if len(hidden) > 2:
                hidden.register_hook(self.overflow)
            return checkpoint(self.layers[1], hidden, use_reentrant=True).sum()

    two_ranks.refuse(
        lambda rig: run_logging(rig, Twice(nn.Linear(8, 8)), "equal"), "only part of the gradient of layers.1"
    )


def test_predictions_and_combined_loaders(ranks):
    class Paired(Net):
        def training_step(self, batch):
            assert self.trainer.world_size == 1 or len(batch["a"][0]) + len(batch["b"][0]) <= 6
            return self.loss(batch["a"]) + 2 * self.loss(batch["b"])

        def predict_step(self, batch):
            return {"scores": self(batch[0]), "names": [f"sample {index}" for index in batch[2]]}

    def scenario(rig):
        trainer, model = rig.trainer("lopsided", hetero={"max_batch_size": 6}), Paired()
        trainer.fit(model, {"a": rig.loader(samples(96), 8), "b": rig.loader(samples(48, seed=1), 4)})
        outputs = trainer.predict(model, rig.loader(samples(50), 8))
        assert [name for each in outputs for name in each["names"]] == [f"sample {index}" for index in range(50)]
        return weights(model), torch.cat([each["scores"] for each in outputs])

    ranks.match_reference(scenario)


class Whole(Net):
    def training_step(self, batch):
        assert self.trainer.world_size == 1 or self.global_rank or len(batch[0]) <= 4
        return self.loss(batch)


class Manual(Whole):
    automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()


class Gathering(Whole):
    def training_step(self, batch):
        self.all_gather(batch[2])
        return super().training_step(batch)


class Reducing(Whole):
    def training_step(self, batch):
        self.trainer.strategy.reduce(batch[2].sum())
        return super().training_step(batch)


class Averaging(Whole):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Parameter(torch.zeros(CLASSES), requires_grad=False)

    def training_step(self, batch):
        self.teacher.data.lerp_(self.layers[-1].bias.data, 0.1)
        return super().training_step(batch)


UNSPLITTABLE = {
    "the step changes parameters": (Averaging, {}),
    "optimization is manual": (Manual, {}),
    "batch normalisation is synchronised": (lambda: Whole(nn.BatchNorm1d(8)), {"sync_batchnorm": True}),
    "the step calls a collective": (Gathering, {}),
    "calls a collective": (Reducing, {}),
}


def unsplittable(why, caps):
    make_model, options = UNSPLITTABLE[why]

    def scenario(rig):
        trainer = rig.trainer("measured", hetero={"max_batch_size": caps}, **{} if rig.reference else options)
        return fitted(trainer, make_model(), rig.loader(samples(16 * 6 + 12), 8))

    return scenario


@pytest.mark.parametrize("why", UNSPLITTABLE)
def test_where_a_step_cannot_be_split_the_cap_limits_the_share(ranks, why):
    ranks.match_reference(unsplittable(why, [4, 12, 12][: ranks.size]))


@pytest.mark.parametrize("why", UNSPLITTABLE)
def test_and_caps_that_total_less_than_the_global_batch_are_an_error(two_ranks, why):
    two_ranks.refuse(unsplittable(why, 4), "max_batch_size", why)


@pytest.mark.parametrize("stage", ["fit", "validate"])
def test_a_batch_that_the_step_changes_in_place_is_never_changed_twice(three_ranks, stage):
    class Halving(Logging):
        def training_step(self, batch):
            batch[0] /= 2
            return super().training_step(batch)

        validation_step = training_step

    def scenario(rig):
        trainer, model = rig.trainer("equal"), Halving(fits=None if rig.reference else 4)
        return getattr(trainer, stage)(model, rig.loader(samples(48), 8)) or weights(model)

    three_ranks.match_reference(scenario)


def test_ragged_combined_batches_run_whole(two_ranks):
    class Paired(Net):
        def training_step(self, batch):
            return sum(map(self.loss, batch))

    def scenario(rig):
        loaders = [rig.loader(samples(61), 8), rig.loader(samples(64, seed=1), 8)]
        return fitted(rig.trainer(hetero={"max_batch_size": 16}), Paired(), loaders)

    two_ranks.match_reference(scenario)
    assert "drop_last=True" in two_ranks.output


@pytest.mark.parametrize("cap", [1, 2, 3])
def test_predictions_from_tiny_micro_batches(two_ranks, cap):
    class Squeezing(Net):
        def predict_step(self, batch):
            return self(batch[0])[:, 0].squeeze(), [str(int(index)) for index in batch[2]]

    def scenario(rig):
        outputs = rig.trainer("equal", hetero={"max_batch_size": cap}).predict(Squeezing(), rig.loader(samples(14), 7))
        return torch.cat([scores for scores, _ in outputs]), [int(name) for _, names in outputs for name in names]

    two_ranks.match_reference(scenario)


def test_a_metric_logged_after_the_step_covers_every_micro_batch(two_ranks):
    class Late(Logging):
        def on_train_batch_end(self, *_):
            self.log("late", self.accuracy)
            self.log("sized", self.layers[0].bias.sum(), on_epoch=True, batch_size=5)

    two_ranks.match_reference(lambda rig: run_logging(rig, Late(), hetero={"max_batch_size": 4}))
