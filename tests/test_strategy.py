import gc
import time
from datetime import timedelta

import psutil
import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from lightning.pytorch.loops import fit_loop
from lightning.pytorch.trainer import call
from torch import nn
from torch.utils.data import default_collate

from lightning_hetero import HeteroStrategy
from lightning_hetero import pytorch_lightning as legacy
from support.models import Net, Recorder, SlowSecondRank, Spawning, fitted, mlp, samples
from support.processes import run_python
from support.rig import Rig


def test_the_split_moves_towards_the_faster_rank(two_ranks):
    def scenario(rig):
        logger = Recorder()
        trainer = rig.trainer("measured", logger=logger, log_every_n_steps=10, max_epochs=1)
        trainer.fit(SlowSecondRank(), rig.loader(samples(32 * 80), 16))
        return trainer.strategy.plan.batch_sizes, logger.all

    (sizes, logged), (other, _) = two_ranks.run(scenario)
    assert sizes == other
    assert sizes[0] > 2 * sizes[1]
    assert logged["hetero/rank0/batch_size"][-1][1] > 16
    assert logged["hetero/rank0/samples_per_second"][-1][1] > logged["hetero/rank1/samples_per_second"][-1][1]
    assert 0 <= logged["hetero/rank1/waiting_fraction"][-1][1] < 1
    assert two_ranks.output.count("starting with a global batch of 32") == 1
    assert two_ranks.output.count("the split has settled") == 1


def test_evaluation_is_balanced_by_its_own_timings(two_ranks):
    class Unequal(Net):
        def test_step(self, batch):
            time.sleep(len(batch[0]) * (0.005, 0.001)[self.global_rank])

    def scenario(rig):
        (trainer := rig.trainer("measured")).test(Unequal(), rig.loader(samples(32 * 30), 16), verbose=False)
        return trainer.strategy.plan.batch_sizes

    sizes, _ = two_ranks.run(scenario)
    assert sizes[1] > 2 * sizes[0]


def test_one_rank(tmp_path):
    def scenario(rig):
        return fitted(rig.trainer(accumulate_grad_batches=2), Net(nn.BatchNorm1d(8)), rig.loader(samples(30), 4, True))

    torch.testing.assert_close(Rig(1, tmp_path).play(scenario), Rig(1, tmp_path, reference=True).play(scenario))


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_one_cuda_rank_over_nccl(tmp_path, precision):
    class Checking(Net):
        def on_train_start(self):
            backends.append(torch.distributed.is_initialized() and torch.distributed.get_backend())

    def scenario(rig):
        return fitted(rig.trainer(precision=precision), Checking(), rig.loader(samples(30), 4, True, pin_memory=True))

    backends = []
    results = [Rig(1, tmp_path, reference, "cuda").play(scenario) for reference in (False, True)]
    assert backends == ["nccl", False]
    torch.testing.assert_close(*results)


def test_teardown_twice_and_fit_again(ranks):
    def scenario(rig):
        model, trainer, loader = Net(), rig.trainer(), rig.loader(samples(29), 4, shuffle=True)
        trainer.fit(model, loader)
        trainer.strategy.teardown()
        trainer.strategy.teardown()
        trainer.fit_loop.max_epochs = 4
        return fitted(trainer, model, loader), trainer.global_step

    ranks.match_reference(scenario)


def test_a_run_leaves_nothing_patched_or_open(two_ranks):
    def scenario(rig):

        def state():
            owners = (call, fit_loop, torchmetrics.Metric, nn.functional, nn.SyncBatchNorm)
            return [dict(vars(owner)) for owner in owners], psutil.Process().num_fds()

        def train():
            model = Net(nn.BatchNorm1d(8))
            rig.trainer("idle first", sync_batchnorm=True).fit(model, rig.loader(samples(16), 4))
            assert not any(parameter._post_accumulate_grad_hooks for parameter in model.parameters())
            gc.collect()

        train()
        patched, files = state()
        for _ in range(3):
            train()
        assert state()[0] == patched
        assert state()[1] <= files
        assert "lightning_hetero" not in call._call_callback_hooks.__module__

    two_ranks.run(scenario)


def test_a_running_trainer_can_be_pickled_for_spawned_workers(two_ranks):
    two_ranks.match_reference(lambda rig: fitted(rig.trainer(max_epochs=1), Net(), Spawning(rig)))


