from unittest import mock

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_hetero.comm.world import World
from support.models import CLASSES, FEATURES, Net, fitted, global_batches, samples, weights


@pytest.mark.parametrize("split", ["moving", "lopsided", "idle first"])
@pytest.mark.parametrize("count", [48, 53, 49], ids=["even", "ragged", "one sample left"])
def test_weights_match_the_reference(ranks, split, count):
    ranks.match_reference(lambda rig: fitted(rig.trainer(split), Net(), rig.loader(samples(count), 4, shuffle=True)))


def test_the_moving_split_of_these_tests_does_move(ranks):
    def scenario(rig):
        model = Net()
        rig.trainer().fit(model, rig.loader(samples(48), 4))
        return model.seen

    seen = ranks.run(scenario)
    assert len({len(indices) for _, _, indices in seen[0]}) >= 3
    assert any(len(own) < len(global_batches(seen)) for own in seen), "no rank was ever empty"


@pytest.mark.parametrize(
    "options",
    [
        {"accumulate_grad_batches": 3},
        {"gradient_clip_val": 0.1},
        {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value", "accumulate_grad_batches": 2},
        {"precision": "64-true"},
    ],
    ids=str,
)
def test_trainer_options(ranks, options):
    ranks.match_reference(lambda rig: fitted(rig.trainer(**options), Net(), rig.loader(samples(49), 4)))


@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_schedulers(ranks, interval):
    class Scheduled(Net):
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": scheduler, "interval": interval}]

    ranks.match_reference(
        lambda rig: fitted(
            rig.trainer(max_epochs=3, accumulate_grad_batches=2), Scheduled(), rig.loader(samples(53), 4, shuffle=True)
        )
    )


def test_large_gradients_that_backward_leaves_in_one_block_of_memory(ranks):
    class Offsets(nn.Module):
        def __init__(self):
            super().__init__()
            self.own, self.first, self.second = (nn.Parameter(torch.randn(1024, 1024)) for _ in range(3))

        def forward(self, inputs):
            table = (self.first.view(-1) + self.second.view(-1)).view(1024, 1024) * self.own
            return inputs @ table[:FEATURES, :CLASSES]

    def scenario(rig):
        model = Net()
        model.layers = Offsets()
        trained = fitted(rig.trainer(max_epochs=1), model, rig.loader(samples(24), 4))
        return {name: each[:FEATURES, :CLASSES] for name, each in trained.items()}

    ranks.match_reference(scenario)


def test_hundreds_of_tiny_tensors_that_start_unequal_among_large_and_empty_ones(ranks):
    class Many(nn.Module):
        def __init__(self):
            super().__init__()
            self.shifts = nn.ParameterList(torch.randn(8) / 100 for _ in range(200))
            self.wide, self.empty = nn.Parameter(torch.randn(8, 40_000) / 100), nn.Parameter(torch.ones(0, 8))
            self.register_buffer("signs", torch.rand(8) > 0.5)

        def forward(self, x):
            return (
                x + sum(self.shifts[::2]) + self.wide[:, 0] + self.empty.sum(0) + sum(self.shifts[1:99:2]) * self.signs
            )

    def scenario(rig):
        torch.manual_seed(rig.rank)
        model = Net(Many())
        return fitted(rig.trainer(max_epochs=1), model, rig.loader(samples(36), 4))

    ranks.match_reference(scenario)


@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True, "weight_decay": 0.1}, {"foreach": True}])
def test_adam_is_fused_unseen_and_only_where_that_gives_the_same_result(two_ranks, options):
    class Transposing(Net):
        def configure_optimizers(self):
            first, *others = self.parameters()
            return torch.optim.Adam([{"params": [first]}, {"params": others}], lr=0.01, **options)

        def on_before_optimizer_step(self, optimizer):
            if self.global_step % 2:
                weight = self.layers[0].weight
                weight.grad = weight.grad.t().contiguous().t()

    def scenario(rig):
        trainer = rig.trainer("lopsided", max_steps=4)
        with mock.patch.object(torch, "_fused_adam_", wraps=torch._fused_adam_) as kernel:
            final = fitted(trainer, Transposing(), rig.loader(samples(32), 4))
        assert kernel.call_count == (0 if rig.reference or "foreach" in options else 6)
        assert [each["fused"] for each in trainer.optimizers[0].param_groups] == [None, None]
        return final, trainer.optimizers[0].state_dict()["state"]

    two_ranks.match_reference(scenario)


