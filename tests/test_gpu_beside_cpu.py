"""How a GPU rank and a CPU rank share samples, cores and precision. `test_sitting_out.py` has a CPU that leaves."""

import os
import time
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_hetero.devices import threads
from lightning_hetero.parallel.buffers import BufferSync
from support.models import Net, fitted, samples


class Counted(Net):
    plans = ()

    def on_train_batch_start(self, *_):
        self.plans += (getattr(self.trainer.strategy, "plan", None),)


@pytest.mark.parametrize("devices", ["auto", -1])
def test_a_cpu_that_we_add_leaves_the_gpus_own_training_as_it_was(mixed, devices):
    def scenario(rig):
        rig.size = 1
        return fitted(rig.trainer([3, 1], devices=devices), Net(), rig.loader(samples(41), 8, True))

    mixed.match_reference(scenario)
    assert "global batch of 8" in mixed.output


def test_a_limit_on_ready_made_batches_does_not_count_the_added_cpu(mixed):
    class Predicting(Net):
        def predict_step(self, batch):
            return self(batch[0])

    def scenario(rig):
        batches = torch.utils.data.DataLoader(list(torch.utils.data.DataLoader(samples(32), 4)), batch_size=None)
        return rig.trainer("equal", devices="auto", limit_predict_batches=2).predict(Predicting(), batches)

    assert len(mixed.match_reference(scenario)) == 2


def test_an_added_cpu_that_reads_its_own_data_is_named(mixed):
    def scenario(rig):
        trainer = rig.trainer("measured", devices="auto", use_distributed_sampler=False, max_steps=1)
        trainer.fit(Net(), rig.loader(samples(8, rig.rank), 4))

    mixed.run(scenario)
    assert mixed.output.count("has added cannot sit out") == 1


@pytest.mark.parametrize(("accumulation", "start"), [(1, [(30, 2)] * 3 + [(32, 0)]), (2, [(64, 0)] * 4)])
def test_the_cpu_starts_on_the_least_share_however_far_the_loader_fetches_ahead(mixed, accumulation, start):
    def scenario(rig):
        trainer = rig.trainer("measured", max_epochs=1, accumulate_grad_batches=accumulation)
        final = fitted(trainer, model := Counted(), rig.loader(samples(256), 16, num_workers=1, prefetch_factor=8))
        assert rig.reference or [each.batch_sizes for each in model.plans[:4]] == start
        return final

    mixed.match_reference(scenario)


def test_a_gpu_that_is_100_times_faster_is_given_nearly_everything_from_the_first_step(on_standin):
    class Unequal(Counted):
        def training_step(self, batch):
            from support import standin

            if self.trainer.world_size > 1:
                standin.spend(self.device, len(batch[0]) * (0.04 if self.device.type == "cpu" else 0.0004))
            return self.loss(batch)

    def scenario(rig):
        rig.size, model = 1, Unequal()
        final = fitted(rig.trainer("measured", devices="auto", max_steps=12), model, rig.loader(samples(768), 64))
        assert rig.reference or max(each.batch_sizes[1] for each in model.plans) <= 8
        return final

    on_standin.match_reference(scenario)


def test_a_gpu_that_cannot_run_micro_batches_starts_on_its_own_batch_and_its_cap_is_reported(mixed):
    class Gathering(Net):
        def training_step(self, batch):
            self.all_gather(batch[2])
            time.sleep(0.015 * len(batch[0]) * self.global_rank)
            return self.loss(batch)

        def on_train_batch_end(self, *_):
            self.seen.append(self.trainer.strategy.plan.batch_sizes)
            # On a busy machine, the gain takes longer to stand out from the noise.
            self.trainer.should_stop = self.seen[-5:] == [(18, 14)] * 5

    def scenario(rig):
        trainer = rig.trainer("measured", max_steps=120, hetero={"max_batch_size": [18, None]})
        trainer.fit(model := Gathering(), rig.loader(samples(640), 16))
        return model.seen[0], model.seen[-1]

    assert mixed.run(scenario) == [((16, 16), (18, 14))] * 2
    said = "rank 0 has time for more than its 18 samples, but its memory or max_batch_size allows no more, and steps"
    assert mixed.output.count(said) == 1


@pytest.mark.parametrize(("chosen_by_user", "expected"), [(False, [2, 10]), (True, [1, 1])])
def test_the_cpu_leaves_a_core_for_each_of_the_gpus_loader_workers(mixed, chosen_by_user, expected):
    def scenario(rig):
        before = torch.get_num_threads()
        torch.set_num_threads(1)
        os.environ.update(threads.variables(3 if chosen_by_user else 1))
        with mock.patch.object(threads, "usable_cores", return_value=13):
            rig.trainer("equal", max_steps=1).fit(Net(), rig.loader(samples(8), 4, num_workers=1))
        found = torch.get_num_threads()
        torch.set_num_threads(before)
        return found

    assert mixed.run(scenario) == expected


def test_16_mixed_holds_on_a_machine_where_lightning_has_replaced_it(mixed):
    def scenario(rig):
        # As on a second machine that has no GPU, where accelerator="auto" becomes "cpu".
        own = {"accelerator": "cpu", "devices": 2} if rig.rank else {}
        trainer = rig.trainer("equal", precision="16-mixed", max_steps=2, **own)
        before = trainer.precision
        trainer.fit(Net(), rig.loader(samples(16), 4))
        return before, trainer.precision, trainer.scaler.get_scale()

    assert mixed.run(scenario) == [("16-mixed", "16-mixed", 65536), ("bf16-mixed", "16-mixed", 65536)]


def test_a_float64_batch_from_numpy_trains_on_every_device(mixed):
    class Casting(Net):
        def training_step(self, batch):
            return self.loss([batch[0].float(), batch[1]])

    def scenario(rig):
        features, labels, _ = samples(24).tensors
        rows = list(zip(features.numpy().astype(np.float64), labels, strict=True))
        return fitted(rig.trainer("lopsided"), Casting(), rig.loader(rows, 4))

    mixed.match_reference(scenario)
    was_told = "has no float64, so its batches get float32" in mixed.output
    assert was_told == (mixed.flavour == "mps")


def test_combining_running_statistics_takes_no_kernel_for_each_layer():
    class Kernels(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += not function.is_view
            return function(*args, **kwargs or {})

    def kernels(layers):
        world = mock.Mock(size=2, device=torch.device("cpu"))
        buffers = BufferSync(world, nn.Sequential(*(nn.BatchNorm2d(4) for _ in range(layers))), synchronised=False)
        with Kernels() as counted:
            buffers.before_step()
            buffers.finish([buffers.start(8)], [8])
        return counted.count

    assert kernels(53) == kernels(2) < 40
