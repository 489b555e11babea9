"""Every loss gives a reference's result at any split, on real ranks."""

import random
import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import default_collate
from torchmetrics import MeanMetric
from torchmetrics.functional.classification import multiclass_accuracy, multiclass_f1_score

from support.models import CLASSES, Net, Recorder, fitted, samples, weights

WHOLE = "each rank runs whole loader batches"


def class_weights(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], torch.tensor([1.0, 5.0, 0.2], device=model.device))


def masked(model, batch):
    mask = batch[2] % 3 == 0
    return (F.cross_entropy(model(batch[0]), batch[1], reduction="none") * mask).sum() / mask.sum()


def ignored_late(model, batch):
    """The first batches show nothing but a mean over samples."""
    return F.cross_entropy(model(batch[0]), batch[1].where((batch[2] < 30) | (batch[2] % 4 == 0), -100))


def by_positives(model, batch):
    """As in detectors: the sum runs over every anchor, and the count has a floor."""
    positives = batch[2] % 7 == 0
    return model(batch[0]).square().sum() / 20 / max(1, positives.sum().item())


def clamped(model, batch):
    return model(batch[0]).square().sum() / 20 / (batch[2] % 5 == 0).sum().clamp(min=1)


def sometimes_lacking(model, batch):
    output, rare = model(batch[0]), batch[2] % 11 == 10
    loss = output[rare].square().mean() if rare.any() else 0.0
    return loss + output.abs().mean() + F.cross_entropy(output, batch[1])


def in_one_part_at_first(model, batch):
    output, rare = model(batch[0]), batch[2] % 5 == 0
    rare &= batch[2] != 5
    return model.loss(batch) + (output[rare].square().mean() if rare.any() else 0.0)


def with_an_epsilon(model, batch):
    mask = (batch[2] > 11) & (batch[2] % 3 > 0)
    return model.loss(batch) + (model(batch[0])[:, 0].square() * mask).sum() / (mask.sum() + 1e-8)


def two_counts_and_a_penalty(model, batch):
    return (
        masked(model, batch)
        + 0.5 * class_weights(model, batch)
        + sum(each.square().sum() for each in model.parameters()) / 100
    )


POOLED = [class_weights, masked, ignored_late, by_positives, clamped, sometimes_lacking, two_counts_and_a_penalty]
POOLED += [in_one_part_at_first, with_an_epsilon]


class Using(Net):
    def __init__(self, loss_of, *middle):
        super().__init__(*middle)
        self.loss_of = loss_of

    def training_step(self, batch):
        self.seen.append(len(batch[0]))
        self.log("loss", loss := self.loss_of(self, batch), on_epoch=True, sync_dist=True)
        return loss


def logged_fit(rig, model, split="moving", count=48, batch_size=4, collate=None, **options):
    """Under "ddp", Lightning shuffles even if the loader does not."""
    loader = rig.loader(samples(count), batch_size, options.pop("shuffle", True), collate_fn=collate)
    rig.trainer(split, logger=(logger := Recorder()), log_every_n_steps=1, **options).fit(model, loader)
    return weights(model), logger.values


@pytest.mark.parametrize("loss_of", POOLED, ids=lambda each: each.__name__)
@pytest.mark.parametrize("cap", [None, 3])
def test_a_weighted_sum_of_means_is_that_of_the_global_batch_and_stays_balanced(ranks, loss_of, cap):
    def scenario(rig):
        result = logged_fit(rig, model := Using(loss_of), count=52, shuffle=False, hetero={"max_batch_size": cap})
        assert rig.reference or cap or len(set(model.seen)) > 1
        return result

    ranks.match_reference(scenario)
    assert WHOLE not in ranks.output
    assert "reference: global batch" in ranks.output


def reconstruction_and_kl(model, batch):
    output = model(batch[0])
    return F.mse_loss(output, batch[0][:, :CLASSES]) + 0.05 * (output.exp() - output - 1).sum()


