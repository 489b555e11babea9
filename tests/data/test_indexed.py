import os
import random
import threading
from itertools import pairwise
from queue import Queue

import lightning as L
import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
    random_split,
)

from support.models import Net, fitted, global_batches, samples


def order_of(make_loader, **options):
    """A scenario that returns the indices that this rank trained on."""

    def scenario(rig):
        rig.trainer(**options).fit(model := Net(), make_loader(rig))
        return model.seen

    return scenario


def epoch(batches, number):
    return [index for (each, _), indices in batches.items() if each == number for index in indices]


WORKERS = {
    "no workers": {},
    "drop_last": {"drop_last": True},
    "workers": {"num_workers": 2},
    "persistent workers": {"num_workers": 1, "persistent_workers": True, "prefetch_factor": 4},
}


@pytest.mark.parametrize("name", WORKERS)
def test_every_global_batch_is_the_references(ranks, name):
    scenario = order_of(lambda rig: rig.loader(samples(151), 4, shuffle=True, **WORKERS[name]), max_epochs=3)
    seen = ranks.run(scenario)
    batches = global_batches(seen)
    assert batches == global_batches([ranks.reference(scenario)])
    assert len({len(indices) for _, _, indices in seen[0]}) >= 3
    if name != "drop_last":
        assert sorted(epoch(batches, 2)) == list(range(151))


def test_global_batches_hold_the_same_samples_as_under_ddp(two_ranks):
    def with_strategy(**options):
        def scenario(rig):
            L.seed_everything(7)
            return order_of(lambda rig: rig.loader(samples(48), 4, shuffle=True), **options)(rig)

        return {step: sorted(indices) for step, indices in global_batches(two_ranks.run(scenario)).items()}

    assert with_strategy() == with_strategy(strategy="ddp")


def test_ranks_may_prefetch_to_different_depths(three_ranks):
    three_ranks.match_reference(
        lambda rig: fitted(rig.trainer(), Net(), rig.loader(samples(200), 3, num_workers=rig.rank))
    )


def with_pid(batch):
    return [*default_collate(batch)[:2], torch.full((len(batch),), os.getpid())]


def test_persistent_workers_persist_and_then_stop(two_ranks):
    def scenario(rig):
        loader = rig.loader(samples(16), 4, num_workers=1, persistent_workers=True, collate_fn=with_pid)
        rig.trainer("equal", max_epochs=3).fit(model := Net(), loader)
        (worker,) = {pid for _, _, pids in model.seen for pid in pids}
        return worker != os.getpid(), psutil.pid_exists(worker)

    assert two_ranks.run(scenario) == [(True, False)] * 2


def test_an_order_longer_than_one_chunk(two_ranks):
    scenario = order_of(lambda rig: rig.loader(samples(1100), 1, shuffle=True), max_epochs=1, split="equal")
    assert global_batches(two_ranks.run(scenario)) == global_batches([two_ranks.reference(scenario)])


def test_global_batch_size(ranks):
    ranks.match_reference(
        lambda rig: fitted(
            rig.trainer(hetero={"global_batch_size": 7}), Net(), DataLoader(samples(30), 7 if rig.reference else 2)
        )
    )


def test_a_global_batch_smaller_than_the_world(three_ranks):
    three_ranks.match_reference(
        lambda rig: fitted(rig.trainer("measured", hetero={"global_batch_size": 2}), Net(), DataLoader(samples(15), 2))
    )


def test_a_collate_function_that_drops_samples(ranks):
    def collate(batch):
        kept = [sample for sample in batch if sample[2] % 12 > 2]
        return default_collate(kept) if kept else None

    ranks.match_reference(lambda rig: fitted(rig.trainer(), Net(), rig.loader(samples(60), 4, collate_fn=collate)))


def test_batches_whose_first_dimension_is_not_the_samples(two_ranks):
    class TimeMajor(Net):
        def training_step(self, batch):
            return self.loss((batch[0].T, batch[1][0]))

    def collate(batch):
        features, labels, _ = default_collate(batch)
        return features.T, labels.expand(6, -1)

    two_ranks.match_reference(
        lambda rig: fitted(rig.trainer(), TimeMajor(), rig.loader(samples(70), 8, collate_fn=collate))
    )


class Rotating:
    def __init__(self, count):
        self.count, self.epoch = count, None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([(5 * self.epoch - index) % self.count for index in range(self.count)])

    def __len__(self):
        return self.count


