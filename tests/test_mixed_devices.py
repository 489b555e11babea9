"""A GPU rank beside a CPU rank: on the stand-in as MPS and as CUDA, and on those two where they are present."""

import gc
import time
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import DeviceStatsMonitor
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC

from lightning_hetero.devices import device_for
from lightning_hetero.devices.cpu import Cpu
from support.models import CLASSES, FEATURES, Net, Recorder, fitted, samples, weights


class Placed(Net):
    def on_train_start(self):
        wanted = self.trainer.strategy.root_device.type
        assert {each.device.type for each in self.parameters()} == {wanted}
        assert (wanted == "cpu") == (self.global_rank == self.trainer.world_size - 1)


@pytest.mark.parametrize("split", ["moving", "idle first"])
def test_training_matches_the_reference(mixed, split):
    def scenario(rig):
        trainer = rig.trainer(split, accumulate_grad_batches=2, gradient_clip_val=0.5)
        return fitted(trainer, Placed(), rig.loader(samples(41), 4, shuffle=True))

    mixed.match_reference(scenario)
    assert f"over {mixed.backend}" in mixed.output


@pytest.mark.parametrize("compression", [None, "bf16"])
def test_local_steps_give_what_they_give_on_cpus(mixed, two_ranks, compression):
    def scenario(rig):
        trainer = rig.trainer("lopsided", hetero={"local_steps": 5, "compression": compression})
        return fitted(trainer, Net(nn.BatchNorm1d(8)), rig.loader(samples(64 * 6), 32))

    first, second = mixed.run(scenario)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, two_ranks.run(scenario)[0], rtol=0, atol=5e-3 if compression else 1e-4)


@pytest.mark.parametrize("synchronised", [True, False])
def test_batch_normalisation(mixed, synchronised):
    def scenario(rig):
        trainer = rig.trainer("lopsided", sync_batchnorm=synchronised and not rig.reference, max_epochs=1)
        final = fitted(trainer, Net(nn.BatchNorm1d(8)), rig.loader(samples(24 if synchronised else 8), 4))
        return final if synchronised else final["layers.1.running_mean"]

    mixed.match_reference(scenario)


def test_evaluation_metrics_and_predictions(mixed):
    class Scored(Net):
        def __init__(self):
            super().__init__()
            self.accuracy, self.auroc = MulticlassAccuracy(CLASSES), MulticlassAUROC(CLASSES)

        def validation_step(self, batch):
            for name in ("accuracy", "auroc"):
                getattr(self, name).update(self(batch[0]).softmax(1), batch[1])
                self.log(name, getattr(self, name))
            self.log("loss", self.loss(batch), sync_dist=True)
            self.log("gathered", self.all_gather(batch[0]).sum())
            if self.device.type == "cpu":
                self.log("double", torch.tensor(0.5, dtype=torch.float64))

        def predict_step(self, batch):
            return self(batch[0])

    def scenario(rig):
        model, trainer, loader = Scored(), rig.trainer("lopsided"), rig.loader(samples(25), 4)
        return trainer.validate(model, loader, verbose=False), torch.cat(trainer.predict(model, loader))

    mixed.match_reference(scenario)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-mixed", torch.bfloat16), ("16-mixed", torch.float16)])
@pytest.mark.parametrize("cpu_has_bf16", [False, True])
def test_each_rank_autocasts_to_what_suits_it(mixed, precision, dtype, cpu_has_bf16):
    class Watched(Net):
        def training_step(self, batch):
            self.computed_in = (output := self(batch[0])).dtype
            assert self.trainer.world_size == 1 or self.all_gather(output).flatten(0, 1).shape == (8, CLASSES)
            return nn.functional.cross_entropy(output.float(), batch[1])

    def scenario(rig):
        with mock.patch.object(Cpu, "is_fast_in", lambda _, dtype: cpu_has_bf16 and dtype == torch.bfloat16):
            trainer = rig.trainer("lopsided", precision=None if rig.reference else precision, max_epochs=1)
            if trainer.scaler is not None:
                trainer.precision_plugin.scaler = torch.amp.GradScaler("cpu", init_scale=1024)
            return fitted(trainer, model := Watched(), rig.loader(samples(32), 4)), model.computed_in

    (first, on_gpu), (second, on_cpu) = mixed.run(scenario)
    assert (on_gpu, on_cpu) == (dtype, torch.bfloat16 if cpu_has_bf16 else torch.float32)
    rows = [line.split()[3] for line in mixed.output.splitlines() if line.startswith("     ")]
    assert rows == [precision, "bf16-mixed" if cpu_has_bf16 else "32-true"]
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, mixed.reference(scenario)[0], rtol=0, atol=1e-2)