@pytest.mark.parametrize(("split", "cap"), [("moving", None), ("idle first", None), ("lopsided", 2)])
def test_a_summed_term_has_the_scale_that_it_has_under_ddp(ranks, split, cap):
    ranks.match_ddp(lambda rig: logged_fit(rig, Using(reconstruction_and_kl), split, hetero={"max_batch_size": cap}))
    assert WHOLE not in ranks.output


def test_noise_is_not_taken_for_coupling(two_ranks):
    def variational(model, batch):
        output = model(batch[0] + random.random() * torch.rand_like(batch[0]))
        return F.mse_loss(output + torch.randn_like(output), batch[0][:, :CLASSES]) + output.square().sum() / 100

    two_ranks.run(lambda rig: logged_fit(rig, Using(variational, nn.Dropout(0.5), nn.RReLU())))
    assert WHOLE not in two_ranks.output


def test_counts_that_are_drawn_at_random_are_the_same_when_counted_and_when_run(two_ranks):
    class Masking(Net):
        def training_step(self, batch):
            mask = torch.rand(len(batch[0]), 20) < 0.6
            # Whatever the mask, this is the parameter itself, whose gradient is 1.
            return (mask * self.layers[0].bias[0]).sum() / mask.sum()

        def on_before_optimizer_step(self, optimizer):
            self.seen.append(self.layers[0].bias.grad[0].item())

    def scenario(rig):
        rig.trainer("lopsided", hetero={"max_batch_size": 2}).fit(model := Masking(), rig.loader(samples(32), 4))
        return model.seen

    assert two_ranks.run(scenario)[0] == pytest.approx([1.0] * 8)


@pytest.mark.parametrize("precision", ["bf16-mixed", "64-true"])
def test_counts_are_exact_in_any_precision(two_ranks, precision):
    def many_tokens(model, batch):
        labels = batch[1][:, None].where(torch.arange(300) < 37 * batch[2][:, None] % 300 + 1, -100)
        return F.cross_entropy(model(batch[0])[:, :, None].expand(-1, -1, 300), labels)

    def scenario(rig):
        return logged_fit(rig, Using(many_tokens), "lopsided", precision=precision, max_steps=2)

    two_ranks.match_reference(scenario, tolerance=2e-3 if precision == "bf16-mixed" else 1e-9)
    assert WHOLE not in two_ranks.output


def test_a_compiled_step_is_pooled_too(two_ranks):
    class Compiled(Net):
        def training_step(self, batch):
            return two_counts_and_a_penalty(self, batch)

    def scenario(rig):
        torch._dynamo.reset()
        rig.trainer("lopsided").fit(torch.compile(model := Compiled(), backend="aot_eager"), rig.loader(samples(48), 4))
        return weights(model)

    two_ranks.match_reference(scenario)
    assert WHOLE not in two_ranks.output


class Manual(Net):
    automatic_optimization = False

    def __init__(self, second):
        super().__init__()
        self.second = second

    def training_step(self, batch):
        for loss_of in (masked, self.second):
            self.optimizers().zero_grad()
            self.manual_backward(loss_of(self, batch))
            self.optimizers().step()
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def test_ranks_whose_code_has_other_line_numbers_pool_the_same_terms(two_ranks):
    def by_rank(model, batch):
        if model.global_rank:
            return two_counts_and_a_penalty(model, batch)
        return two_counts_and_a_penalty(model, batch)

    two_ranks.match_reference(lambda rig: logged_fit(rig, Using(by_rank), "lopsided", shuffle=False))


def test_manual_optimization_pools_each_loss(ranks):
    def scenario(rig):
        trainer = rig.trainer()
        return fitted(trainer, Manual(two_counts_and_a_penalty), rig.loader(samples(48), 4)), trainer.global_step

    ranks.match_reference(scenario)
    assert WHOLE not in ranks.output


def rmse(model, batch):
    return F.mse_loss(model(batch[0]), batch[0][:, :CLASSES]).sqrt()


def batch_dice(model, batch):
    chances, truth = model(batch[0]).sigmoid(), F.one_hot(batch[1], CLASSES)
    return 1 - (2 * (chances * truth).sum() + 1) / (chances.sum() + truth.sum() + 1)


