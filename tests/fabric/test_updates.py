"""The updates of a hand-written loop are a reference's, whatever its loss."""

import gc
import os
import random
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from support.loops import launched, sgd, train
from support.models import CLASSES, FEATURES, Stream, mlp, samples, weights


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def rows(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def compare(ranks, scenario, under_ddp=False, tolerance=1e-5):
    """Return each rank's batch sizes, once its weights have matched the reference's."""
    expected = ranks.run(lambda rig: scenario(rig.under_ddp()))[0] if under_ddp else ranks.reference(scenario)
    found, sizes = zip(*ranks.run(scenario), strict=True)
    for each in found[1:]:
        torch.testing.assert_close(each, found[0], rtol=0, atol=0)
    torch.testing.assert_close(found[0], expected[0], rtol=tolerance, atol=tolerance)
    return sizes


def is_sliced(sizes):
    return any(max(step) > 4 for step in zip(*sizes, strict=True))


def in_place(model, batch):
    targets = batch[1].clone()
    targets.view(-1)[batch[2] % 3 == 0] = -100
    logits = model(batch[0].view(len(targets), -1))
    logits[:, 0] *= 2
    return F.cross_entropy(logits, targets)


def clamped(model, batch):
    positives = (batch[1] == 0).sum()
    return rows(model, batch).sum() / positives.maximum(torch.ones_like(positives))


def hooked(model, batch):
    """The first term has other line numbers on rank 0."""
    first = (
        (lambda: cross_entropy(model, batch))() if os.environ.get("LOCAL_RANK") == "1" else cross_entropy(model, batch)
    )
    return first + model(batch[0]).square().mean()


SLICED = {
    "a mean": cross_entropy,
    "ignored targets, set in place": in_place,
    "class weights": lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], batch[0].new_tensor([1, 5, 2])),
    "a masked mean": lambda model, batch: (rows(model, batch) * (batch[1] > 0)).sum() / ((batch[1] > 0).sum() + 1e-9),
    "selected rows": lambda model, batch: rows(model, batch)[batch[2] % 8 > 0].mean(),
    "a clamped count": clamped,
    "a sum over its length": lambda model, batch: rows(model, batch).sum() / len(batch[0]),
    "a sum times a reciprocal": lambda model, batch: rows(model, batch).sum() * (1 / len(batch[0])),
    "a hook on one rank": hooked,
    "a penalty": lambda model, batch: cross_entropy(model, batch) + 0.1 * model.module[0].weight.square().sum(),
}


@pytest.mark.parametrize("form", SLICED)
def test_a_weighted_sum_of_reductions_is_sliced_and_gives_the_global_batchs_update(ranks, form):
    def scenario(rig):
        loader = rig.loader(samples(28 * rig.size + 2), 4, shuffle=True)
        return train(launched(rig, "moving" if rig.size == 3 else "lopsided"), mlp(), loader, SLICED[form])

    assert is_sliced(compare(ranks, scenario))
    assert "reference: global batch" in ranks.output


@pytest.mark.parametrize("form", ["a sum", "a mean times the size"])
def test_a_summed_term_has_the_scale_that_it_has_under_ddp(ranks, form):
    def scenario(rig):
        def loss(model, batch):
            summed = model(batch[0]).square().sum() if form == "a sum" else in_place(model, batch) * len(batch[0])
            return cross_entropy(model, batch) + summed / 50 / (rig.size if rig.reference else 1)

        # In the last batch of a sum, only one rank has a share.
        return train(launched(rig), mlp(), rig.loader(samples(40 * rig.size + 2 * (form == "a sum")), 4), loss)

    assert is_sliced(compare(ranks, scenario))


@pytest.mark.parametrize(
    "options",
    [
        {"accumulate": 3, "max_norm": 0.3},
        {"hetero": {"loss_reduction": "sum"}},
        {"hetero": {"global_batch_size": 11}, "split": "moving"},
        {"hetero": {"sharding": "optimizer"}, "optimizer": lambda model: torch.optim.AdamW(model.parameters(), 0.01)},
        {"loader": {"num_workers": 1}, "split": "moving"},
        {"stream": True},
        {"precision": "64-true"},
    ],
    ids=lambda options: "-".join(map(str, options.get("hetero", options))),
)
def test_settings_leave_the_update_as_it_is(ranks, options):
    def scenario(rig):
        rest, hetero = dict(options), options.get("hetero", {})
        fabric = launched(rig, **{key: rest.pop(key) for key in ("split", "hetero", "precision") if key in rest})
        data = Stream(samples(30 * rig.size)) if rest.pop("stream", False) else samples(30 * rig.size)
        loader = rig.loader(data, 4, **rest.pop("loader", {}))
        if rig.reference and "global_batch_size" in hetero:
            loader = torch.utils.data.DataLoader(data, 11)
        loss = (lambda *args: rows(*args).sum() / 10) if "loss_reduction" in hetero else in_place
        return train(fabric, mlp(), loader, loss, **rest)

    assert is_sliced(compare(ranks, scenario))


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 5), nn.Linear(5, 9)

    def forward(self, tokens):
        return self.head(self.embedding(tokens).cumsum(1).tanh())


