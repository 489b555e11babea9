"""Optimizer sharding on the shared ranks. `test_recovery.py` and `test_failures.py` have it with lost ranks."""

import copy
import pickle
import re
import time
import weakref
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import BackboneFinetuning, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import grad_norm
from torch import nn

from lightning_hetero import HeteroStrategy
from lightning_hetero.comm.world import World
from lightning_hetero.devices.cpu import Cpu
from lightning_hetero.elastic import checkpoints, sharding
from lightning_hetero.parallel.sharding import memory, optimizers, transfer
from lightning_hetero.parallel.sharding.gradients import ShardedGradient
from lightning_hetero.parallel.sharding.state import sharded_states
from support.models import CLASSES, FEATURES, Net, fitted, mlp, samples, weights

SHARDED = {"sharding": "optimizer"}
OPTIMIZERS = {
    "Adadelta": {},
    "Adafactor": {},
    "Adagrad": {"initial_accumulator_value": 0.1, "lr_decay": 0.1},
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "Adamax": {},
    "AdamW": {},
    "ASGD": {"t0": 2},
    "Muon": {},
    "NAdam": {},
    "RAdam": {},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Rprop": {},
    "SGD": {"momentum": 0.9, "nesterov": True},
}


class Watched(Net):
    """It has two groups and a scheduler, and notes how much of the state this rank holds."""

    def __init__(self, name="AdamW", *middle, **settings):
        super().__init__(*middle)
        self.name, self.settings, self.held = name, OPTIMIZERS[name] | settings, None

    def configure_optimizers(self):
        groups = [{"params": [each for each in self.parameters() if each.ndim == 2]}]
        if self.name != "Muon":
            groups.append({"params": [each for each in self.parameters() if each.ndim != 2], "lr": 0.02})
        optimizer = getattr(torch.optim, self.name)(groups, lr=0.01, **self.settings)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]

    def on_train_end(self):
        states = sharded_states(self.trainer.optimizers[0]).values()
        self.held = sum(each.nbytes for state in states for each in state.tensors() if each.ndim) if states else None


def sharded(rig, split="lopsided", hetero=None, **options):
    return rig.trainer(split, hetero=SHARDED | (hetero or {}), **options)


def saved_state(trainer, rig):
    trainer.save_checkpoint(path := rig.folder / "saved.ckpt")
    return [each["state"] for each in torch.load(path)["optimizer_states"]]


def with_memory(*amounts):
    """Gives each rank that many bytes for gradients, state and activations."""
    measure = memory.measure_budget
    return mock.patch.object(
        memory, "measure_budget", lambda world, *args: measure(world, *args)._replace(memory=amounts[world.rank])
    )


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if hasattr(torch.optim, name)])
def test_each_of_torchs_optimizers_gives_the_references_weights_and_state(three_ranks, name):
    def scenario(rig):
        trainer, model = sharded(rig, gradient_clip_val=0.3, max_epochs=1, precision="64-true"), Watched(name)
        final = fitted(trainer, model, rig.loader(samples(70), 4, shuffle=True))
        assert rig.reference or model.held is not None
        return final, saved_state(trainer, rig)

    # Muon computes in bfloat16.
    three_ranks.match_reference(scenario, tolerance=1e-3 if name == "Muon" else 1e-6)


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if hasattr(torch.optim, name)])
def test_the_planned_size_of_a_state_is_its_real_one(name):
    (weight := nn.Parameter(torch.ones(4, 5))).grad = torch.ones(4, 5)
    (optimizer := getattr(torch.optim, name)([weight], lr=0.1, **OPTIMIZERS[name])).step()
    copies = sum(each.shape == weight.shape for each in optimizer.state[weight].values())
    assert optimizers.state_copies(optimizer, 0) == copies
    assert optimizers.measure_speed(optimizer, weight) > 1


def test_the_state_is_divided_by_the_shares_and_the_table_says_how(two_ranks):
    def scenario(rig):
        sharded(rig).fit(model := Watched(), rig.loader(samples(16), 4))
        return model.held

    held = two_ranks.run(scenario)
    assert sum(held) == 2 * sum(each.nbytes for each in mlp().parameters())
    assert held[1] / sum(held) == pytest.approx(0.25, abs=0.04)
    assert re.search(r"waiting +memory +optimizer state\n.* GB +0.0 MB \(7\d%\)\n", two_ranks.output)
    assert "can be resumed only from its last checkpoint" in two_ranks.output


