"""A map-style loader with ``batch_size=None`` has its items dealt out as loader batches."""

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from support.models import Net, fitted, samples, weights


def loader_of(kind, count, **options):
    data = samples(count)
    if kind == "ready-made":
        return DataLoader([data[start : start + 4] for start in range(0, count, 4)], batch_size=None, **options)
    return DataLoader(data, batch_size=None, sampler=BatchSampler(SequentialSampler(data), 4, False), **options)


class Summing(Net):
    def validation_step(self, batch):
        self.log("rows", float(len(batch[0])), reduce_fx="sum")
        self.log("loss", self.loss(batch))

    def predict_step(self, batch):
        return batch[2]


@pytest.mark.parametrize(("kind", "workers"), [("ready-made", 0), ("batch sampler", 0), ("batch sampler", 1)])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_each_item_is_trained_on_once_as_by_one_process(ranks, kind, workers, accumulation):
    def scenario(rig):
        trainer = rig.trainer(accumulate_grad_batches=accumulation * (rig.size if rig.reference else 1))
        trainer.fit(model := Summing(), loader_of(kind, 46, num_workers=workers), loader_of(kind, 26))
        predicted = torch.cat(trainer.predict(model, loader_of(kind, 26)))
        return weights(model), dict(rig.trainer().validate(model, loader_of(kind, 26), verbose=False)[0]), predicted

    assert ranks.match_reference(scenario)[1]["rows"] == 26


def test_a_window_is_balanced_and_shuffled_batches_cover_each_row_once(two_ranks):
    def scenario(rig):
        data, model = samples(64), Net()
        loader = DataLoader(data, batch_size=None, sampler=BatchSampler(RandomSampler(data), 4, False))
        rig.trainer([3, 1], accumulate_grad_batches=4, max_epochs=1).fit(model, loader)
        return [index for _, _, indices in model.seen for index in indices]

    fast, slow = two_ranks.run(scenario)
    assert (len(fast), sorted(fast + slow)) == (48, list(range(64)))


def test_a_batch_sampler_that_divides_the_data_itself_is_left_alone(two_ranks):
    def scenario(rig):
        data, model = samples(32), Net()
        loader = DataLoader(data, batch_size=None, sampler=BatchSampler(DistributedSampler(data), 4, False))
        rig.trainer(max_epochs=1).fit(model, loader)
        return [index for _, _, indices in model.seen for index in indices]

    assert sorted(index for each in two_ranks.run(scenario) for index in each) == list(range(32))


class Joining(DataLoader):
    """As scvi-tools' for semi-supervised models."""

    def __init__(self, loaders):
        self.loaders = loaders
        super().__init__(loaders[0])

    def __len__(self):
        return len(self.loaders[0])

    def __iter__(self):
        return (first for first, _ in zip(*self.loaders, strict=True))


@pytest.mark.parametrize("sampler", [RandomSampler, DistributedSampler])
def test_a_loader_that_joins_loaders_trains_each_row_once(two_ranks, sampler):
    def scenario(rig):
        data, model = samples(32), Net()
        inner = [DataLoader(data, batch_size=None, sampler=BatchSampler(sampler(data), 4, False)) for _ in range(2)]
        rig.trainer(max_epochs=1).fit(model, Joining(inner))
        return [index for _, _, indices in model.seen for index in indices]

    assert sorted(index for each in two_ranks.run(scenario) for index in each) == list(range(32))


def test_a_global_batch_size_is_refused(two_ranks):
    two_ranks.refuse(
        lambda rig: fitted(rig.trainer(hetero={"global_batch_size": 8}), Net(), loader_of("ready-made", 16)),
        "batch_size=None",
    )
