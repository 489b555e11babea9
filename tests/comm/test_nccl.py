"""Several GPUs, on the stand-in for NCCL. `test_ray.py` and `test_nodes.py` have them on several machines."""

import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_hetero import HeteroStrategy
from lightning_hetero.comm.link_timing import time_links
from lightning_hetero.comm.world import World
from lightning_hetero.remote.driver import session
from support import nccl
from support.absences import scripted
from support.faults import Fault, Faults
from support.models import Net, fitted, samples
from support.processes import ROOT, STARTUP, Program
from support.rig import Rig


@pytest.fixture(autouse=True)
def log(tmp_path):
    yield (path := tmp_path / "breaches")
    assert nccl.breaches(path) == set()


def on(rig, devices, shares, sharding="auto", local_steps=1, **options):
    if rig.reference:
        return rig.trainer(**options)
    strategy = HeteroStrategy(shares=shares, sharding=sharding, local_steps=local_steps, timeout=60)
    strategy.parallel_devices = devices
    return rig.trainer(shares, strategy=strategy, accelerator="cpu", **options)


def with_nccl(scenario, log):
    def wrapped(rig):
        if rig.reference:
            return scenario(rig)
        # The shared ranks forbid Gloo, which on one machine carries the exchanges beside NCCL.
        gloo = mock.patch.object(dist.distributed_c10d, "ProcessGroupGloo", dist.ProcessGroupGloo)
        with gloo, nccl.installed(log) as process:
            result = scenario(rig)
            assert process.interface in ("=lo", None), "NCCL listens to the network on one machine"
            return result

    return wrapped


@pytest.mark.parametrize(
    ("devices", "shown"),
    [(nccl.gpus(3), "over nccl"), ([torch.device("cpu"), *nccl.gpus(2)], "over gloo; ranks 1, 2 sum among themselves")],
    ids=["three GPUs", "two GPUs and a CPU"],
)
def test_training_matches_the_reference_and_starts_its_sums_inside_backward(three_ranks, log, devices, shown):
    def scenario(rig):
        inside, start = [], World.start_sum

        def note(world, tensor):
            inside.append(torch._C._current_graph_task_id() != -1)
            return start(world, tensor)

        with mock.patch.object(World, "start_sum", note):
            final = fitted(on(rig, devices, [1, 5, 2]), Net(), rig.loader(samples(48), 4))
        assert rig.reference or inside[-1]
        return final

    three_ranks.match_reference(with_nccl(scenario, log))
    assert shown in three_ranks.output


@pytest.mark.parametrize(
    ("devices", "absent"), [(nccl.gpus(3), 0), ([*nccl.gpus(2), torch.device("cpu")], 2)], ids=["a GPU", "the CPU"]
)
def test_the_others_go_on_over_nccl_while_a_rank_sits_out(three_ranks, log, devices, absent):
    def scenario(rig):
        with scripted(lambda step: {absent} if 2 <= step < 7 else set()):
            return fitted(on(rig, devices, None, reviews=True), Net(), rig.loader(samples(60), 4, True))

    three_ranks.match_reference(with_nccl(scenario, log))
    assert "going on with a global batch of 12, over nccl" in three_ranks.output


@pytest.mark.parametrize("devices", [nccl.gpus(3), [torch.device("cpu"), *nccl.gpus(2)]], ids=["GPUs", "and a CPU"])
def test_a_sharded_optimizer_and_its_checkpoint(three_ranks, log, devices):
    def scenario(rig):
        trainer = on(rig, devices, [1, 5, 2], "optimizer", gradient_clip_val=0.2, enable_checkpointing=True)
        final = fitted(trainer, Net(), rig.loader(samples(48), 4))
        return final, torch.load(trainer.checkpoint_callback.best_model_path)["optimizer_states"][0]["state"]

    three_ranks.match_reference(with_nccl(scenario, log))
    assert "optimizer state" in three_ranks.output


