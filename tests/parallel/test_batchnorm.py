import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from support.models import FEATURES, Net, fitted, samples, weights


class Activated(nn.BatchNorm2d):
    def forward(self, input):
        return super().forward(input).tanh()


def normalised():
    image = [nn.Unflatten(1, (2, 2, 2)), Activated(2, momentum=None), nn.Flatten()]
    return Net(nn.BatchNorm1d(8), nn.Linear(8, 8), *image)


@pytest.mark.parametrize("split", ["moving", "idle first"])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_sync_batchnorm_is_exact(ranks, split, accumulation):
    def scenario(rig):
        trainer = rig.trainer(split, sync_batchnorm=not rig.reference, accumulate_grad_batches=accumulation)
        return fitted(trainer, normalised(), rig.loader(samples(53), 4))

    ranks.match_reference(scenario)


def test_layers_that_the_user_converted_are_exact(two_ranks):
    def scenario(rig):
        layer = nn.BatchNorm1d(8) if rig.reference else nn.SyncBatchNorm(8)
        return fitted(rig.trainer(), Net(layer), rig.loader(samples(53), 4))

    two_ranks.match_reference(scenario)


def test_sync_batchnorm_under_activation_checkpointing(two_ranks):
    class Checkpointed(Net):
        def forward(self, features):
            return checkpoint(self.layers, features, use_reentrant=False)

    def scenario(rig):
        trainer = rig.trainer(sync_batchnorm=not rig.reference)
        return fitted(trainer, Checkpointed(nn.BatchNorm1d(8)), rig.loader(samples(53), 4))

    two_ranks.match_reference(scenario)


@pytest.mark.parametrize("way", ["NaN at weight 0", "None"])
def test_a_rank_with_no_loss_still_counts_in_the_statistics(ranks, way):
    def scenario(rig):
        class Unlabelled(Net):
            def training_step(self, batch):
                losses = nn.functional.cross_entropy(self(batch[0]), batch[1], reduction="none")
                labelled = batch[2] % (4 * rig.size) >= 4
                if way == "None" and not labelled.any():
                    return None
                return {"loss": (losses * labelled).sum() / labelled.sum(), "loss_weight": labelled.sum()}

        trainer = rig.trainer("equal", sync_batchnorm=not rig.reference)
        return fitted(trainer, Unlabelled(nn.BatchNorm1d(8)), rig.loader(samples(48), 4))

    ranks.match_reference(scenario)


def test_a_borrowed_nan_stays_out_of_the_statistics(two_ranks):
    class Poisoned(Net):
        def forward(self, features):
            borrowed = getattr(self.trainer.strategy, "batch_is_borrowed", False)
            return super().forward(features * torch.nan if borrowed else features)

    def scenario(rig):
        model = Poisoned(nn.BatchNorm1d(8), nn.Tanh(), nn.BatchNorm1d(8))
        return fitted(rig.trainer("idle first", sync_batchnorm=not rig.reference), model, rig.loader(samples(32), 4))

    two_ranks.match_reference(scenario)


@pytest.mark.parametrize("split", ["moving", "idle first"])
def test_unsynchronised_statistics_are_combined_by_sample_count(ranks, split):
    class InputNorm(Net):
        def __init__(self):
            super().__init__()
            self.norm, self.frozen = nn.BatchNorm1d(FEATURES), nn.BatchNorm1d(FEATURES).eval()

        def forward(self, features):
            assert len(features) >= 2
            return super().forward(self.frozen(self.norm(features)))

    def scenario(rig):
        final = fitted(rig.trainer(split), InputNorm(), rig.loader(samples(75), 6))
        return final, {
            name: final[name] for name in final if name.startswith(("norm.running_mean", "norm.num", "frozen.r"))
        }

    results = ranks.run(scenario)
    torch.testing.assert_close(results[0][1], ranks.reference(scenario)[1])
    torch.testing.assert_close(results[-1][0], results[0][0], rtol=0, atol=0)


