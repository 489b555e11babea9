"""Local steps on the shared ranks. `test_recovery.py` has them with lost ranks."""

import re
import time
from collections import Counter
from contextlib import contextmanager, nullcontext
from unittest import mock

import lightning as L
import pytest
import torch
import torchmetrics
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import BackboneFinetuning, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning_hetero import HeteroStrategy
from lightning_hetero.balance import rounds
from lightning_hetero.comm.channel import Channel
from lightning_hetero.comm.world import World
from lightning_hetero.data import order
from lightning_hetero.parallel.local import outer
from lightning_hetero.parallel.local.sync import LocalSteps
from support.local import Simulation
from support.models import CLASSES, Net, Recorder, Stream, fitted, global_batches, samples, weights
from support.rig import Rig

DOUBLE = {"precision": "64-true"}


def local(rig, length=6, split="lopsided", hetero=None, **options):
    return rig.trainer(split, hetero={"local_steps": length} | (hetero or {}), **options)


def assert_same(results):
    for each in results[1:]:
        torch.testing.assert_close(each, results[0], rtol=0, atol=0)


class Adaptive(Net):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.02)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97), "interval": "step"}]

    def validation_step(self, batch):
        self.log("held_out", self.loss(batch))


def simulated(seen_by_rank, data, length, averages_after):
    """Replay the samples that each rank has seen, one step for each batch."""
    torch.manual_seed(0)
    model = Adaptive().double()

    def configure(replica):
        [optimizer], [schedule] = replica.configure_optimizers()
        return optimizer, schedule["scheduler"]

    def loss_on(indices):
        return indices and (lambda own: (own.loss((data[indices][0].double(), data[indices][1])), len(indices)))

    simulation = Simulation(model, configure, len(seen_by_rank), length, outer.DECAY, outer.GAIN)
    own = [{(epoch, number): indices for epoch, number, indices in seen} for seen in seen_by_rank]
    for step, key in enumerate(global_batches(seen_by_rank), 1):
        simulation.step([loss_on(each.get(key)) for each in own])
        if step in averages_after:
            simulation.average()
    return weights(simulation.average())


def real_batches(model):
    """Leave out the calls on borrowed samples."""
    step = model.training_step

    def training_step(batch, batch_idx):
        return model.loss(batch) if model.trainer.strategy.batch_is_borrowed else step(batch, batch_idx)

    model.training_step = training_step
    return model


@pytest.mark.parametrize(("length", "split"), [(2, "lopsided"), (6, "lopsided"), (8, "moving"), (5, "idle first")])
def test_real_ranks_give_the_weights_of_a_simulation_and_use_each_sample_once(ranks, length, split):
    def scenario(rig):
        trainer, model = local(rig, length, split, val_check_interval=7, **DOUBLE), real_batches(Adaptive())
        final = fitted(trainer, model, rig.loader(samples(53 * rig.size), 4, True), rig.loader(samples(8), 4))
        return final, model.seen, trainer.global_step

    finals, seen, steps = zip(*ranks.run(scenario), strict=True)
    assert_same(finals)
    assert set(steps) == {28}
    assert Counter(each for batch in global_batches(seen).values() for each in batch) == dict.fromkeys(
        range(53 * ranks.size), 2
    )
    torch.testing.assert_close(finals[0], simulated(seen, samples(53 * ranks.size), length, (7, 14, 21)))
    assert "differed between ranks" not in ranks.output
    assert f"exchange their weights once in {length} steps" in ranks.output
    assert "reference: none" in ranks.output