@pytest.mark.parametrize("devices", [nccl.gpus(3), [torch.device("cpu"), *nccl.gpus(2)]], ids=["GPUs", "and a CPU"])
def test_local_steps_give_the_weights_that_they_give_on_cpus(three_ranks, log, devices):
    def train(rig, trainer):
        return fitted(trainer, Net(), rig.loader(samples(120), 8, True))

    found = three_ranks.run(with_nccl(lambda rig: train(rig, on(rig, devices, [1, 5, 2], local_steps=4)), log))
    assert "nccl" in three_ranks.output or "sum among themselves" in three_ranks.output
    assert "once in 4 steps" in three_ranks.output
    expected = three_ranks.run(lambda rig: train(rig, rig.trainer([1, 5, 2], hetero={"local_steps": 4})))
    torch.testing.assert_close(found, expected)


def test_a_subgroup_leaves_no_rank_waiting(three_ranks, log):
    class Probing(Net):
        def on_train_start(self):
            self.links = time_links(self.trainer.strategy.run.world, [0, 1, 2], 1024)
            dist.new_group([0, 1], backend="gloo")

    def scenario(rig):
        on(rig, nccl.gpus(3), None, max_steps=1).fit(model := Probing(), rig.loader(samples(12), 4))
        return sorted(model.links)

    assert three_ranks.run(with_nccl(scenario, log)) == [[0, 1, 2]] * 3


def test_a_rank_with_a_borrowed_batch_keeps_the_order_of_a_backward_that_has_collectives(three_ranks, log):
    class Wide(Net):
        """Its last layer fills a bucket before backward comes to BatchNorm."""

        def __init__(self):
            super().__init__(nn.BatchNorm1d(8), nn.Linear(8, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 8))

    def scenario(rig):
        trainer = on(rig, nccl.gpus(3), [0, 1, 1], sync_batchnorm=not rig.reference, max_epochs=1)
        return fitted(trainer, Wide(), rig.loader(samples(36), 4))

    three_ranks.match_reference(with_nccl(scenario, log), tolerance=1e-4)


def test_gpu_workers_are_lost_and_replaced(tmp_path, log, monkeypatch):
    def scenario(rig):
        faults = Faults(tmp_path, Fault("reduction", 1, 2), whole_again={4: 3})
        final = fitted(on(rig, nccl.gpus(3), [1, 2, 1], callbacks=faults), Net(), rig.loader(samples(96), 4, True))
        assert rig.reference or (faults.fired(), min(faults.sizes), faults.sizes[-1]) == ([True], 2, 3)
        return final

    expected = Rig(3, tmp_path, reference=True).play(scenario)
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    monkeypatch.setenv("STANDIN_NCCL", str(log))
    monkeypatch.syspath_prepend(STARTUP)
    try:
        torch.testing.assert_close(Rig(3, tmp_path).play(scenario), expected)
    finally:
        session.close()


DIES_IN_A_SUM = f"""
import os, signal, sys, time
sys.path.insert(0, {str(ROOT / "tests")!r})
import lightning as L, torch
from lightning_hetero import HeteroStrategy
from support import nccl
from support.models import Net, samples

def die():
    time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGKILL)

class Doomed(Net):
    def on_train_batch_start(self, *_):
        if (self.global_step, self.global_rank) == (3, 1):
            nccl.process.before_transfer = die

torch.manual_seed(0)
(strategy := HeteroStrategy()).parallel_devices = nccl.gpus(2)
trainer = L.Trainer(strategy=strategy, accelerator="cpu", devices=2, logger=False, enable_progress_bar=False)
trainer.fit(Doomed(), torch.utils.data.DataLoader(samples(800), 4))
"""


def test_the_garbage_of_a_broken_sum_never_reaches_the_checkpoint(tmp_path, log):
    (script := tmp_path / "train.py").write_text(DIES_IN_A_SUM)
    with Program(sys.executable, script, cwd=tmp_path, env={"STANDIN_NCCL": str(log)}) as program:
        assert program.finish(90) == 1, program.output
        assert "over nccl" in program.output
        assert "rank 1 was killed by SIGKILL" in program.output
    reference = Rig(2, tmp_path, reference=True)
    expected = reference.play(lambda rig: fitted(rig.trainer(max_steps=3), Net(), rig.loader(samples(800), 4)))
    torch.testing.assert_close(
        dict(torch.load(tmp_path / "checkpoints/interrupted.ckpt")["state_dict"]), dict(expected)
    )