def pad(items):
    return [pad_sequence(items, True, 0), pad_sequence(items, True, -100)]


def in_chunks(model, batch):
    logits, targets = model(batch[0])[:, :-1].flatten(0, 1), batch[1][:, 1:].flatten()
    pieces = [F.cross_entropy(*each, reduction="none") for each in zip(logits.split(5), targets.split(5), strict=True)]
    return torch.cat(pieces).sum() / (targets != -100).sum().clamp(min=1)


def over_padding(model, batch):
    return model(batch[0]).mean(1).square().mean()


@pytest.mark.parametrize("loss", [in_chunks, over_padding])
def test_padded_rows_are_sliced_unless_the_padding_reaches_the_loss(two_ranks, loss):
    def scenario(rig):
        texts = [torch.randint(1, 9, (2 + 5 * number % 11,)) for number in range(64)]
        return train(launched(rig), Tokens(), rig.loader(texts, 4, collate_fn=pad), loss, accumulate=2)

    assert is_sliced(compare(two_ranks, scenario, under_ddp=loss is over_padding)) == (loss is in_chunks)


class Recurrent(nn.Sequential):
    state = 0

    def forward(self, features):
        self.state = self.state / 2 + features.mean(0)
        return super().forward(features + self.state)


def negatives(model, batch):
    codes = model(batch[0])
    return F.cross_entropy(codes @ codes.T, torch.arange(len(codes), device=codes.device))


def carried(model, batch, memory=[]):  # noqa: B006
    outputs = model(batch[0] + (memory.pop() if memory and len(memory[0]) == len(batch[0]) else 0))
    memory[:] = [batch[0] / 2]
    return F.cross_entropy(outputs, batch[1])


def gathered(model, batch):
    features = [torch.empty_like(batch[0]) for _ in range(dist.get_world_size())]
    dist.all_gather(features, batch[0])
    return cross_entropy(model, [batch[0] - torch.cat(features).mean(0), batch[1]])


def from_a_hook(model, batch):
    features = []
    with model.module[1].register_forward_hook(lambda *args: features.append(args[2].abs() + 3)):
        loss = cross_entropy(model, batch)
    return loss + (features[0] @ features[0].T).mean() / 100


@dataclass
class Opaque:
    features: torch.Tensor


class Unpacking(nn.Sequential):
    def forward(self, given):
        return super().forward(given.features - given.features.mean(0))


class Dividing(nn.Sequential):
    def forward(self, features):
        return super().forward(features) / len(features)


MODELS = {"state": Recurrent, "an object": Unpacking, "a size in the model": Dividing}
WHOLE = {
    "a size before the sum": (
        lambda model, batch: (rows(model, batch) / len(batch[0])).sum(),
        "depends on the batch size",
    ),
    "a size in the model": (lambda model, batch: model(batch[0]).sum(), "depends on the batch size"),
    "an object": (lambda model, batch: cross_entropy(model, [Opaque(batch[0]), batch[1]]), "inside an object"),
    "features from a hook": (from_a_hook, "differs between the ranks"),
    "a root": (lambda *args: cross_entropy(*args).sqrt(), "cannot be seen"),
    "a root of a count": (
        lambda model, batch: rows(model, batch).sum() / (batch[1] + 1).sum().sqrt(),
        "cannot be seen",
    ),
    "a Python count": (lambda model, batch: rows(model, batch).sum() / max(1, int(batch[1].sum())), "cannot be seen"),
    "negatives": (negatives, "other samples"),
    "mixup": (lambda model, batch: cross_entropy(model, [batch[0] + batch[0].flip(0) / 3, batch[1]]), "other samples"),
    "a Python maximum": (
        lambda model, batch: cross_entropy(model, [batch[0] / batch[0].max().item(), batch[1]]),
        "depends on the batch size",
    ),
    "a branch": (
        lambda model, batch: cross_entropy(model, [batch[0].abs() if batch[0].sum() > 0 else batch[0], batch[1]]),
        "Python values",
    ),
    "a loop": (lambda model, batch: sum(each.square().mean() for each in model(batch[0])), "for each sample"),
    "a fixed size": (lambda model, batch: cross_entropy(model, [batch[0].view(4, FEATURES), batch[1]]), "on fewer"),
    "an earlier batch": (carried, "differs between the ranks"),
    "a gather": (gathered, "collective"),
    "state": (cross_entropy, "outlasts"),
}