@pytest.mark.parametrize("overflowing", [0, 1])
def test_an_overflow_on_one_rank_skips_the_step_on_all(mixed, overflowing):
    class Overflowing(Net):
        def training_step(self, batch, batch_idx):
            huge = batch_idx == 1 and self.global_rank == overflowing
            return nn.functional.cross_entropy(self(batch[0]).float(), batch[1]) * (1e38 if huge else 1e-3)

        def on_train_batch_end(self, *_):
            self.seen.append((float(self.layers[0].bias.sum()), self.trainer.scaler.get_scale()))

    def scenario(rig):
        rig.trainer("equal", precision="16-mixed", max_steps=3).fit(model := Overflowing(), rig.loader(samples(32), 4))
        return model.seen

    for steps in mixed.run(scenario):
        sums, scales = zip(*steps, strict=True)
        assert scales == (65536, 32768, 32768)
        assert sums[0] == sums[1] != sums[2]


def test_resuming_onto_other_kinds_of_device_and_back(mixed):
    def scenario(rig):
        loader, path = rig.loader(samples(40), 4, shuffle=True), None
        if rig.reference:
            return fitted(rig.trainer(max_steps=9), Net(), loader)
        for steps, devices in [(3, rig.devices), (7, rig.devices[::-1]), (9, rig.devices)]:
            (trainer := rig.trainer(max_steps=steps, devices=devices)).fit(model := Net(), loader, ckpt_path=path)
            trainer.save_checkpoint(path := rig.folder / f"{steps}.ckpt")
        return weights(model)

    mixed.match_reference(scenario)


def test_the_devices_own_generator_and_the_loss_scale_resume(mixed):
    def scenario(rig):
        def train(steps, path=None):
            torch.manual_seed(5 if path else 0)
            trainer = rig.trainer("lopsided", max_steps=steps, precision="16-mixed")
            trainer.fit(model := Scaled(nn.Dropout(0.5)), rig.loader(samples(40), 4), ckpt_path=path)
            trainer.save_checkpoint(rig.folder / f"{steps}.ckpt")
            return weights(model), trainer.scaler.get_scale()

        train(3)
        unbroken = train(6)
        torch.testing.assert_close(train(6, rig.folder / "3.ckpt"), unbroken, rtol=0, atol=0)
        assert unbroken[1] < 65536

    class Scaled(Net):
        def training_step(self, batch, batch_idx):
            return nn.functional.cross_entropy(self(batch[0]).float(), batch[1]) * (0.1 if batch_idx else 1e38)

    mixed.run(scenario)


def test_micro_batches_on_the_gpu_alone(mixed):
    def scenario(rig):
        return fitted(rig.trainer([7, 1], hetero={"max_batch_size": [3, None]}), Net(), rig.loader(samples(37), 8))

    mixed.match_reference(scenario)


@pytest.mark.parametrize(("when", "activations"), [("forward", 1.7), ("backward", 2.7)])
def test_a_gpu_whose_memory_runs_out_falls_back_to_micro_batches(on_standin, when, activations):
    def scenario(rig):
        class Wide(Net):
            def training_step(self, batch):
                loss = self.loss(batch)
                # A list that the module held would be rolled back with a failed pass.
                note(len(batch[0]))
                return loss

        note = (sizes := []).append
        (model := Wide()).layers = nn.Sequential(nn.Linear(FEATURES, 256), nn.Tanh(), nn.Linear(256, CLASSES))
        if not rig.reference:
            gc.collect()
            # Forward holds two activations of 512 samples at once, and backward three.
            torch.standin.capacity = torch.standin.memory_allocated() + int(activations * 512 * 256 * 4)
        final = fitted(rig.trainer("equal", max_epochs=1), model, rig.loader(samples(3072), 512, pin_memory=True))
        assert rig.reference or rig.rank or (512 in sizes) == (when == "backward")
        return final

    on_standin.match_reference(scenario)
    assert "rank 0 (standin:0) ran out of memory on 512 samples" in on_standin.output


def test_device_statistics_are_logged(mixed):
    def scenario(rig):
        trainer = rig.trainer(callbacks=DeviceStatsMonitor(), logger=(logger := Recorder()), log_every_n_steps=1)
        trainer.fit(Net(), rig.loader(samples(8), 4))
        trainer.accelerator.teardown()
        return " ".join(logger.values)

    on_gpu, on_cpu = mixed.run(scenario)
    assert "allocated" in on_gpu
    assert "cpu_percent" in on_cpu


