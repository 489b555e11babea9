import itertools
import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate, get_worker_info

from support.models import Net, Stream, fitted, global_batches, samples, weights

UNEVEN = [range(61), range(61, 80)]


@pytest.mark.parametrize(
    "options",
    [{}, {"drop_last": True}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True, "drop_last": True}],
    ids=str,
)
def test_a_shared_stream_gives_the_references_batches(ranks, options):
    def scenario(rig):
        model, loader = Net(), rig.loader(Stream(samples(97), UNEVEN), 3, **options)
        rig.trainer().fit(model, loader)
        return weights(model), model.seen

    results, (expected, seen) = ranks.run(scenario), ranks.reference(scenario)
    assert global_batches([seen for _, seen in results]) == global_batches([seen])
    assert len({len(indices) for _, _, indices in results[0][1]}) >= 3
    torch.testing.assert_close(results[0][0], expected)


def test_worker_init_fn_finds_the_stream(two_ranks):
    def take_half(worker):
        get_worker_info().dataset.dataset = Subset(samples(40), range(20 * worker, 20 * worker + 20))

    two_ranks.match_reference(
        lambda rig: fitted(rig.trainer(), Net(), rig.loader(Stream(None), 3, num_workers=2, worker_init_fn=take_half))
    )


def test_an_endless_stream_is_read_only_as_far_as_needed(two_ranks):
    class Endless(IterableDataset):
        read = 0

        def __iter__(self):
            for sample in itertools.cycle(samples(17)):
                self.read += 1
                yield sample

    def scenario(rig):
        final = fitted(rig.trainer(max_steps=10), Net(), rig.loader(stream := Endless(), 4))
        assert stream.read <= 11 * 8
        return final

    two_ranks.match_reference(scenario)


def test_a_stream_with_a_length(two_ranks):
    class Sized(Stream):
        def __len__(self):
            return len(self.dataset)

    def scenario(rig):
        trainer = rig.trainer(limit_train_batches=0.8)
        return fitted(trainer, Net(), rig.loader(Sized(samples(45)), 4)), trainer.estimated_stepping_batches

    two_ranks.match_reference(scenario)


def test_a_stream_that_shuffles_with_the_global_generator(ranks):
    class Shuffled(Stream):
        def __iter__(self):
            return (self.dataset[index] for index in random.sample(range(40), 40))

    def scenario(rig):
        rig.trainer().fit(model := Net(), rig.loader(Shuffled(samples(40)), 4))
        return model.seen

    order = [index for indices in global_batches(ranks.run(scenario)).values() for index in indices]
    assert sorted(order[:40]) == sorted(order[40:]) == list(range(40))
    assert order[:40] != order[40:]


def test_a_loader_subclass_over_a_stream(two_ranks):
    class Doubling(DataLoader):
        def __iter__(self):
            return ((2 * batch[0], *batch[1:]) for batch in super().__iter__())

    two_ranks.match_reference(
        lambda rig: fitted(rig.trainer(), Net(), Doubling(Stream(samples(45)), 8 if rig.reference else 4))
    )


@pytest.mark.parametrize("difference", ["samples", "length"])
def test_streams_that_differ_are_refused(ranks, difference):
    def scenario(rig):
        data = (
            samples(48, seed=rig.rank)
            if difference == "samples"
            else Subset(samples(48), range(48 - 24 * bool(rig.rank)))
        )
        rig.trainer().fit(Net(), rig.loader(Stream(data), 4))

    ranks.refuse(scenario, "stream='sharded'")


SHARDS = [range(40), range(40, 68), range(0)]


def test_shards_of_10_7_and_0_batches_finish_together(three_ranks):
    def scenario(rig):
        data = samples(68)
        if rig.reference:
            steps = [[index for shard in SHARDS for index in shard[4 * step : 4 * step + 4]] for step in range(10)]
            return fitted(rig.trainer(), Net(), DataLoader(data, batch_sampler=steps))
        loader = DataLoader(Stream(Subset(data, SHARDS[rig.rank])), 4)
        return fitted(rig.trainer("equal", hetero={"stream": "sharded"}), Net(), loader)

    three_ranks.match_reference(scenario)


def test_each_rank_reads_its_shard_at_its_planned_size(two_ranks):
    def scenario(rig):
        loader = DataLoader(
            Stream(Subset(samples(68), SHARDS[rig.rank])), 4, collate_fn=lambda batch: default_collate(batch)
        )
        rig.trainer([3, 1], hetero={"stream": "sharded"}, max_epochs=1).fit(model := Net(), loader)
        return [indices for _, _, indices in model.seen]

    first, second = two_ranks.run(scenario)
    assert [len(batch) for batch in first] == [6] * 6 + [4]
    assert [len(batch) for batch in second] == [2] * 14
    assert list(itertools.chain(*first, *second)) == list(range(68))


def test_a_shard_with_no_share_is_refused(two_ranks):
    two_ranks.refuse(
        lambda rig: rig.trainer([1, 0], hetero={"stream": "sharded"}).fit(Net(), DataLoader(Stream(samples(8)), 2)),
        "every rank must read its shard",
    )