def in_batch_negatives(model, batch):
    scores = model(batch[0]) @ model(batch[0].flip(1)).T
    return F.cross_entropy(scores, torch.arange(len(scores), device=model.device))


def mixup(model, batch):
    output = model(0.7 * batch[0] + 0.3 * batch[0].roll(1, 0))
    return 0.7 * F.cross_entropy(output, batch[1]) + 0.3 * F.cross_entropy(output, batch[1].roll(1, 0))


def fixed_size(model, batch):
    return F.cross_entropy(model(batch[0].view(4, 6)), batch[1])


def offset_by_rank(model, batch):
    keys = model.all_gather(model(batch[0].flip(1)), sync_grads=True).flatten(0, 1)
    labels = torch.arange(len(batch[0]), device=model.device) + model.global_rank * len(batch[0])
    return F.cross_entropy(model(batch[0]) @ keys.T, labels)


class GatherLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, tensor.contiguous())
        return torch.stack(parts)

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(gradient := gradient.contiguous())
        return gradient[dist.get_rank()]


def direct_gather(model, batch):
    return (model(batch[0]) @ GatherLayer.apply(model(batch[0].flip(1))).flatten(0, 1).T).logsumexp(1).mean()


def indexed_by_rank(model, batch):
    own = model.all_gather(model(batch[0]), sync_grads=True)[model.global_rank]
    return (own @ model.all_gather(model(batch[0].flip(1)), sync_grads=True).flatten(0, 1).T).logsumexp(1).mean()


def fixed_size_and_gather(model, batch):
    return fixed_size(model, batch) + model.all_gather(model(batch[0]), sync_grads=True).square().mean()


UNSPLITTABLE = {
    indexed_by_rank: "fails on a smaller batch",
    fixed_size_and_gather: "fails on a smaller batch",
    rmse: "cannot be seen to be a weighted sum",
    batch_dice: "cannot be seen to be a weighted sum",
    in_batch_negatives: "depends on the other samples",
    mixup: "depends on the other samples",
    fixed_size: "fails on a smaller batch",
    offset_by_rank: "batch_offset",
    direct_gather: "calls torch.distributed itself",
}


@pytest.mark.parametrize("loss_of", UNSPLITTABLE, ids=lambda each: each.__name__)
@pytest.mark.parametrize("split", ["lopsided", "moving"])
def test_any_other_step_gives_the_result_of_ddp_and_says_why_once(ranks, loss_of, split):
    ranks.match_ddp(lambda rig: logged_fit(rig, Using(loss_of), split))
    assert ranks.output.count(WHOLE) == 1
    assert UNSPLITTABLE[loss_of] in ranks.output
    assert "reference: loader batch" in ranks.output
    assert "reference: global batch" not in ranks.output


@pytest.mark.parametrize("loss_of", [offset_by_rank, direct_gather], ids=lambda each: each.__name__)
def test_a_short_last_batch_is_filled_up_for_code_that_needs_equal_batches(three_ranks, loss_of):
    three_ranks.match_ddp(lambda rig: logged_fit(rig, Using(loss_of), "lopsided", count=29)[0])


def test_a_count_with_a_floor_is_not_split_where_the_step_cannot_be_called_again(two_ranks):
    def floored(model, batch):
        return model(batch[0]).square().sum() / 20 / max(1, int((batch[1] == 0).sum()))

    two_ranks.match_ddp(lambda rig: fitted(rig.trainer("lopsided"), Manual(floored), rig.loader(samples(48), 12, True)))
    assert "raised to a minimum" in two_ranks.output


def test_a_count_with_a_floor_is_pooled_under_shared_statistics(two_ranks):
    def scenario(rig):
        return logged_fit(rig, Using(by_positives, nn.BatchNorm1d(8)), [15, 1], count=96, batch_size=16)

    two_ranks.match_reference(scenario, tolerance=1e-4)
    assert WHOLE not in two_ranks.output


def test_a_second_manual_loss_that_cannot_be_split_is_found_before_the_first_update(two_ranks):
    two_ranks.match_ddp(lambda rig: fitted(rig.trainer("lopsided"), Manual(rmse), rig.loader(samples(48), 12, True)))