def test_prepare_data_ends_before_the_other_rank_reads(mixed):
    class Preparing(Net):
        def prepare_data(self):
            (self.folder / "data").write_text("ready")

        def setup(self, stage):
            assert (self.folder / "data").read_text() == "ready"

    def scenario(rig):
        (model := Preparing()).folder = rig.folder
        rig.trainer(max_steps=1).fit(model, rig.loader(samples(8), 4))

    mixed.run(scenario)


@pytest.mark.parametrize("what", ["precision='64-true'", "table"])
def test_float64_is_refused_by_name(mixed, what):
    if mixed.flavour == "cuda":
        pytest.skip("CUDA has float64")

    def scenario(rig):
        (model := Net()).register_buffer("table", torch.zeros(2, dtype=torch.float64))
        rig.trainer(precision="32-true" if what == "table" else "64-true").fit(model, rig.loader(samples(8), 4))

    mixed.refuse(scenario, f"{what} needs torch.float64", f"rank 0's device, {mixed.kind}:0")


def test_gloo_is_refused_where_it_cannot_work(mixed):
    if mixed.kind == "cuda":
        pytest.skip("Gloo carries CUDA tensors")
    mixed.refuse(
        lambda rig: rig.trainer(hetero={"process_group_backend": "gloo"}).fit(Net(), rig.loader(samples(8), 4)),
        f"rank 0 is on {mixed.kind}:0",
        "'bridge'",
    )


def test_the_plain_strategy_names_the_devices_that_it_leaves_out(mixed):
    def scenario(rig):
        rig.trainer(accelerator="cpu", devices=2, max_steps=1).fit(Net(), rig.loader(samples(8), 4))

    mixed.run(scenario)
    assert mixed.output.count(f"not using {mixed.kind}:0") == 1
    assert "accelerator='hetero'" in mixed.output


@pytest.mark.parametrize("narrow", ["inputs", "weights"])
def test_a_rank_without_fast_16_bit_floats_still_takes_them(mixed, narrow):
    class Narrow(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("latest", torch.zeros(CLASSES))
            if narrow == "weights":
                self.layers[0].requires_grad_(False).bfloat16()

        def training_step(self, batch):
            output = self(batch[0])
            self.latest = output[0].detach()
            self.seen.append(float(self.trainer.strategy.reduce(output.detach().mean())))
            return nn.functional.cross_entropy(output.float(), batch[1])

    def scenario(rig):
        features, *rest = samples(16).tensors
        loader = rig.loader(TensorDataset(features.half() if narrow == "inputs" else features, *rest), 4)
        with mock.patch.object(Cpu, "is_fast_in", return_value=False):
            return fitted(rig.trainer("lopsided", precision="bf16-mixed"), model := Narrow(), loader), model.seen

    (first, means), (second, other_means) = mixed.run(scenario)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert means == pytest.approx(other_means, abs=0.01)


def test_a_scalers_settings_reach_a_rank_on_which_torch_turned_it_off(mixed):
    def scenario(rig):
        with mock.patch.object(torch.cuda, "is_available", return_value=False):
            scaler = torch.amp.GradScaler("cuda" if rig.rank else "cpu", init_scale=1024)
            trainer = rig.trainer(plugins=MixedPrecision("16-mixed", "cuda", scaler), max_steps=2)
        trainer.fit(Net(), rig.loader(samples(16), 4))
        return trainer.scaler.get_scale()

    assert mixed.run(scenario) == [1024, 1024]


def test_a_step_that_cannot_be_split_is_not_planned_past_the_memory_left(mixed):
    class Gathering(Net):
        def training_step(self, batch):
            self.all_gather(batch[2])
            time.sleep(0.015 * len(batch[0]) * self.global_rank)
            self.held = len(batch[0])
            return self.loss(batch)

    def scenario(rig):
        model, gpu = Gathering(), device_for(torch.device(rig.devices[0], 0))
        assert rig.rank or gpu.headroom() > 2
        with mock.patch.object(type(gpu), "headroom", side_effect=lambda: 20.5 / model.held):
            (trainer := rig.trainer("measured", max_steps=20)).fit(model, rig.loader(samples(640), 16))
        return trainer.strategy.plan.batch_sizes

    # Under noise, the last sample may not be worth a new plan.
    assert mixed.run(scenario) in ([(20, 12)] * 2, [(19, 13)] * 2)