class Plain(Net):
    """Each form of its loss needs other weights for the ranks' changes."""

    def __init__(self, form):
        super().__init__()
        self.form = form

    def training_step(self, batch):
        output, mask = self(batch[0]), batch[2] % 7 < 3
        losses = F.cross_entropy(output, batch[1], reduction="none")
        match self.form:
            case "mean":
                return losses.mean()
            case "tokens":
                return (losses * mask).sum() / mask.sum() + 0.01 * self.layers[0].weight.square().sum()
            case "loss_weight":
                return {"loss": (losses * mask).sum() / mask.sum(), "loss_weight": mask.sum()}
            case "mean and sum":
                return losses.mean() + output.square().sum() / (40 * self.summed_over)
        return losses.sum() / 10

    def on_train_batch_end(self, *_):
        if self.trainer.world_size > 1 and not self.trainer.fit_loop._should_accumulate():
            self.trainer.strategy.run.state.synchronize()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize(
    ("form", "options"),
    [
        *((form, {}) for form in ("mean", "tokens", "loss_weight", "mean and sum", "sum")),
        *((form, {"max_batch_size": 2}) for form in ("tokens", "mean and sum")),
        ("mean", {"accumulate_grad_batches": 3}),
        ("mean", {"accumulate_grad_batches": 2, "max_batch_size": [None, 2, None]}),
    ],
)
def test_one_step_a_round_with_plain_sgd_and_plain_averaging_is_the_reference(ranks, form, options):
    def scenario(rig):
        hetero = {"local_steps": "auto", "loss_reduction": "sum" if form == "sum" else "mean"}
        hetero["max_batch_size"], accumulation = (
            options.get("max_batch_size"),
            options.get("accumulate_grad_batches", 1),
        )
        if isinstance(hetero["max_batch_size"], list):
            hetero["max_batch_size"] = hetero["max_batch_size"][: rig.size]
        trainer = rig.trainer("lopsided", hetero=hetero, accumulate_grad_batches=accumulation, **DOUBLE)
        model = Plain(form)
        model.summed_over = rig.size if rig.reference else 1
        with (
            mock.patch.multiple(rounds.RoundLength, takes_local_steps=True, review=rounds.RoundLength.clear),
            mock.patch.object(outer, "GAIN", 0.0),
        ):
            return fitted(trainer, model, rig.loader(samples(48 * rig.size), 8, True))

    ranks.match_reference(scenario, 1e-6)
    assert "reference: none" in ranks.output


def test_weighting_by_share_meets_a_bound_at_15_to_1_that_a_plain_mean_and_no_exchange_fail(two_ranks):
    # Only the last two rows of each global batch, which are the second rank's, have the third class.
    features, labels, indices = (data := samples(32 * 64)).tensors
    labels.copy_(torch.where(indices % 32 < 30, features[:, 0] > 0, 2))

    def scenario(rig, **changes):
        model = Net()
        model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), lr=0.5)
        with mock.patch.multiple(LocalSteps, **changes) if changes else nullcontext():
            local(rig, 2, [15, 1], max_epochs=2).fit(model, rig.loader(data, 16))
        return model.cpu().loss(data[:]).item()

    bound = 1.1 * two_ranks.reference(scenario)
    assert two_ranks.run(scenario)[0] < bound
    assert two_ranks.run(lambda rig: scenario(rig, _coefficient=lambda *_: 1.0))[0] > bound
    assert two_ranks.run(lambda rig: scenario(rig, _start_sum=lambda *_, **__: None))[0] > bound


@contextmanager
def noting_waits(trainer):
    """Yields the steps in which this rank has waited for an exchange or a sum."""
    steps, collect, finish = set(), Channel._collect, World.finish

    def note(original):
        return lambda *args: (steps.add(trainer.global_step), original(*args))[1]

    with mock.patch.object(Channel, "_collect", note(collect)), mock.patch.object(World, "finish", note(finish)):
        yield steps


class Logging(Adaptive):
    def __init__(self, *middle):
        super().__init__(*middle)
        self.accuracy, self.read = torchmetrics.Accuracy("multiclass", num_classes=CLASSES), []

    def training_step(self, batch):
        self.accuracy(F.one_hot(batch[2] % CLASSES, CLASSES).float(), batch[1])
        self.log("index", batch[2].float().mean(), on_epoch=True, sync_dist=True)
        self.log("accuracy", self.accuracy)
        return self.loss(batch)

    def on_train_batch_end(self, *_):
        self.read.append(float(self.trainer.callback_metrics["index"]))
        self.log("late", float(self.global_step))