def test_pytorch_lightning(ranks):
    class Legacy(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = mlp()

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def scenario(rig):
        strategy = legacy.HeteroStrategy(shares=[5, 1, 0][: rig.size], process_group_backend=rig.backend)
        trainer = rig.trainer(package=pl, **{} if rig.reference else {"strategy": strategy})
        final = fitted(trainer, Legacy(), rig.loader(samples(29), 4, shuffle=True), rig.loader(samples(9), 4))
        return final, trainer.callback_metrics["loss"].cpu()

    ranks.match_reference(scenario)


@pytest.mark.parametrize(
    "imports", ["lightning_hetero, pytorch_lightning, lightning", "pytorch_lightning, lightning, lightning_hetero"]
)
def test_the_name_works_under_both_packages_in_either_import_order(tmp_path, imports):
    program = f"""
import sys, {imports}
for package in (lightning, pytorch_lightning):
    print(type(package.Trainer(strategy="hetero", accelerator="cpu", logger=False).strategy).__module__)
assert "ray" not in sys.modules
"""
    output = run_python("-c", program, cwd=tmp_path)
    assert "lightning_hetero.lightning.strategy\n" in output
    assert "lightning_hetero.pytorch_lightning\n" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shares": [1, -1]}, "none negative"),
        ({"shares": [1, float("nan")]}, "none negative"),
        ({"shares": "3,1"}, "list of numbers"),
        ({"shares": 3}, "list of numbers"),
        ({"shares": [0, 0]}, "at least one positive"),
        ({"shares": []}, "at least one positive"),
        ({"global_batch_size": 0}, "1 or more"),
        ({"global_batch_size": 2.5}, "whole number"),
        ({"max_batch_size": 0}, "1 or more"),
        ({"max_batch_size": "8"}, "whole number"),
        ({"max_batch_size": [8, 2.5]}, "whole number"),
        ({"timeout": "30"}, "timedelta"),
        ({"timeout": timedelta(0)}, "positive"),
        ({"loss_reduction": "average"}, "'mean', 'sum'"),
        ({"stream": "split"}, "'shared', 'sharded'"),
        ({"process_group_backend": "mpi"}, "'gloo', 'nccl'"),
    ],
    ids=str,
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        HeteroStrategy(**arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shares": [1, 2, 3]}, "3 shares for 2 rank"),
        ({"max_batch_size": [1]}, "1 numbers for 2 rank"),
        ({"process_group_backend": "nccl"}, "CUDA"),
    ],
)
def test_settings_that_do_not_fit_the_ranks_are_refused(tmp_path, arguments, message):
    rig = Rig(2, tmp_path)
    with pytest.raises(ValueError, match=message):
        rig.trainer("measured", hetero=arguments).fit(Net(), rig.loader(samples(8), 2))


def test_settings_that_differ_between_ranks_are_refused(two_ranks):
    two_ranks.refuse(
        lambda rig: rig.trainer([1, 1 + rig.rank]).fit(Net(), rig.loader(samples(8), 2)),
        "shares is (1.0, 1.0) on rank 0",
    )


@pytest.mark.parametrize(
    ("make_layer", "phrase"),
    [
        (lambda rank: nn.PReLU(8 if rank else 1), "layers.1.weight, torch.float32 of shape (1,), rank 1 has"),
        (lambda rank: nn.Linear(8, 8, bias=not rank), "models differ"),
        (lambda rank: nn.LazyLinear(8), "Run one batch through the model"),
    ],
)
def test_models_that_cannot_be_made_equal_are_refused(ranks, make_layer, phrase):
    ranks.refuse(lambda rig: rig.trainer().fit(Net(make_layer(rig.rank)), rig.loader(samples(8), 2)), phrase)


def test_a_forked_worker_survives_the_garbage_of_an_earlier_fit(two_ranks):
    def collecting(items):
        gc.collect()
        return default_collate(items)

    def scenario(rig):
        gc.disable()
        try:
            rig.trainer().fit(Net(), rig.loader(samples(16), 4))
            return fitted(rig.trainer(), Net(), rig.loader(samples(16), 4, num_workers=1, collate_fn=collecting))
        finally:
            gc.enable()

    torch.testing.assert_close(*two_ranks.run(scenario))


def test_one_rank_takes_a_sparse_buffer_and_names_a_lazy_layer(tmp_path):
    def scenario(rig):
        (model := Net()).register_buffer("edges", torch.eye(3).to_sparse())
        return fitted(rig.trainer(), model, rig.loader(samples(8), 4))

    torch.testing.assert_close(Rig(1, tmp_path).play(scenario), Rig(1, tmp_path, reference=True).play(scenario))
    with pytest.raises(ValueError, match="Run one batch through the model"):
        Rig(1, tmp_path).play(lambda rig: fitted(rig.trainer(), Net(nn.LazyLinear(8)), rig.loader(samples(8), 4)))