def test_a_sampler_keeps_its_order_and_gets_its_epoch(ranks):
    batches = global_batches(ranks.run(order_of(lambda rig: rig.loader(samples(31), 4, sampler=Rotating(31)))))
    for number in (0, 1):
        assert epoch(batches, number) == [(5 * number - index) % 31 for index in range(31)]


class PrivatelyRandom(Rotating):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(self.count))


@pytest.mark.parametrize(
    "make_sampler",
    [
        lambda: SubsetRandomSampler(range(40)),
        lambda: WeightedRandomSampler(torch.arange(1.0, 41), 40, replacement=False),
        lambda: PrivatelyRandom(40),
    ],
)
def test_a_random_sampler_makes_one_draw_even_unseeded(ranks, make_sampler):
    def scenario(rig):
        torch.seed()
        return order_of(lambda rig: rig.loader(samples(45), 4, sampler=make_sampler()))(rig)

    batches = global_batches(ranks.run(scenario))
    assert sorted(epoch(batches, 0)) == sorted(epoch(batches, 1)) == list(range(40))
    assert epoch(batches, 0) != epoch(batches, 1)


def test_a_sampler_with_its_own_generator_draws_what_it_would_alone(ranks):
    def scenario(rig):
        sampler = RandomSampler(range(40), replacement=True, generator=torch.Generator().manual_seed(3))
        return fitted(rig.trainer(), Net(), rig.loader(samples(40), 4, sampler=sampler))

    ranks.match_reference(scenario)


def test_an_endless_sampler(two_ranks):
    class Endless:
        def __iter__(self):
            while True:
                yield from range(19)

    two_ranks.match_reference(
        lambda rig: fitted(rig.trainer(max_steps=9), Net(), rig.loader(samples(19), 4, sampler=Endless()))
    )


def test_an_unseeded_random_split_is_the_same_on_every_rank(ranks):
    def scenario(rig):
        torch.seed()
        part, _ = random_split(samples(60), [30, 30])
        return order_of(lambda rig: rig.loader(part, 4), max_epochs=1)(rig), part.indices

    results = ranks.run(scenario)
    assert epoch(global_batches([seen for seen, _ in results]), 0) == results[0][1]


def test_data_made_in_a_loader_hook_is_the_same_on_every_rank(two_ranks):
    class Synthetic(Net):
        def train_dataloader(self):
            self.drawn = torch.rand(1).item()
            return DataLoader(samples(8), 2)

    def scenario(rig):
        torch.seed()
        rig.trainer(reload_dataloaders_every_n_epochs=1).fit(model := Synthetic())
        return model.drawn

    assert len(set(two_ranks.run(scenario))) == 1


def test_a_distributed_sampler_is_not_sharded_twice(ranks):
    def scenario(rig):
        data = samples(31)
        sampler = DistributedSampler(data, 1 if rig.reference else rig.size, rig.rank, seed=5)
        return fitted(rig.trainer(), Net(), rig.loader(data, 4, sampler=sampler))

    ranks.match_reference(scenario)


class Buckets:
    def __iter__(self):
        return iter([[3, 1, 4], [5], list(range(6, 20)), [0, 2], list(range(20, 27))])


@pytest.mark.parametrize("sized", [True, False])
def test_each_batch_of_a_batch_sampler_is_a_global_batch(ranks, sized):
    def scenario(rig):
        loader = DataLoader(samples(27), batch_sampler=list(Buckets()) if sized else Buckets())
        return fitted(rig.trainer(accumulate_grad_batches=2), Net(), loader)

    ranks.match_reference(scenario)


def test_the_stock_batch_sampler_grows_with_the_world_as_under_ddp(two_ranks):
    def scenario(rig):
        batches = BatchSampler(range(27), 8 if rig.reference else 4, drop_last=True)
        return fitted(rig.trainer(), Net(), DataLoader(samples(27), batch_sampler=batches))

    two_ranks.match_reference(scenario)


class Doubling(DataLoader):
    """Its constructor cannot be called again from its attributes, and it prefetches on a thread."""

    def __init__(self, parts):
        super().__init__(parts[0], batch_size=parts[1])

    def __iter__(self):
        queue, batches = Queue(3), super().__iter__()
        threading.Thread(target=lambda: [*map(queue.put, batches), queue.put(None)], daemon=True).start()
        while batch := queue.get():
            yield 2 * batch[0], *batch[1:]


def test_a_loader_subclass(ranks):
    ranks.match_reference(
        lambda rig: fitted(rig.trainer(), Net(), Doubling((samples(150), 4 * rig.size if rig.reference else 4)))
    )