@pytest.mark.parametrize("data", ["indexed", "stream"])
def test_no_rank_waits_between_exchanges_and_loggers_get_each_steps_own_values(two_ranks, data):
    def scenario(rig):
        options = {"logger": Recorder(), "log_every_n_steps": 7, "max_epochs": 1, "max_time": "01:00:00:00"}
        trainer, model = local(rig, 40, **options), Logging(nn.BatchNorm1d(8))
        dataset = samples(64 * 130)
        with noting_waits(trainer) as waits, mock.patch.object(order, "_CHUNK", 44):
            trainer.fit(model, rig.loader(Stream(dataset) if data == "stream" else dataset, 32))
        return trainer.logger.values, waits, model.read

    (logged, waits, read), (_, others_waits, others_read) = two_ranks.run(scenario)
    assert {each for each in waits | others_waits if 10 < each < 130} == {*range(20, 130, 10)}
    assert read == others_read
    torch.testing.assert_close(logged, two_ranks.reference(scenario)[0], rtol=1e-5, atol=1e-5)


def test_a_stop_that_one_rank_asks_for_comes_at_the_rounds_end(ranks):
    class Stopping(Net):
        def on_train_batch_end(self, *_):
            self.trainer.should_stop |= (self.global_rank, self.global_step) == (1, 10)

    def scenario(rig):
        return fitted(trainer := local(rig, 8), Stopping(), rig.loader(samples(800), 4)), trainer.global_step

    assert_same(results := ranks.run(scenario))
    assert results[0][1] == 16


def test_buffers_and_moving_averages_are_averaged_by_samples(two_ranks):
    class Buffered(Net):
        def __init__(self):
            super().__init__(nn.BatchNorm1d(8))
            self.teacher = nn.Parameter(torch.zeros(()), requires_grad=False)
            self.register_buffer("level", torch.zeros(()))
            self.register_buffer("mask", torch.full((2,), -torch.inf))
            self.levels = []

        def on_train_batch_start(self, *_):
            self.levels.append(self.level.item())
            self.level += self.global_rank
            self.layers[1].running_mean.fill_(1000 * self.global_rank)

        def on_train_batch_end(self, *_):
            self.teacher.data += 2 * self.global_rank

    def scenario(rig):
        return fitted(local(rig, 4, max_epochs=1), model := Buffered(), rig.loader(samples(64 * 6), 32)), model.levels

    finals, levels = zip(*two_ranks.run(scenario), strict=True)
    assert_same(finals)
    assert levels == ([0, 0, 0, 0, 1, 1], [0, 1, 2, 3, 1, 2])
    assert (finals[0]["level"], finals[0]["teacher"], finals[0]["mask"].tolist()) == (1.5, 3, [-torch.inf] * 2)
    torch.testing.assert_close(finals[0]["layers.1.running_mean"], torch.full((8,), 225.0), rtol=0, atol=1)


def test_a_checkpoint_is_one_model_and_resumes_with_or_without_local_steps_on_any_ranks(two_ranks, three_ranks):
    class Stateless(Net):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def on_save_checkpoint(self, checkpoint):
            self.saved = {name: each.clone() for name, each in weights(self).items()}

    path = two_ranks.folder / "step=9.ckpt"

    def first(rig):
        saving = ModelCheckpoint(rig.folder, "{step}", every_n_train_steps=9, save_top_k=-1)
        trainer = local(rig, callbacks=saving, enable_checkpointing=True, max_steps=16, **DOUBLE)
        return fitted(trainer, model := Stateless().double(), rig.loader(samples(480), 12, True)), model.saved

    def resumed(length):
        def scenario(rig):
            trainer = local(rig, length, max_steps=16, **DOUBLE)
            return fitted(trainer, Stateless().double(), rig.loader(samples(480), 12, True), ckpt_path=path)

        return scenario

    (final, saved), others = two_ranks.run(first)
    checkpoint = torch.load(path, weights_only=True)
    assert_same([saved, others[1], checkpoint["state_dict"]])
    torch.testing.assert_close(two_ranks.run(resumed(6))[0], final, rtol=0, atol=1e-12)
    for ranks, length in ((two_ranks, 1), (three_ranks, 1), (three_ranks, 2)):
        assert_same(results := ranks.run(resumed(length)))
        torch.testing.assert_close(results[0], final, rtol=0, atol=0.15)
        assert not torch.allclose(results[0]["layers.0.weight"], final["layers.0.weight"])
    alone = L.Trainer(accelerator="cpu", max_steps=10, logger=False, enable_checkpointing=False, **DOUBLE)
    alone.fit(Stateless(), DataLoader(samples(480), 24), ckpt_path=path)
    assert alone.global_step == 10