def test_adam_steps_a_parameter_that_is_listed_twice_as_torch_does(two_ranks):
    class Twice(Net):
        def configure_optimizers(self):
            return torch.optim.Adam([*self.parameters(), self.layers[0].weight], lr=0.01)

    two_ranks.match_reference(lambda rig: fitted(rig.trainer(), Twice(), rig.loader(samples(24), 4)))


def test_adam_still_refuses_state_of_another_shape(two_ranks):
    class Shrinking(Net):
        def configure_optimizers(self):
            optimizer, bias = torch.optim.Adam(self.parameters()), self.layers[0].bias
            moments = {name: torch.zeros(len(bias) + 1) for name in ("exp_avg", "exp_avg_sq")}
            optimizer.state[bias] = {"step": torch.ones(()), **moments}
            return optimizer

    two_ranks.refuse(lambda rig: rig.trainer().fit(Shrinking(), rig.loader(samples(24), 4)), "must match the size")


@pytest.mark.parametrize("sharding", ["none", "optimizer"])
def test_autograd_still_refuses_a_graph_from_before_the_optimizers_step(two_ranks, sharding):
    class Stale(Net):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

        def on_train_batch_start(self, *_):
            self.graphs = [each.square().sum() for each in self.parameters()]

        def on_train_batch_end(self, *_):
            for graph, each in zip(self.graphs, self.parameters(), strict=True):
                with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                    torch.autograd.grad(graph, each)
            self.graphs = []

    def scenario(rig):
        trainer = rig.trainer("lopsided", hetero={"sharding": sharding}, max_steps=2)
        trainer.fit(Stale(), rig.loader(samples(24), 4))
        return trainer.global_step

    assert two_ranks.run(scenario) == [2, 2]


def test_tied_and_frozen_weights(ranks):
    def scenario(rig):
        first, second, frozen = (nn.Linear(8, 8) for _ in range(3))
        second.weight = first.weight
        model = Net(first, frozen.requires_grad_(False), second)
        return fitted(rig.trainer(), model, rig.loader(samples(53), 4))

    ranks.match_reference(scenario)


def test_parameters_used_on_some_ranks_or_none(ranks):
    class Routed(Net):
        def __init__(self):
            super().__init__()
            self.rare, self.never = nn.Linear(FEATURES, CLASSES), nn.Linear(2, 2)
            self.without_gradient = torch.zeros(2, dtype=torch.long)

        def loss(self, batch):
            features, labels, indices = batch
            logits = self(features)
            if (routed := indices % 17 == 0).any():
                logits = logits + routed[:, None] * self.rare(features)
            return nn.functional.cross_entropy(logits, labels)

        def on_before_optimizer_step(self, optimizer):
            self.without_gradient += torch.tensor([self.rare.weight.grad is None, self.never.weight.grad is None])

    def scenario(rig):
        model, trainer = Routed(), rig.trainer()
        trainer.fit(model, rig.loader(samples(60), 4))
        return weights(model), model.without_gradient, trainer.global_step

    _, (rare, never), steps = ranks.match_reference(scenario)
    assert 0 < rare < steps
    assert never == steps


def test_a_borrowed_sample_leaks_no_nan(ranks):
    class Poisoned(Net):
        def forward(self, features):
            borrowed = getattr(self.trainer.strategy, "batch_is_borrowed", False)
            return super().forward(features * torch.nan if borrowed else features)

    ranks.match_reference(
        lambda rig: fitted(rig.trainer("idle first", accumulate_grad_batches=2), Poisoned(), rig.loader(samples(49), 4))
    )