@pytest.mark.parametrize("later", [rmse, in_batch_negatives, direct_gather], ids=lambda each: each.__name__)
@pytest.mark.parametrize("step", [6, 9], ids=["at an epoch's start", "inside an epoch"])
def test_a_loss_that_changes_later_is_noticed_before_its_first_update(two_ranks, later, step):
    def changing(model, batch):
        return later(model, batch) if model.global_step >= step else model.loss(batch)

    two_ranks.match_ddp(lambda rig: logged_fit(rig, Using(changing), "lopsided"))
    assert two_ranks.output.count(WHOLE) == 1


@pytest.mark.parametrize("draw", [lambda: random.random(), lambda: torch.rand(1)], ids=["python", "torch"])
def test_a_branch_that_is_taken_at_random_is_rehearsed_too(two_ranks, draw):
    def sometimes(model, batch):
        return mixup(model, batch) if draw() < 0.1 else model.loss(batch)

    two_ranks.run(lambda rig: logged_fit(rig, Using(sometimes), "lopsided", max_steps=1))
    assert "depends on the other samples" in two_ranks.output


def test_samples_that_become_coupled_under_the_same_last_reduction(two_ranks):
    def centred_later(model, batch):
        return model.loss([batch[0] - batch[0].mean(0) if model.global_step >= 3 else batch[0], batch[1]])

    two_ranks.match_ddp(lambda rig: logged_fit(rig, Using(centred_later), "lopsided"))


@pytest.mark.parametrize("where", ["collate", "transfer", "callback"])
def test_samples_that_are_coupled_before_the_step(two_ranks, where):
    def mix(batch):
        batch[0] = 0.6 * batch[0] + 0.4 * batch[0].roll(1, 0)
        return batch

    class Mixing(Using):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return mix(batch) if where == "transfer" else batch

    def scenario(rig):
        callbacks = [LambdaCallback(on_train_batch_start=lambda _, __, batch, ___: mix(batch) and None)]
        collate = (lambda items: mix(default_collate(items))) if where == "collate" else None
        return logged_fit(
            rig, Mixing(Net.loss), "lopsided", collate=collate, callbacks=callbacks * (where == "callback")
        )

    two_ranks.match_ddp(scenario)


@pytest.mark.parametrize("split", ["moving", "idle first"])
def test_batch_offset_keeps_a_gathering_loss_exact_and_balanced(ranks, split):
    def by_offset(model, batch):
        keys, offset = model(batch[0].flip(1)), 0
        if model.trainer.world_size > 1:
            keys, offset = model.all_gather(keys, sync_grads=True).flatten(0, 1), model.trainer.strategy.batch_offset
        return F.cross_entropy(model(batch[0]) @ keys.T, offset + torch.arange(len(batch[0]), device=model.device))

    ranks.match_reference(lambda rig: logged_fit(rig, Using(by_offset), split))
    assert WHOLE not in ranks.output


class Scoring(Net):
    def __init__(self, scores):
        super().__init__()
        self.scores = scores

    def training_step(self, batch):
        output = self(batch[0])
        for name, score in self.scores.items():
            self.log(f"{name} {self.trainer.state.stage.value}", score(output, batch), on_epoch=True, sync_dist=True)
        return F.cross_entropy(output, batch[1])

    validation_step = training_step


POOLED_SCORES = {
    "accuracy": lambda output, batch: (output.argmax(1) == batch[1]).float().mean(),
    "from a confusion matrix": lambda output, batch: multiclass_accuracy(output, batch[1], CLASSES, average="micro"),
    "in python": lambda output, batch: (output.argmax(1) == batch[1]).sum().item() / len(output),
    "masked": lambda output, batch: (output[:, 0] * (batch[2] % 5 > 0)).sum() / (batch[2] % 5 > 0).sum(),
    "read": lambda output, batch: F.cross_entropy(output, batch[1], output.new_tensor([1, 3, 9])).item(),
    "constant": lambda output, batch: 0.25,
}
UNPOOLED_SCORES = {
    "rmse": lambda output, batch: output.square().mean().sqrt(),
    "f1": lambda output, batch: multiclass_f1_score(output, batch[1], CLASSES),
}