def test_a_checkpoint_has_an_optimizer_state_even_if_rank_0_has_had_no_share(two_ranks):
    def scenario(rig):
        trainer = local(rig, 4, "idle first", max_epochs=1)
        trainer.fit(Adaptive(), rig.loader(samples(80), 4))
        trainer.save_checkpoint(rig.folder / "after.ckpt")

    two_ranks.run(scenario)
    (saved,) = torch.load(two_ranks.folder / "after.ckpt")["optimizer_states"]
    assert [each["step"] for each in saved["state"].values()] == [10] * 4


@pytest.mark.skipif(not hasattr(L.pytorch.callbacks, "WeightAveraging"), reason="needs Lightning 2.6")
def test_a_callbacks_moving_average_is_that_of_all_ranks(two_ranks):
    def scenario(rig):
        trainer = local(rig, 4, [1, 7], callbacks=L.pytorch.callbacks.WeightAveraging())
        return fitted(trainer, Adaptive(), rig.loader(samples(80), 8), rig.loader(samples(8), 4))

    assert_same(two_ranks.run(scenario))
    assert "differed between ranks" not in two_ranks.output


def test_a_checkpoint_inside_a_window_runs_that_window_again(two_ranks):
    class Saving(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 7 and not self.trainer.ckpt_path:
                self.trainer.save_checkpoint(self.trainer.default_root_dir + "/inside.ckpt")

    def scenario(rig):
        for path in (None, rig.folder / "inside.ckpt"):
            trainer, model = local(rig, 4, accumulate_grad_batches=3, max_epochs=1), Saving()
            final = fitted(trainer, model, rig.loader(samples(96), 4), ckpt_path=path)
        return final, model.seen, trainer.global_step

    finals, seen, steps = zip(*two_ranks.run(scenario), strict=True)
    assert_same(finals)
    assert (sorted(each for batch in global_batches(seen).values() for each in batch), steps) == (
        [*range(48, 96)],
        (4, 4),
    )


@pytest.mark.parametrize("case", ["bf16", "bf16-mixed", "16-mixed", "clipping", "accumulation", "whole batches"])
def test_other_settings_stay_near_the_result_without_them(three_ranks, case):
    class Whole(Net):
        def training_step(self, batch):
            return self.loss(batch).square().sqrt()

    def scenario(rig):
        def fit(length):
            torch.manual_seed(0)
            options = {
                "bf16": {"hetero": {"compression": "bf16"}},
                "bf16-mixed": {"precision": "bf16-mixed"},
                "16-mixed": {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**8))},
                "clipping": {"gradient_clip_val": 0.1},
                "accumulation": {"accumulate_grad_batches": 2},
            }.get(case, {})
            model = Whole() if case == "whole batches" else Net()
            model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), lr=0.1)
            start = nn.utils.parameters_to_vector(model.parameters()).detach()
            with mock.patch.object(outer, "GAIN", 0.0):
                local(rig, length, "idle first", **options).fit(model, rig.loader(same_class(384), 16))
            return nn.utils.parameters_to_vector(model.parameters()).detach().cpu() - start

        return fit(4), fit(1)

    assert_same(results := three_ranks.run(scenario))
    moved, exactly = results[0]
    assert 0 < (moved - exactly).norm() < 0.2 * exactly.norm()


def same_class(count):
    (data := samples(count)).tensors[1].zero_()
    return data