@pytest.mark.parametrize("form", WHOLE)
def test_any_other_step_runs_as_under_ddp_and_says_why(two_ranks, form):
    loss, cause = WHOLE[form]

    def scenario(rig):
        carried.__defaults__[0].clear()
        model = MODELS.get(form, nn.Sequential)(*mlp())
        return train(launched(rig), model, rig.loader(samples(56 if form == "a fixed size" else 53), 4, True), loss)

    assert not is_sliced(compare(two_ranks, scenario, under_ddp=True))
    assert two_ranks.output.count(cause) == 1
    assert "reference: loader batch" in two_ranks.output


@pytest.mark.parametrize("kind", ["a lookahead", "two loaders", "no loader", "its own sampler", "a gather"])
def test_a_loop_that_takes_its_batches_in_another_way_runs_as_under_ddp(two_ranks, kind):
    def scenario(rig):
        fabric, model = launched(rig), mlp()
        model, optimizer = fabric.setup(model, sgd(model))
        first, second = (rig.loader(samples(99, seed), 4) for seed in (rig.rank if "own" in kind else 0, 5))
        first, second = fabric.setup_dataloaders(first, second, use_distributed_sampler="own" not in kind)
        batches, earlier = zip(first, second if kind == "two loaders" else range(99), strict=False), None
        for one, other in (
            [(fabric.to_device(samples(3, n + 9 * rig.rank)[:]), 0) for n in range(9)]
            if kind == "no loader"
            else batches
        ):
            used, earlier = earlier if kind == "a lookahead" else one, one
            if used is not None:
                loss = cross_entropy(model, used) + (cross_entropy(model, other) if kind == "two loaders" else 0)
                if kind == "a gather":
                    loss = loss + fabric.all_gather(model(used[0]), sync_grads=True).std()
                fabric.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
        return weights(model), [0]

    compare(two_ranks, scenario, under_ddp=True)
    assert 'as under "ddp"' in two_ranks.output


def test_two_models_with_evaluation_inside_the_step_and_a_penalty_from_autograd(ranks):
    def scenario(rig):
        fabric, encoder, head = launched(rig), mlp(), nn.Linear(CLASSES, CLASSES)
        (encoder, first), (head, second) = fabric.setup(encoder, sgd(encoder)), fabric.setup(head, sgd(head))
        loader, held_out = fabric.setup_dataloaders(rig.loader(samples(60 * rig.size), 4), rig.loader(samples(24), 4))
        sizes, scores = [], []
        for number, (features, targets, _) in enumerate(loader):
            if number % 5 == 4:
                with torch.no_grad():
                    scores.append(
                        fabric.all_reduce(sum(rows(encoder, each).sum() for each in held_out), reduce_op="sum")
                    )
            codes = encoder(features)
            second.zero_grad()
            fabric.backward(F.cross_entropy(head(codes.detach()), targets))
            second.step()
            first.zero_grad()
            loss = F.cross_entropy(head(codes), targets.where(targets != number % 5, -100))
            torch.autograd.grad(loss, codes, retain_graph=True)
            fabric.backward(loss)
            first.step()
            sizes.append(len(targets))
            scores.append(fabric.all_reduce(loss.detach()))
        return [weights(encoder), weights(head), torch.stack(scores).cpu()], sizes

    assert is_sliced(compare(ranks, scenario))


def test_a_break_logging_before_backward_and_an_iterator_that_one_rank_keeps_change_nothing(two_ranks):
    def scenario(rig):
        fabric, model, kept, sizes = launched(rig, "moving"), mlp(), [], []
        model, optimizer = fabric.setup(model, sgd(model))
        first, second = fabric.setup_dataloaders(*(rig.loader(samples(160, seed), 4) for seed in range(2)))
        for loader in (first, first, second):
            for number, batch in enumerate(iterator := iter(loader)):
                if number == 14:
                    break
                loss = in_place(model, batch)
                if number == 12:
                    fabric.all_reduce(loss)
                fabric.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
                sizes.append(len(batch[0]))
            kept += [iterator] * (rig.rank == 0 and not kept)
            del iterator
        return weights(model), sizes

    assert is_sliced(compare(two_ranks, scenario))