def test_a_loader_that_ignores_its_batch_sampler_is_refused(two_ranks):
    class Wayward(DataLoader):
        def __iter__(self):
            yield self.dataset[:4]

    two_ranks.refuse(
        lambda rig: rig.trainer().fit(Net(), Wayward(samples(16), 4)), "Wayward", "use_distributed_sampler=False"
    )


@pytest.mark.parametrize(
    ("make_loader", "phrase"),
    [
        (lambda rank: DataLoader(samples(20 + rank), 4), "dataset length: rank 0 has 20 and rank 1 has 21"),
        (lambda rank: DataLoader(samples(20), 4 + rank), "shares="),
        (lambda rank: DataLoader(samples(20), 4) if rank else [samples(20)[:4]], "same kind of loader"),
    ],
)
def test_loaders_that_differ_between_ranks_are_refused(ranks, make_loader, phrase):
    ranks.refuse(lambda rig: rig.trainer().fit(Net(), make_loader(rig.rank)), phrase)


def test_global_batch_size_with_a_batch_sampler_is_refused(two_ranks):
    two_ranks.refuse(
        lambda rig: rig.trainer(hetero={"global_batch_size": 8}).fit(
            Net(), DataLoader(samples(27), batch_sampler=Buckets())
        ),
        "global_batch_size cannot be applied",
    )


@pytest.mark.parametrize("split", ["moving", "idle first", "lopsided"])
def test_no_slice_has_one_sample_unless_the_batch_has(ranks, split):
    class Squeezing(Net):
        def training_step(self, batch):
            assert len(batch[0]) > 1
            return self.loss(batch)

        validation_step = training_step

    def scenario(rig):
        loader = rig.loader(samples(48 * 3 + 4), 16)
        return fitted(rig.trainer(split), Squeezing(), loader, loader)

    ranks.match_reference(scenario)


def test_batch_size_one_never_collates_two_even_with_batch_norm(three_ranks):
    def one(items):
        assert len(items) == 1
        return [torch.stack([items[0][0], -items[0][0]]), items[0][1].repeat(2), items[0][2]]

    three_ranks.run(
        lambda rig: rig.trainer("measured").fit(Net(torch.nn.BatchNorm1d(8)), DataLoader(samples(5), 1, collate_fn=one))
    )
    assert "because batch_size is 1" in three_ranks.output


def test_each_call_of_the_trainer_draws_anew(two_ranks):
    def scenario(rig):
        loader = rig.loader(samples(100), 4, sampler=WeightedRandomSampler([1.0] * 100, 8))
        model = Net()
        for _ in range(3):
            rig.trainer("equal", max_epochs=1).fit(model, loader)
        return {tuple(indices) for _, _, indices in model.seen}

    assert len(two_ranks.run(scenario)[0]) == 3


@pytest.mark.parametrize("length", ["of the last pass", "of a new draw"])
def test_a_batch_sampler_whose_length_varies(ranks, length):
    class Budgeted:
        def __init__(self):
            self.rng = random.Random(3)
            self.batches = self.draw(self.rng)

        def draw(self, rng):
            edges = sorted({0, 60, *rng.sample(range(60), rng.randint(4, 8))})
            return [list(range(*pair)) for pair in pairwise(edges)]

        def __iter__(self):
            self.batches = self.draw(self.rng)
            return iter(self.batches)

        def __len__(self):
            return len(self.batches) if length == "of the last pass" else 9 + random.SystemRandom().randrange(3)

    def scenario(rig):
        trainer = rig.trainer("lopsided", max_epochs=6)
        return fitted(trainer, Net(), DataLoader(samples(60), batch_sampler=Budgeted())), trainer.global_step

    ranks.match_reference(scenario)


def test_a_sampler_that_goes_on_across_short_epochs_loses_nothing(two_ranks):
    class Endless:
        def __init__(self):
            self.indices = iter(range(5000))

        def __len__(self):
            return 5000

        def __iter__(self):
            return self.indices

    def scenario(rig):
        trainer = rig.trainer(limit_train_batches=2, max_epochs=3)
        return fitted(trainer, Net(), rig.loader(samples(5000), 4, sampler=Endless()))

    two_ranks.match_reference(scenario)


def test_a_change_to_the_trainers_loader_takes_effect(two_ranks):
    class Swapping(Net):
        def on_train_epoch_start(self):
            if self.current_epoch:
                self.trainer.train_dataloader.collate_fn = lambda items: default_collate(
                    [(-x, y, i) for x, y, i in items]
                )

    two_ranks.match_reference(lambda rig: fitted(rig.trainer(), Swapping(), rig.loader(samples(24), 4)))