def test_frozen_weights_stay_until_they_are_unfrozen(two_ranks):
    class Tuned(Net):
        def __init__(self):
            super().__init__()
            self.backbone, self.history = self.layers[0], []

        def on_train_batch_end(self, *_):
            self.history.append((self.backbone.weight.sum().item(), self.layers[-1].bias[0].item()))
            self.layers[-1].bias.requires_grad_(self.global_step < 5)

        def configure_optimizers(self):
            return torch.optim.SGD(self.layers[-1].parameters(), lr=0.1)

    def scenario(rig):
        trainer, model = local(rig, 4, callbacks=BackboneFinetuning(1)), Tuned()
        return fitted(trainer, model, rig.loader(samples(128), 4)), model.history

    finals, (history, _) = zip(*two_ranks.run(scenario), strict=True)
    assert_same(finals)
    backbone, bias = zip(*history, strict=True)
    assert (len(set(backbone[:16])), len(set(backbone[16:]))) == (1, 16)
    assert bias[10:] == pytest.approx([bias[10]] * 22, abs=1e-6)


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_epoch_start"])
def test_the_outer_momentum_does_not_overshoot_a_hooks_edit(two_ranks, hook):
    def edit(model, *_):
        if model.global_step == (8 if "epoch" in hook else 3):
            bias = model.layers[0].bias
            (bias.data if "epoch" in hook else bias.detach()).fill_(100)

    def scenario(rig):
        kind = type("Editing", (Net,), {hook: edit})
        model = kind()
        model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), lr=0.01)
        return fitted(local(rig, 4, max_epochs=3), model, rig.loader(samples(64), 4))["layers.0.bias"]

    torch.testing.assert_close(two_ranks.run(scenario)[0], torch.full((8,), 100.0), rtol=0, atol=0.1)


def test_auto_is_exact_on_a_fast_link(two_ranks):
    class Paced(Net):
        def training_step(self, batch):
            time.sleep(0.1)
            return self.loss(batch)

    def scenario(rig):
        return fitted(local(rig, "auto", max_epochs=1), Paced(), rig.loader(samples(128), 4))

    two_ranks.match_reference(scenario)
    assert "local steps" not in two_ranks.output


def test_auto_takes_local_steps_on_a_slow_link(two_ranks):
    finish = World.finish

    def slowly(world, wait):
        finish(world, lambda: (time.sleep(0.15), wait()))

    def scenario(rig):
        with mock.patch.object(World, "finish", slowly):
            return fitted(local(rig, "auto", max_epochs=1), Net(), rig.loader(samples(400), 4))

    assert_same(two_ranks.run(scenario))
    assert (
        int(re.search(r"the ranks take local steps. They exchange their weights once in (\d+)", two_ranks.output)[1])
        > 2
    )


def test_auto_goes_back_to_exact_steps_from_one_model(two_ranks):
    def review(length):
        length.reviews = getattr(length, "reviews", 0) + 1
        length.steps = 4 if length.reviews in (2, 3) else 1

    class Watched(Net):
        def on_train_batch_start(self, *_):
            self.history = [*getattr(self, "history", []), self.layers[0].weight.tolist()]

    def scenario(rig):
        with mock.patch.object(rounds.RoundLength, "review", review):
            local(rig, "auto", max_epochs=1).fit(model := Watched(), rig.loader(samples(160), 4))
        return model.history

    differing = [step for step, (own, other) in enumerate(zip(*two_ranks.run(scenario), strict=True)) if own != other]
    assert differing == [*range(differing[0], differing[0] + 7)]
    assert "differed between ranks" not in two_ranks.output


@pytest.mark.parametrize("value", [8, "auto"])
def test_a_config_file_sets_them(tmp_path, monkeypatch, value):
    (tmp_path / "run.yaml").write_text(
        "trainer:\n  accelerator: cpu\n  logger: false\n  strategy:\n"
        f"    class_path: lightning_hetero.HeteroStrategy\n    init_args:\n      local_steps: {value}\n"
    )
    monkeypatch.setattr("sys.argv", ["train.py", "--config", str(tmp_path / "run.yaml")])
    assert LightningCLI(Net, run=False, seed_everything_default=False).trainer.strategy.settings.local_steps == value