def test_buckets_start_before_backward_ends(two_ranks):
    def scenario(rig):
        model, events = Net(nn.Linear(8, 600), nn.Linear(600, 600), nn.Linear(600, 600), nn.Linear(600, 8)), []
        model.layers[0].weight.register_hook(lambda _: events.append("first layer"))
        with pytest.MonkeyPatch.context() as patch:
            start_sum = World.start_sum
            patch.setattr(World, "start_sum", lambda *args: events.append("bucket") or start_sum(*args))
            rig.trainer("lopsided", max_steps=1).fit(model, rig.loader(samples(8), 4))
        return events

    for events in two_ranks.run(scenario):
        assert events == ["bucket", "bucket", "first layer", "bucket"]


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_of_a_layer_used_twice(ranks, reentrant):
    class Checkpointed(Net):
        def __init__(self):
            super().__init__()
            self.block = nn.Sequential(nn.Linear(8, 520), nn.Linear(520, 520), nn.Tanh(), nn.Linear(520, 8))

        def forward(self, features):
            hidden = self.layers[0](features)
            for _ in range(2):
                hidden = checkpoint(self.block, hidden, use_reentrant=reentrant)
            return self.layers[1:](hidden)

    ranks.match_reference(lambda rig: fitted(rig.trainer(max_epochs=1), Checkpointed(), rig.loader(samples(33), 4)))


@pytest.mark.parametrize("declared", [True, False], ids=["module", "functional"])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_sparse_gradients(ranks, declared, accumulation):
    class Sparse(Net):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(20, FEATURES, sparse=declared)

        def training_step(self, batch, batch_idx):
            looked_up = nn.functional.embedding(batch[2] % 20, self.table.weight, sparse=True)
            return {"loss": self.loss((batch[0] + looked_up, batch[1])), "loss_weight": len(looked_up)}

        def on_before_optimizer_step(self, optimizer):
            assert self.table.weight.grad.is_sparse

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    ranks.match_reference(
        lambda rig: fitted(rig.trainer(accumulate_grad_batches=accumulation), Sparse(), rig.loader(samples(48), 4))
    )


def test_layers_unfrozen_mid_run(ranks):
    class Unfreeze(L.pytorch.callbacks.BaseFinetuning):
        def freeze_before_training(self, model):
            self.freeze(model.layers[0])

        def finetune_function(self, model, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(model.layers[0], optimizer, initial_denom_lr=1)

    class Partial(Net):
        def configure_optimizers(self):
            return torch.optim.SGD(self.layers[-1].parameters(), lr=0.1, momentum=0.9)

    ranks.match_reference(
        lambda rig: fitted(rig.trainer(callbacks=Unfreeze(), max_epochs=3), Partial(), rig.loader(samples(29), 4))
    )


def test_a_parameter_outside_the_module_is_reduced_too(two_ranks):
    def scenario(rig):
        scale = nn.Parameter(torch.tensor(1.0 + rig.rank, device=rig.accelerator))

        class Scaled(Net):
            def forward(self, features):
                return super().forward(features) * scale

            def configure_optimizers(self):
                return torch.optim.SGD([*self.parameters(), scale], lr=0.1)

        return fitted(rig.trainer(), Scaled(), rig.loader(samples(29), 4)), scale.detach().cpu()

    two_ranks.match_reference(scenario)


def test_channels_last_and_kept_gradient_buffers(two_ranks):
    class Conv(Net):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 3, (2, 1)).to(memory_format=torch.channels_last)

        def forward(self, features):
            return self.conv(features.view(-1, 3, 2, 1)).flatten(1) + super().forward(features)

        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            optimizer.zero_grad(set_to_none=False)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9, fused=True)

    two_ranks.match_reference(lambda rig: fitted(rig.trainer(), Conv(), rig.loader(samples(29), 4)))


def test_ranks_that_freeze_different_layers_are_refused(ranks):
    def scenario(rig):
        model = Net()
        model.layers[0].bias.requires_grad_(rig.rank == 0)
        rig.trainer().fit(model, rig.loader(samples(29), 4))

    ranks.refuse(scenario, "layers.0.bias requires a gradient")