def test_earlier_models_and_the_data_of_an_evaluation_are_freed(two_ranks):
    def scenario(rig):
        fabric, weights_seen, most = launched(rig), [], 0
        for _ in range(3):
            model = mlp()
            weights_seen.append(weakref.ref(model[0].weight))
            model, optimizer = fabric.setup(model, sgd(model))
            for batch in fabric.setup_dataloaders(rig.loader(samples(16), 4)):
                fabric.backward(cross_entropy(model, batch))
                optimizer.step()
                with torch.no_grad():
                    held_out = [torch.from_numpy(np.ones((2, FEATURES), "float32")) for _ in range(200)]
                    assert all(model(fabric.to_device(each)).shape == (2, CLASSES) for each in held_out)
                    held_out = list(map(weakref.ref, held_out))
                most = max(most, sum(each() is not None for each in held_out))
        gc.collect()
        return weights_seen[0]() is None, most <= 64

    assert two_ranks.run(scenario) == [(True, True)] * 2


def test_a_line_search_sees_the_global_loss(two_ranks):
    def scenario(rig):
        fabric, model, sizes = launched(rig, precision="64-true"), nn.Linear(FEATURES, CLASSES), []
        model, optimizer = fabric.setup(
            model, torch.optim.LBFGS(model.parameters(), max_iter=2, line_search_fn="strong_wolfe")
        )
        for batch in fabric.setup_dataloaders(rig.loader(samples(400), 16)):

            def closure(batch=batch):
                optimizer.zero_grad()
                fabric.backward(loss := cross_entropy(model, batch))
                return loss

            optimizer.step(closure)
            sizes.append(len(batch[0]))
        return weights(model), sizes

    assert 24 in compare(two_ranks, scenario)[0]


def test_ranks_draw_their_own_dropout_masks_inside_a_closure(two_ranks):
    def scenario(rig):
        fabric, model, drawn = launched(rig), mlp(), []
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
        for batch in fabric.setup_dataloaders(rig.loader(samples(24), 4)):
            optimizer.step(
                lambda b=batch: (drawn.append(torch.rand(()).item()), fabric.backward(cross_entropy(model, b)))
            )
        return drawn

    first, second = two_ranks.run(scenario)
    assert len({*first, *second}) == 6


def test_a_step_that_cannot_be_sliced_any_more_stops_the_run_with_a_checkpoint(two_ranks):
    def scenario(rig, split="lopsided", count=200):
        steps = iter(range(99))

        def loss(model, batch):
            return negatives(model, batch) if next(steps) == 11 else cross_entropy(model, batch)

        return train(launched(rig, split), mlp(), rig.loader(samples(200), 4, sampler=range(count)), loss, epochs=1)

    two_ranks.refuse(scenario, "cannot run a step again", "other samples", "shares=[1, 1]")
    saved = torch.load(two_ranks.folder / "interrupted.ckpt")
    assert (saved["updates"], len(saved["optimizer"]["state"])) == (11, 4)
    torch.testing.assert_close(
        saved["model"], two_ranks.reference(lambda rig: scenario(rig, count=88))[0], check_device=False
    )
    assert two_ranks.output.count("fabric.load(") == 1
    two_ranks.run(lambda rig: scenario(rig, "equal"))


def test_dropout_differs_between_ranks_and_pythons_draws_do_not(two_ranks):
    def scenario(rig):
        draws = []

        def loss(model, batch):
            draws.append((random.random(), torch.rand(()).item()))
            return cross_entropy(model, batch)

        found, sizes = train(launched(rig), mlp(nn.Dropout(), nn.BatchNorm1d(8)), rig.loader(samples(400), 32), loss)
        return found, sizes, torch.tensor(draws), torch.rand(())

    first, second = two_ranks.run(scenario)
    torch.testing.assert_close(
        (first[0], first[2][:, 0], first[3]), (second[0], second[2][:, 0], second[3]), rtol=0, atol=0
    )
    assert (first[2][:, 1] != second[2][:, 1]).all()
    assert (48 in first[1], first[0]["2.num_batches_tracked"]) == (True, 14)