def test_one_rank_trains_exactly(tmp_path):
    def scenario(rig):
        return fitted(local(rig, 4), Net(), rig.loader(samples(64), 4))

    torch.testing.assert_close(*(Rig(1, tmp_path, reference).play(scenario) for reference in (False, True)))


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


class Gathering(Net):
    def training_step(self, batch):
        return self.all_gather(self(batch[0]), sync_grads=True).square().mean()


class Impatient(Net):
    frequency = 1

    def training_step(self, batch):
        self.log("falling", -float(self.global_step))
        return self.loss(batch)

    def configure_optimizers(self):
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer := super().configure_optimizers(), patience=0)
        config = {"scheduler": scheduler, "monitor": "falling", "interval": "step", "frequency": self.frequency}
        return [optimizer], [config]


def test_a_plateau_scheduler_sees_the_value_of_its_own_step(two_ranks):
    def scenario(rig):
        (model := Impatient()).frequency = 3
        (trainer := local(rig, 16, max_epochs=1)).fit(model, rig.loader(samples(120), 4))
        return trainer.optimizers[0].param_groups[0]["lr"], trainer.lr_scheduler_configs[0].scheduler.best

    assert two_ranks.run(scenario) == [(0.1, -14)] * 2


def test_values_are_whole_after_a_rank_has_skipped_a_step_and_a_hook_has_ended_the_epoch(two_ranks):
    class Skipping(Net):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 11 else None

        def training_step(self, batch, batch_idx):
            if (self.global_rank, batch_idx) == (1, 0):
                return None
            self.log("index", batch[2].float().mean())
            return self.loss(batch)

    def scenario(rig):
        trainer = local(rig, 8, max_epochs=1, logger=Recorder(), log_every_n_steps=1)
        trainer.fit(Skipping(), rig.loader(samples(160), 4))
        return trainer.logger.values["index"][1:], trainer.callback_metrics["index"]

    two_ranks.match_reference(scenario)


def test_a_checkpoint_on_one_rank_alone_is_an_error_and_not_a_hang(two_ranks):
    class Saving(Net):
        def on_train_batch_end(self, *_):
            if (self.global_rank, self.global_step) == (0, 11):
                self.trainer.save_checkpoint("never.ckpt")

    two_ranks.refuse(lambda rig: local(rig, 8).fit(Saving(), rig.loader(samples(160), 4)), "out of step")


class Searching(Net):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (Manual, {}, "optimization is manual"),
        (Searching, {}, "as LBFGS and SAM do"),
        (Gathering, {}, "the step calls a collective"),
        (Impatient, {}, "ReduceLROnPlateau"),
        (lambda: Net(nn.BatchNorm1d(8)), {"sync_batchnorm": True}, "synchronised BatchNorm"),
        (Net, {"use_distributed_sampler": False}, "each rank reads its own data"),
    ],
)
def test_a_step_that_needs_the_other_ranks_is_refused(two_ranks, make, options, cause):
    two_ranks.refuse(
        lambda rig: local(rig, **options).fit(make(), rig.loader(samples(32), 4)), "local_steps cannot be used", cause
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"local_steps": 8, "sharding": "optimizer"}, "because sharding='optimizer'"),
        ({"local_steps": "auto", "compression": "powersgd"}, "because compression='powersgd'"),
        *(({"local_steps": each}, "must be a whole number") for each in (0, -1, 2.5, "8", True, None, [4])),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        HeteroStrategy(**settings)


@given(st.lists(st.lists(st.integers(0, 9), max_size=3), min_size=1, max_size=8))
def test_the_fragments_hold_each_element_once_and_are_equal_to_within_a_row(shapes):
    names = {torch.zeros(shape): str(number) for number, shape in enumerate(shapes)}
    sizes = Counter()
    for part in outer.split_into_fragments(names):
        part.weights.add_(1)
        sizes[part.fragment] += part.weights.numel()
    assert all((each == 1).all() for each in names)
    row = max(each.numel() // (len(each) if each.ndim and len(each) else 1) for each in names)
    assert all(abs(sizes[n] - sizes.total() / rounds.FRAGMENTS) <= row for n in range(rounds.FRAGMENTS))