def test_buffers_that_the_samples_change_follow_ddp(two_ranks):
    class Remembering(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("latest", torch.zeros(1))
            self.register_buffer("hidden", torch.zeros(1))
            self.register_buffer("cache", torch.zeros(1), persistent=False)

        def training_step(self, batch):
            loss = self.loss(batch) * (1 + self.latest.item() / 100)
            self.latest.fill_(batch[2][-1])
            self.hidden.data.fill_(batch[2][-1])
            self.cache = batch[0]
            return loss

    two_ranks.match_ddp(lambda rig: fitted(rig.trainer("idle first"), Remembering(), rig.loader(samples(32), 4, True)))


@pytest.mark.parametrize("how", ["through data", "after the step", "not persistent", "ignored"])
def test_every_step_starts_from_equal_buffers(ranks, how):
    class Centred(Net):
        def __init__(self, rank):
            super().__init__()
            self.register_buffer("centre", torch.full((6,), float(rank)), persistent=how != "not persistent")
            self._ddp_params_and_buffers_to_ignore = ["centre"] if how == "ignored" else []

        def training_step(self, batch):
            self.seen.append(float(self.centre.sum()))
            if how == "through data":
                self.centre.data.lerp_(batch[0].mean(0), 0.1)
            return self.loss(batch)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if how == "after the step":
                self.centre.lerp_(batch[0].mean(0), 0.1)

    def scenario(rig):
        rig.trainer("lopsided").fit(model := Centred(rig.rank), rig.loader(samples(144), 8))
        return model.seen

    first, second = ranks.run(scenario)[:2]
    assert (first, second) == ([0] * len(first), [6] * len(first)) if how == "ignored" else first == second


def test_only_batch_norm_layers_are_synchronised(two_ranks):
    class PerSample(nn.Module):
        def forward(self, rows):
            return nn.functional.batch_norm(rows[None], None, None, training=True)[0]

    def scenario(rig):
        trainer = rig.trainer("lopsided", sync_batchnorm=not rig.reference)
        return fitted(trainer, Net(PerSample(), nn.BatchNorm1d(8)), rig.loader(samples(32), 4))

    two_ranks.match_reference(scenario)


def test_pinned_shares_give_no_rank_too_few_to_normalise(two_ranks):
    def scenario(rig):
        (trainer := rig.trainer([3, 1])).fit(Net(nn.BatchNorm1d(8)), rig.loader(samples(8), 2))
        return trainer.strategy.plan.batch_sizes

    assert two_ranks.run(scenario) == [(4, 0)] * 2


class Counting(nn.BatchNorm1d):
    """Notes the fewest samples from which it has taken statistics of its own."""

    def forward(self, features):
        output = super().forward(features)
        if self.training and not self.is_borrowed():
            is_own = torch.allclose((output - self.bias).mean(0), torch.zeros_like(self.bias), atol=1e-5)
            self.note(len(features) if is_own else None)
        return output


def statistics_of(rig, split, count=96, model=None, **options):
    sizes, model = [], model or Net(Counting(8))
    trainer = rig.trainer(split, **options)
    model.layers[1].note = lambda size: sizes.append(size)
    model.layers[1].is_borrowed = lambda: getattr(trainer.strategy, "batch_is_borrowed", False)
    trainer.fit(model, rig.loader(samples(count), 16))
    return weights(model), set(sizes)


def test_a_slice_that_is_too_small_shares_its_statistics(two_ranks):
    two_ranks.match_reference(lambda rig: statistics_of(rig, [15, 1])[0])
    assert [sizes for _, sizes in two_ranks.run(lambda rig: statistics_of(rig, [15, 1]))] == [{None}, {None}]


@pytest.mark.parametrize("options", [{}, {"hetero": {"max_batch_size": 24}}, {"accumulate_grad_batches": 2}], ids=str)
@pytest.mark.parametrize("split", ["moving", [15, 1]], ids=str)
def test_statistics_never_come_from_fewer_than_16_samples(two_ranks, split, options):
    results = two_ranks.run(lambda rig: statistics_of(rig, split, 32 * 9 + 20, **options))
    sizes = set().union(*(sizes for _, sizes in results)) - {None}
    assert all(size >= 16 for size in sizes)
    assert sizes or not options


def test_a_cap_below_what_batch_norm_needs_is_refused(two_ranks):
    two_ranks.refuse(lambda rig: statistics_of(rig, "equal", hetero={"max_batch_size": 8}), "BatchNorm needs 16")
