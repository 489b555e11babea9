"""Losses are put together from random terms and split at random. No process but this one takes part."""

import sys
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from lightning_hetero.engine.pooling import BatchTotals, NotPoolable, SliceTerms, labelled, learn
from lightning_hetero.engine.terms import Graph
from lightning_hetero.engine.trace import Tracer

SAMPLES, TOKENS, CLASSES = 12, 3, 4
CLASS_WEIGHTS = torch.tensor([1.0, 5.0, 0.2, 2.0], dtype=torch.float64)


def each(out, labels):
    return F.cross_entropy(out.transpose(1, 2), labels, reduction="none")


MEANS = {
    "mean": lambda out, labels, w: out.square().mean(),
    "mse": lambda out, labels, w: F.mse_loss(out, out.detach().roll(1, 2)),
    "tokens": lambda out, labels, w: F.cross_entropy(out.flatten(0, 1), labels.flatten()),
    "class weights": lambda out, labels, w: F.cross_entropy(out.transpose(1, 2), labels, CLASS_WEIGHTS),
    "another ignore_index": lambda out, labels, w: F.nll_loss(out[:, 0], labels[:, 0].clamp(min=0), ignore_index=1),
    "mask": lambda out, labels, w: (each(out, labels) * (labels > 0)).sum() / (labels > 0).sum(),
    "selection": lambda out, labels, w: out[labels == 2].abs().mean(),
    "python count": lambda out, labels, w: (
        each(out, labels).sum() / int((labels >= 0).sum()) if labels.max() >= 0 else 0
    ),
    "by length": lambda out, labels, w: out.exp().sum() / len(out),
    "batchmean": lambda out, labels, w: F.kl_div(out.log_softmax(2), torch.full_like(out, 0.25), reduction="batchmean"),
    "loop": lambda out, labels, w: (
        sum(row.square().sum() / (1 + (y > 0).sum()) for row, y in zip(out, labels, strict=True)) / len(out)
    ),
    "penalty": lambda out, labels, w: w.square().sum(),
    "norm": lambda out, labels, w: w.norm(),
}
SUMS = {
    "sum": lambda out, labels, w: out.sin().sum(),
    "summed loss": lambda out, labels, w: F.cross_entropy(out.transpose(1, 2), labels, reduction="sum") / 7,
}


def in_place(term, _):
    term = term + 0.0
    term *= 3
    term -= 1
    return term


SCALINGS = {
    "none": lambda term, w: term,
    "times": lambda term, w: 0.3 * term,
    "over": lambda term, w: term / 4,
    "negated": lambda term, w: 1 - term,
    "learned": lambda term, w: torch.exp(-w[0, 0]) * term + w[0, 0],
    "stacked": lambda term, w: torch.stack([term + w[0, 1], 2 * term + w[0, 1]]).mean(),
    "cast": lambda term, w: (term + torch.zeros(1, dtype=torch.float64)).clone().sum(),
    "in place": in_place,
}


def data(seed):
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(SAMPLES, TOKENS, 5, generator=generator, dtype=torch.float64)
    labels = torch.randint(-2, CLASSES, (SAMPLES, TOKENS), generator=generator)
    # Every kind of label is in the probe's two parts. Later slices may have none.
    labels[[0, 1, 5, 6]] = torch.tensor([[2, 1, 3], [0, 2, -1], [2, 2, 2], [3, 0, 1]])
    weight = torch.randn(5, CLASSES, generator=generator, dtype=torch.float64).requires_grad_()
    return features, labels.where(labels >= 0, -100), weight


def traced(loss_of, features, labels, weight, rows):
    with Tracer(sys._getframe()) as tracer:
        loss = loss_of(features[rows] @ weight, labels[rows], weight)
    return len(labels[rows]), Graph(tracer.operations).terms(loss)


def learned(loss_of, *inputs):
    splits = [[slice(0, 8)], [slice(0, 5), slice(5, 8)]]
    runs = [[traced(loss_of, *inputs, rows) for rows in split] for split in splits]
    return learn([[SliceTerms(samples, terms.read()) for samples, terms in split] for split in runs], 1e-9)


@given(
    st.lists(
        st.tuples(st.sampled_from([*MEANS, *SUMS]), st.sampled_from(list(SCALINGS))),
        min_size=1,
        max_size=4,
        unique_by=lambda pair: pair[0],
    ),
    st.sets(st.integers(1, SAMPLES - 1), max_size=5),
    st.integers(1, 3),
    st.integers(0, 1000),
)
def test_the_slices_of_a_weighted_sum_of_terms_add_up_to_the_whole(recipe, cuts, loader_batches, seed):
    def loss_of(out, labels, weight, summed_over=1):
        loss = weight.sum() * 0
        for name, scaling in recipe:
            term = MEANS[name](out, labels, weight) if name in MEANS else SUMS[name](out, labels, weight)
            term = term / summed_over if name in SUMS and summed_over > 1 else term
            loss = loss + SCALINGS[scaling](term, weight)
        return loss

    recipe = [(name, "times" if name == "python count" else scaling) for name, scaling in recipe]
    features, labels, weight = inputs = data(seed)
    rules = learned(loss_of, *inputs)
    runs = [traced(loss_of, *inputs, slice(*pair)) for pair in pairwise([0, *sorted(cuts), SAMPLES])]
    # A count of 1 is told from a floor by running the step again, which is tested on real ranks.
    slices = [
        SliceTerms(n, [one._replace(is_clamped=False) for one in labelled(terms.read(), rules)]) for n, terms in runs
    ]
    totals = BatchTotals(slices, loader_batches)
    roots = [terms.reweighted(totals.divisors(own)) for (_, terms), own in zip(runs, slices, strict=True)]

    expected = loss_of(features @ weight, labels, weight, loader_batches)
    assert totals.is_consistent()
    assert totals.value() == pytest.approx(expected.item(), rel=1e-9, abs=1e-9)
    torch.testing.assert_close(torch.autograd.grad(sum(roots), weight), torch.autograd.grad(expected, weight))


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, out):
        ctx.save_for_backward(out)
        return out.square().sum() / out.numel()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2 * ctx.saved_tensors[0] / ctx.saved_tensors[0].numel()


def dice(out, labels, dims):
    chances, truth = out.softmax(2), F.one_hot(labels.clamp(min=0), CLASSES)
    return 1 - (2 * (chances * truth).sum(dims) / (chances + truth).sum(dims)).mean()


UNPOOLABLE = {
    "RMSE": lambda out, labels, w: out.square().mean().sqrt(),
    "batch Dice": lambda out, labels, w: dice(out, labels, (0, 1, 2)),
    "Dice by class": lambda out, labels, w: dice(out, labels, (0, 1)),
    "a product of means": lambda out, labels, w: out.mean() * out.square().mean(),
    "a maximum": lambda out, labels, w: out.max(),
    "a custom function": lambda out, labels, w: Fused.apply(out) + 1,
    "a batch's own mean": lambda out, labels, w: (out - out.mean(0)).square().mean(),
    "in-batch negatives": lambda out, labels, w: F.cross_entropy(out[:, 0] @ out[:, 1].T, torch.arange(len(out))),
    "a smoothed count": lambda out, labels, w: out.sum() / ((labels > 0).sum() + 2),
    "weights by position": lambda out, labels, w: (out.mean((1, 2)) * torch.arange(len(out))).mean(),
}


@pytest.mark.parametrize("name", UNPOOLABLE)
def test_anything_else_is_recognised(name):
    with pytest.raises(NotPoolable):
        learned(UNPOOLABLE[name], *data(0))