class Awkward(Watched):
    """It has tied, unused, frozen, scalar, empty and channels-last parameters, and one that no optimizer steps."""

    def __init__(self):
        super().__init__("AdamW", nn.Linear(8, 8), nn.Linear(8, 8))
        self.layers[2].weight = self.layers[1].weight
        self.sometimes, self.never = nn.Linear(FEATURES, CLASSES), nn.Linear(2, 2)
        self.layers[0].bias.requires_grad_(False)
        self.temperature, self.empty = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.zeros(0, 3))
        self.kernel = nn.Parameter(torch.randn(6, 2, 2, 2).to(memory_format=torch.channels_last))

    def training_step(self, batch, batch_idx):
        logits = self(batch[0] * self.kernel.square().mean((1, 2, 3))) / self.temperature + self.empty.sum()
        return nn.functional.cross_entropy(logits + (self.sometimes(batch[0]) if batch_idx > 2 else 0), batch[1])


@pytest.mark.parametrize(
    ("options", "hetero"),
    [
        ({"accumulate_grad_batches": 2, "gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}, {}),
        ({"gradient_clip_val": 0.1}, {"max_batch_size": 2}),
    ],
    ids=["accumulation", "micro-batches"],
)
def test_awkward_parameters_under_a_moving_split(ranks, options, hetero):
    def scenario(rig):
        trainer = sharded(rig, "moving", hetero, precision="64-true", **options)
        return fitted(trainer, Awkward(), rig.loader(samples(61), 4, shuffle=True)), saved_state(trainer, rig)

    ranks.match_reference(scenario, tolerance=1e-6)


@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad", "SGD"])
def test_sparse_gradients(two_ranks, name):
    class Table(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(40, CLASSES, sparse=True)

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.table(batch[2]), batch[1])

        def configure_optimizers(self):
            return getattr(torch.optim, name)(self.parameters(), lr=0.1, **{"momentum": 0.9} if name == "SGD" else {})

    two_ranks.match_reference(lambda rig: fitted(sharded(rig), Table(), rig.loader(samples(40), 4, shuffle=True)))


def test_traffic_is_that_of_one_all_reduce_and_a_rank_keeps_no_gradient_that_it_does_not_own(two_ranks):
    class Wide(Watched):
        def __init__(self):
            super().__init__("AdamW", nn.Linear(8, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 8))

    def scenario(rig):
        sent, model, kept = {"start_sum": 0, "start_reduce": 0, "start_broadcast": 0}, Wide(), []

        def counting(name):
            def start(world, tensor, *args, stock=getattr(World, name)):  # noqa: B008
                sent[name] += tensor.nbytes
                return stock(world, tensor, *args)

            return mock.patch.object(World, name, start)

        def step(*args, stock=sharding.OptimizerSharding.before_update):
            assert all(isinstance(each.grad, ShardedGradient) for each in model.parameters())
            kept.append(len(args[0].sync.summed_elsewhere))
            stock(*args)

        with counting("start_sum"), counting("start_reduce"), counting("start_broadcast"):  # noqa: SIM117
            with mock.patch.object(sharding.OptimizerSharding, "before_update", step):
                sharded(rig, [1, 0], max_steps=3).fit(model, rig.loader(samples(40), 4))
        assert all(each.grad is None for each in model.parameters())
        return sent, kept, model.held

    size = sum(each.nbytes for each in Wide().parameters())
    traffic = {"start_sum": 0, "start_reduce": 3 * size, "start_broadcast": 3 * size}
    assert two_ranks.run(scenario) == [(traffic, [0] * 3, 2 * size), (traffic, [10] * 3, 0)]


@pytest.mark.parametrize("hook", ["on_before_optimizer_step", "on_train_batch_end", "on_train_epoch_end"])
def test_hooks_read_whole_gradients(ranks, hook):
    def scenario(rig):
        norms = []
        model = type("Reading", (Watched,), {hook: lambda self, *_: norms.append(grad_norm(self, 2))})()
        return fitted(sharded(rig, gradient_clip_val=0.2), model, rig.loader(samples(24), 4)), norms

    assert ranks.match_reference(scenario)[1]


@pytest.mark.parametrize(
    ("read", "remedy"),
    [
        (lambda model: getattr(model.layers[0].weight, "g" + "rad".lower()).norm(), "define on_before_optimizer_step"),
        (lambda model: model.optimizers().state[model.layers[0].weight]["exp_avg"], "trainer.save_checkpoint"),
        (lambda model: model.optimizers().state_dict(), "trainer.save_checkpoint"),
    ],
    ids=["a gradient, unforeseen", "state", "state_dict"],
)
def test_reading_what_a_rank_lacks_is_an_error(two_ranks, read, remedy):
    class Reading(Watched):
        def on_train_batch_end(self, *_):
            read(self)

    two_ranks.refuse(lambda rig: sharded(rig).fit(Reading(), rig.loader(samples(8), 4)), remedy, "sharding='none'")


@pytest.mark.parametrize("fused", [None, True])
def test_every_rank_skips_the_step_in_which_one_owners_gradient_overflows(two_ranks, fused):
    class Overflowing(Watched):
        def training_step(self, batch):
            with torch.autocast(self.device.type, enabled=False):
                last = self.layers[-1].bias[-1] * (1e36 if self.global_step == 2 else 0.0)
                return self.loss(batch) + last

    def scenario(rig):
        scaler = torch.amp.GradScaler(rig.accelerator, growth_interval=3)
        clipping = {} if fused else {"gradient_clip_val": 0.2}
        trainer = sharded(rig, plugins=MixedPrecision("16-mixed", rig.accelerator, scaler), **clipping)
        final = fitted(trainer, Overflowing(fused=fused), rig.loader(samples(32), 4))
        return final, scaler.get_scale(), saved_state(trainer, rig)

    assert two_ranks.match_reference(scenario)[2][0][0]["step"] == 7


def test_manual_optimization_with_two_optimizers_that_share_a_layer_and_hooks_on_their_steps(ranks):
    seen = []

    class Two(Net):
        def __init__(self):
            super().__init__()
            self.other, self.automatic_optimization = mlp(), False

        def training_step(self, batch):
            first, second = self.optimizers()
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            self.clip_gradients(first, 0.2)
            first.step()
            self.zero_grad()
            self.manual_backward(nn.functional.mse_loss(self.other(batch[0]), self(batch[0])))
            second.step()

        def configure_optimizers(self):
            first = torch.optim.Adam(self.layers.parameters(), 0.01)
            first.register_step_post_hook(lambda *_: seen.append(self.layers[0].weight.detach().cpu() + 0))
            return first, torch.optim.SGD([*self.other.parameters(), *self.layers[0].parameters()], 0.1, 0.9)

    def scenario(rig):
        trainer = sharded(rig)
        return (
            fitted(trainer, Two(), rig.loader(samples(36), 4)),
            seen,
            saved_state(trainer, rig),
        )

    ranks.match_reference(scenario)


class Unfrozen(Watched):
    """A callback adds its backbone to the optimizer, and a hook thaws one bias in the middle of an epoch."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Linear(FEATURES, FEATURES)
        self.layers[0].bias.requires_grad_(False)

    def forward(self, features):
        return self.layers(self.backbone(features))

    def on_train_batch_start(self, *_):
        self.layers[0].bias.requires_grad_(self.global_step >= 2)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.layers.parameters(), 0.01)


def test_unfreezing_and_a_hook_that_resets_the_state(ranks):
    class Reset(L.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 5:
                self.shards = [each.shards for each in sharded_states(trainer.optimizers[0]).values()]
                trainer.optimizers[0].state.clear()

        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 6:
                assert [each.shards for each in sharded_states(trainer.optimizers[0]).values()] == self.shards

    def scenario(rig):
        trainer = sharded(rig, callbacks=[BackboneFinetuning(1), Reset()], max_epochs=3)
        return fitted(trainer, Unfrozen(), rig.loader(samples(16 * rig.size), 4)), saved_state(trainer, rig)

    assert len(ranks.match_reference(scenario)[1][0]) == 6


def test_a_resume_after_unfreezing_loads_only_each_ranks_shards(two_ranks):
    class Measured(Watched):
        def on_train_start(self):
            self.layers[0].requires_grad_(True)

    def scenario(rig):
        sharded(rig, [0, 1], max_epochs=1).fit(model := Measured(), loader := rig.loader(samples(16), 4))
        model.trainer.save_checkpoint(path := rig.folder / "thawed.ckpt")
        (model := Measured()).layers[0].requires_grad_(False)
        unplanned = []

        def replan(self, stock=sharding.OptimizerSharding.replan):
            unplanned.append(self._update.has_unplanned)
            stock(self)

        with mock.patch.object(sharding.OptimizerSharding, "replan", replan):
            final = fitted(sharded(rig, [0, 1]), model, loader, ckpt_path=path)
        assert rig.reference or unplanned == [False]
        return final

    two_ranks.match_reference(scenario)


@pytest.mark.parametrize("mode", ["none", "optimizer"])
def test_layers_that_are_frozen_in_turn_are_planned_for_once_and_an_optimizer_may_be_listed_twice(two_ranks, mode):
    class Alternating(Net):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers()[batch_idx % 2].step()
            self.layers[0].requires_grad_(bool(batch_idx % 2))
            self.layers[-1].requires_grad_(not batch_idx % 2)

        def configure_optimizers(self):
            self.layers[-1].requires_grad_(False)
            return [super().configure_optimizers()] * 2

    def scenario(rig):
        with mock.patch.object(memory, "measure_budget", wraps=memory.measure_budget) as measure:
            final = fitted(sharded(rig, hetero={"sharding": mode}), Alternating(), rig.loader(samples(32), 4))
        assert rig.reference or measure.call_count == 2
        return final

    two_ranks.match_reference(scenario)


def test_a_learning_rate_that_only_rank_0_changes_holds_for_all_shards(ranks):
    class Decaying(Watched):
        def on_train_batch_end(self, *_):
            if self.trainer.is_global_zero:
                self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.5

    ranks.match_reference(lambda rig: fitted(sharded(rig), Decaying(), rig.loader(samples(36), 4)))


def test_weight_averaging_with_batchnorm_gives_what_it_gives_to_whole_replicas(two_ranks):
    def fit(rig, mode):
        torch.manual_seed(0)
        averaging = StochasticWeightAveraging(0.05, swa_epoch_start=1, device=None)
        trainer = sharded(rig, "equal", {"sharding": mode}, callbacks=averaging, max_epochs=3)
        return fitted(trainer, Net(nn.BatchNorm1d(8)), rig.loader(samples(64), 16))

    torch.testing.assert_close(*two_ranks.run(lambda rig: (fit(rig, "optimizer"), fit(rig, "none")))[1])


def test_a_sharded_optimizer_may_be_replaced_by_one_that_cannot_be_sharded(two_ranks):
    class Switching(Net):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                assert self.trainer.world_size == 1 or sharded_states(self.trainer.optimizers[0])
                self.trainer.optimizers = [Normalised(self.parameters(), 0.1)]

    def scenario(rig):
        with with_memory(SIZE, 100 * SIZE):
            return fitted(rig.trainer("lopsided"), Switching(), rig.loader(samples(16), 4))

    two_ranks.match_reference(scenario)


def test_a_state_dict_that_was_collected_on_another_rank_is_not_loaded_as_empty(two_ranks):
    class Restoring(Watched):
        def on_train_epoch_end(self):
            (optimizer,) = self.trainer.optimizers
            optimizer.load_state_dict(self.trainer.strategy.optimizer_state(optimizer))

    def scenario(rig):
        sharded(rig).fit(Restoring(), rig.loader(samples(8), 4))

    two_ranks.refuse(scenario, "only rank 0 collects", "sharding='none'")


def test_state_moves_in_small_chunks_when_the_owners_speeds_change(three_ranks):
    def scenario(rig):
        speeds = [(1, 1, 1), (9, 1, 0), (9, 1.1, 0), (0, 1, 9), (0, 1, 9)]
        held = []

        class Noting(Watched):
            def on_train_batch_end(self, *_):
                self.on_train_end()
                held.append(self.held)

        with (
            mock.patch.object(sharding, "measure_speed", side_effect=[each[rig.rank] for each in speeds]),
            mock.patch.object(sharding, "_REPLAN_STEPS", 1),
            mock.patch.multiple(transfer, _CHUNK_BYTES=50, _BATCH_BYTES=100),
        ):
            final = fitted(sharded(rig, "moving", max_steps=5), Noting(), rig.loader(samples(60), 4))
        if not rig.reference:
            assert held[1] == held[2], "a small gain moves nothing"
            assert [bool(each) for each in held[:4]] == [[1, 1, 1, 0], [1, 1, 1, 1], [1, 0, 0, 1]][rig.rank]
        return final

    three_ranks.match_reference(scenario)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_checkpoint_resumes_in_plain_lightning_and_on_other_ranks_sharded_or_not(
    two_ranks, three_ranks, tmp_path, accumulation
):
    def fit(rig, hetero, path=None, **options):
        hetero = hetero | {"global_batch_size": 12}
        trainer = rig.trainer("lopsided", hetero=hetero, accumulate_grad_batches=accumulation, max_epochs=3, **options)
        with mock.patch.object(checkpoints, "_LARGE", 0):
            return fitted(trainer, Watched(), rig.loader(samples(48), 12 // rig.size), ckpt_path=path)

    def saving(hetero, name):
        def scenario(rig):
            saver = ModelCheckpoint(rig.folder / name, "{epoch}", save_top_k=-1)
            return fit(rig, hetero, callbacks=saver, enable_checkpointing=True)

        return scenario

    expected = two_ranks.match_reference(saving(SHARDED, "sharded"))
    two_ranks.run(saving({"sharding": "none"}, "whole"))
    assert sorted(each.name for each in (tmp_path / "sharded").iterdir()) == [f"epoch={n}.ckpt" for n in range(3)]
    first, whole = (tmp_path / name / "epoch=0.ckpt" for name in ("sharded", "whole"))
    assert b"lightning_hetero" not in first.read_bytes()
    for result in (
        two_ranks.reference(lambda rig: fit(rig, {}, first)),
        three_ranks.run(lambda rig: fit(rig, SHARDED, first))[2],
        three_ranks.run(lambda rig: fit(rig, {"sharding": "none"}, first))[2],
        three_ranks.run(lambda rig: fit(rig, SHARDED, whole))[2],
    ):
        torch.testing.assert_close(result, expected)


def test_a_checkpoint_inside_a_window_has_whole_gradients(two_ranks):
    class Saving(Watched):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if (self.current_epoch, batch_idx) == (0, 4):
                self.trainer.save_checkpoint(self.trainer.default_root_dir + "/window.ckpt")

    def fit(rig, path=None):
        return fitted(sharded(rig, accumulate_grad_batches=3), Saving(), rig.loader(samples(48), 4), ckpt_path=path)

    expected = two_ranks.match_reference(fit)
    torch.testing.assert_close(two_ranks.run(lambda rig: fit(rig, rig.folder / "window.ckpt"))[1], expected)


def test_after_the_fit_rank_0_has_the_whole_state_and_a_second_fit_needs_a_new_optimizer(two_ranks):
    class Keeping(Net):
        def __init__(self):
            super().__init__()
            self.optimizer = super().configure_optimizers()

        def configure_optimizers(self):
            return self.optimizer

    def scenario(rig):
        sharded(rig).fit(model := Keeping(), rig.loader(samples(16), 4))
        if not rig.reference:
            with pytest.raises(ValueError, match="Make a new one in configure_optimizers"):
                rig.trainer().fit(copy.copy(model), rig.loader(samples(16), 4))
        return None if rig.rank else model.optimizer.state_dict()["state"]

    torch.testing.assert_close(two_ranks.run(scenario)[0], two_ranks.reference(scenario))


def test_the_state_is_collected_though_the_checkpoints_folder_cannot_be_made(two_ranks):
    def scenario(rig):
        trainer = sharded(rig, default_root_dir="/dev/null/logs")
        return fitted(trainer, Watched(), rig.loader(samples(16), 4)), saved_state(trainer, rig)

    two_ranks.match_reference(scenario)


def test_a_fit_returns_its_weights_though_no_disk_has_room_for_the_state(two_ranks):
    def scenario(rig):
        with mock.patch("shutil.disk_usage", return_value=mock.Mock(free=100)):
            return fitted(sharded(rig), Watched(), rig.loader(samples(16), 4))

    two_ranks.match_reference(scenario)
    assert re.search("state is not kept after this fit. Rank 0 cannot write .* set TMPDIR", two_ranks.output)


def test_a_mapped_checkpoint_may_hold_any_object_unless_lightning_says_otherwise(tmp_path):
    torch.save({"folder": tmp_path}, path := tmp_path / "any.ckpt")
    with mock.patch.object(checkpoints, "_LARGE", 0):
        assert HeteroStrategy().load_checkpoint(path) == {"folder": tmp_path}
        with pytest.raises(pickle.UnpicklingError):
            HeteroStrategy().load_checkpoint(path, weights_only=True)


def test_the_learning_rate_finder_leaves_the_state_as_it_was(two_ranks):
    def scenario(rig):
        finder = L.pytorch.callbacks.LearningRateFinder(num_training_steps=4, update_attr=False)
        (model := Watched()).lr = 0.01
        return fitted(sharded(rig, callbacks=finder), model, rig.loader(samples(32), 4))

    two_ranks.match_reference(scenario)


@pytest.mark.parametrize("compression", ["bf16", "powersgd"])
def test_compression_gives_what_it_gives_to_whole_replicas(two_ranks, compression):
    def scenario(rig):
        results = []
        for mode in ("optimizer", "none"):
            torch.manual_seed(0)
            model = Net(nn.Linear(8, 128), nn.Linear(128, 128), nn.Linear(128, 8))
            trainer = sharded(rig, hetero={"sharding": mode, "compression": compression})
            results.append(fitted(trainer, model, rig.loader(samples(32), 4)))
        return results

    torch.testing.assert_close(*two_ranks.run(scenario)[1])


def test_a_gpu_beside_a_cpu(mixed):
    def scenario(rig):
        trainer = sharded(rig, "equal", gradient_clip_val=0.3)
        return fitted(trainer, Watched("SGD"), rig.loader(samples(24), 4)), saved_state(trainer, rig)

    mixed.match_reference(scenario)


SIZE = sum(each.nbytes for each in mlp().parameters())


@pytest.mark.parametrize(("room", "held"), [(4 * SIZE, [None, None]), (int(1.5 * SIZE), [0, 2 * SIZE])])
def test_by_default_a_rank_that_lacks_the_memory_leaves_the_state_to_another(two_ranks, room, held):
    def scenario(rig):
        with with_memory(room, 100 * SIZE):
            final = fitted(rig.trainer("lopsided"), model := Watched(), rig.loader(samples(16), 4))
        assert rig.reference or model.held == held[rig.rank]
        return final

    two_ranks.match_reference(scenario)
    assert ("because a rank lacks room" in two_ranks.output) == any(held)


def test_a_slow_rank_is_not_called_useless_while_it_holds_the_state(two_ranks):
    class Slow(Watched):
        def training_step(self, batch):
            time.sleep(0.03 * self.global_rank)
            return self.loss(batch)

    def warns(room):
        def scenario(rig):
            with with_memory(room, 100 * SIZE), mock.patch("lightning_hetero.elastic.selection._SHORTEST", 0.05):
                sharded(rig, "equal", max_steps=30, reviews=True).fit(Slow(), rig.loader(samples(240), 4))

        two_ranks.run(scenario)
        return "would be faster without rank 1" in two_ranks.output

    assert (warns(100 * SIZE), warns(2 * SIZE)) == (True, False)


@pytest.mark.parametrize(("mode", "room"), [("auto", 1.5), ("none", 2.5)])
def test_a_model_that_cannot_fit_is_refused_before_the_first_update(two_ranks, mode, room):
    def scenario(rig):
        before = copy.deepcopy(weights(model := Watched()))
        try:
            with with_memory(*[int(room * SIZE)] * 2):
                rig.trainer(hetero={"sharding": mode}).fit(model, rig.loader(samples(16), 4))
        finally:
            torch.testing.assert_close(weights(model), before)

    remedy = ["leave `sharding` unset"] * (mode == "none")
    two_ranks.refuse(scenario, "does not fit", "rank 0 (", "rank 1 (", "MB and has", "max_memory", *remedy)


def test_the_checkpoint_in_memory_does_not_make_a_resumed_run_shard(two_ranks):
    class Occupying(Watched):
        def on_load_checkpoint(self, checkpoint):
            self.loaded = weakref.ref(checkpoint["state_dict"])

    def scenario(rig):
        rig.trainer(max_epochs=1).fit(model := Occupying(), loader := rig.loader(samples(16), 4))
        model.trainer.save_checkpoint(path := rig.folder / "whole.ckpt")
        resumed = Occupying()

        def allocated(_):
            return SIZE + (2 * SIZE if resumed.loaded() is None else 3 * SIZE)

        with mock.patch.object(Cpu, "allocated_memory", allocated):
            rig.trainer(hetero={"max_memory": f"{5.5 * SIZE / 1000}kB"}).fit(resumed, loader, ckpt_path=path)
        return resumed.held

    assert two_ranks.run(scenario) == [None, None]


def test_a_teacher_that_was_never_frozen_does_not_get_a_model_refused(two_ranks):
    def scenario(rig):
        (model := Watched()).teacher = nn.Linear(100, 100)
        with with_memory(*[4 * SIZE] * 2):
            return fitted(rig.trainer(), model, rig.loader(samples(16), 4))

    two_ranks.match_reference(scenario)
    assert "may not fit" in two_ranks.output


def test_max_memory_counts_what_a_rank_already_uses(two_ranks):
    def scenario(rig):
        rig.trainer(hetero={"max_memory": [None, "1MB"]}).fit(Watched(), rig.loader(samples(16), 4))

    two_ranks.refuse(scenario, "does not fit", "has 0.0 MB, as its max_memory is 1.0 MB and it uses")


def test_max_memory_limits_a_gpu_for_the_length_of_the_fit(on_standin):
    class Limited(Net):
        def on_train_end(self):
            self.fraction = torch.standin.memory_fraction

    def scenario(rig):
        rig.trainer(hetero={"max_memory": ["256MiB", None]}).fit(model := Limited(), rig.loader(samples(8), 4))
        return model.fraction, torch.standin.memory_fraction

    assert on_standin.run(scenario)[0] == (0.25, 1.0)


class Normalised(torch.optim.SGD):
    def step(self, closure):
        closure()
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
        super().step()


@pytest.mark.parametrize(("kind", "why"), [(torch.optim.LBFGS, "one vector"), (Normalised, "not one of torch's own")])
def test_an_optimizer_that_may_couple_parameters_is_refused_by_name_or_left_whole(two_ranks, kind, why):
    def fit(rig, mode):
        (model := Net()).configure_optimizers = lambda: kind(model.parameters(), lr=0.05)
        with with_memory(SIZE, 100 * SIZE):
            return fitted(sharded(rig, hetero={"sharding": mode}, max_steps=1), model, rig.loader(samples(8), 4))

    two_ranks.refuse(lambda rig: fit(rig, "optimizer"), kind.__name__, why, "Leave `sharding` unset")
    two_ranks.match_reference(lambda rig: fit(rig, "auto"), tolerance=1e-3)


def test_parameters_that_share_memory_are_refused_or_left_whole(two_ranks):
    class Tied(Net):
        def __init__(self):
            super().__init__(nn.Linear(8, 8), nn.Linear(8, 8))

        def configure_optimizers(self):
            self.layers[2].weight.data = self.layers[1].weight.data.t()
            return torch.optim.SGD(self.parameters(), 0.1, 0.9, foreach=False)

    def fit(rig, mode):
        with with_memory(7 * SIZE, 100 * SIZE):
            return fitted(sharded(rig, hetero={"sharding": mode}), Tied(), rig.loader(samples(16), 4))

    two_ranks.refuse(lambda rig: fit(rig, "optimizer"), "SGD has parameters that share memory")
    two_ranks.match_reference(lambda rig: fit(rig, "auto"))


@pytest.mark.parametrize(("start", "is_shared"), [(3, True), (4, False)])
def test_neighbours_in_one_storage_do_not_share_memory(start, is_shared):
    flat = torch.zeros(8)
    optimizer = torch.optim.SGD([nn.Parameter(flat[start:]), nn.Parameter(flat[:4].view(2, 2).t())])
    assert bool(optimizers.why_unshardable(optimizer)) == is_shared


def test_a_frozen_integer_parameter_is_not_the_one_that_is_timed(two_ranks):
    def scenario(rig):
        (model := Watched()).quantised = nn.Parameter(torch.ones(50, 50, dtype=torch.int8), requires_grad=False)
        return fitted(sharded(rig, "moving"), model, rig.loader(samples(16), 4))

    two_ranks.match_reference(scenario)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("6GB", 6 * 10**9),
        (" 1.5 gib ", 3 << 29),
        ("512M", 512 * 10**6),
        (2e9, 2 * 10**9),
        (["1kB", None], (1000, None)),
    ],
)
def test_max_memory_is_read(given, expected):
    assert HeteroStrategy(max_memory=given).settings.max_memory == expected


@pytest.mark.parametrize("given", [6, 0.5, "6", "-1GB", "0GB", "6 Gbit", "1,5GB", True, float("inf"), ["6GB", "x"], {}])
def test_a_max_memory_that_is_not_an_amount_is_refused(given):
    with pytest.raises(ValueError, match='max_memory must be an amount with a unit, such as "6GB"'):
        HeteroStrategy(max_memory=given)