def test_logged_means_are_those_of_the_global_batch(ranks):
    ranks.match_reference(lambda rig: logged_fit(rig, Scoring(POOLED_SCORES)))
    assert WHOLE not in ranks.output


@pytest.mark.parametrize("name", UNPOOLED_SCORES)
def test_a_logged_number_that_cannot_be_pooled_is_that_of_ddp(two_ranks, name):
    two_ranks.match_ddp(lambda rig: logged_fit(rig, Scoring({name: UNPOOLED_SCORES[name]}), "lopsided"))
    assert f"the logged value '{name} train'" in two_ranks.output


def test_a_logged_time_costs_no_balance(two_ranks):
    two_ranks.run(lambda rig: logged_fit(rig, Scoring({"time": lambda *_: time.perf_counter_ns() % 1000 / 7})))
    assert WHOLE not in two_ranks.output


@pytest.mark.parametrize("split", ["moving", "lopsided", "idle first"])
@pytest.mark.parametrize(
    ("scores", "cap"), [(POOLED_SCORES | UNPOOLED_SCORES, None), (POOLED_SCORES, 3)], ids=["whole", "cut"]
)
def test_validation_gives_the_numbers_of_ddp(ranks, split, scores, cap):
    def scenario(rig):
        trainer = rig.trainer(split, hetero={"max_batch_size": cap})
        return trainer.validate(Scoring(scores), rig.loader(samples(20 * 7 * rig.size), 7), verbose=False)

    ranks.match_ddp(scenario)
    assert "despite max_batch_size" not in ranks.output


def test_validation_that_cannot_be_cut_runs_whole_despite_a_cap(two_ranks):
    def scenario(rig):
        trainer = rig.trainer("lopsided", hetero={"max_batch_size": 3})
        return trainer.validate(Scoring(UNPOOLED_SCORES), rig.loader(samples(48), 8), verbose=False)

    two_ranks.match_ddp(scenario)
    assert "despite max_batch_size" in two_ranks.output


class Averaging(Net):
    def __init__(self, value_of):
        super().__init__()
        self.value_of, self.called, self.updated = value_of, MeanMetric(), MeanMetric()

    def training_step(self, batch):
        self.called(value := self.value_of(self, batch))
        self.updated.update(value.item())
        self.log("called", self.called, on_epoch=True)
        self.log("updated", self.updated, on_step=False, on_epoch=True)
        return value if self.value_of is class_weights else self.loss(batch)


@pytest.mark.parametrize("value_of", [class_weights, masked])
@pytest.mark.parametrize("cap", [None, 3])
def test_a_mean_metric_gets_the_global_batchs_value(two_ranks, value_of, cap):
    two_ranks.match_reference(
        lambda rig: logged_fit(rig, Averaging(value_of), shuffle=False, hetero={"max_batch_size": cap})
    )
    assert WHOLE not in two_ranks.output


def test_a_root_that_a_mean_metric_gets_is_that_of_ddp(two_ranks):
    def scenario(rig):
        final, values = logged_fit(rig, Averaging(lambda model, batch: model.loss(batch).sqrt()))
        return final, values["called_epoch"], values["updated"]

    two_ranks.match_ddp(scenario)
    assert "the logged value 'MeanMetric'" in two_ranks.output


@pytest.mark.parametrize("floor", [lambda count: count.clamp(min=10), lambda count: max(10, count.item())])
def test_a_count_below_a_floor_above_one_is_not_added_up(two_ranks, floor):
    def floored(model, batch):
        counts = torch.where(batch[2] < 16, 9 + batch[2] % 3, 3)
        return (model(batch[0])[:, 0].square() * counts).sum() / floor(counts.sum())

    # The slices of two count 6 from the third step on, and the loader's batches 12.
    two_ranks.match_reference(lambda rig: logged_fit(rig, Using(floored), [3, 1], 24, shuffle=False, max_epochs=1))
    assert WHOLE in two_ranks.output
