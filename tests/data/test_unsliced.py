import pytest
from torch.utils.data import DataLoader, DistributedSampler, Subset

from support.models import Net, Stream, fitted, samples

# Each rank's batches: unequal in size and in number.
BATCHES = [[range(5), range(5, 10), range(10, 12)], [range(12, 14), range(14, 16)], []]


def own_loader(kind, rank):
    data, batches = samples(16), BATCHES[rank]
    if kind == "use_distributed_sampler=False":
        return DataLoader(Subset(data, [index for batch in batches for index in batch]), 2 if rank else 5)
    made = [data[list(batch)] for batch in batches]
    if kind == "batch_size=None":
        return DataLoader(Stream(made), batch_size=None)

    class Plain:
        def __iter__(self):
            return iter(made)

    return Plain()


@pytest.mark.parametrize("kind", ["use_distributed_sampler=False", "batch_size=None", "is not a DataLoader"])
def test_a_loader_left_alone_is_weighted_by_its_real_batches(ranks, kind):
    def scenario(rig):
        if rig.reference:
            steps = [
                [index for own in BATCHES for batch in own[step : step + 1] for index in batch] for step in range(3)
            ]
            loader = DataLoader(samples(16), batch_sampler=steps)
        else:
            loader = own_loader(kind, rig.rank)
        trainer = rig.trainer(use_distributed_sampler="sampler" not in kind, accumulate_grad_batches=2)
        return fitted(trainer, Net(), loader)

    ranks.match_reference(scenario)
    assert ranks.output.count("balancing is off") == 1
    assert kind in ranks.output


def test_a_sampler_that_shards_in_its_own_way_is_left_alone(two_ranks):
    class Halves(DistributedSampler):
        def __iter__(self):
            return iter(range(8 * self.rank, 8 * self.rank + 8))

    def scenario(rig):
        data = samples(16)
        if rig.reference:
            return fitted(
                rig.trainer(),
                Net(),
                DataLoader(data, 8, sampler=[*range(4), *range(8, 12), *range(4, 8), *range(12, 16)]),
            )
        return fitted(rig.trainer(), Net(), DataLoader(data, 4, sampler=Halves(data, 2, rig.rank)))

    two_ranks.match_reference(scenario)
    assert "its Halves divides the data" in two_ranks.output


def test_ranks_that_read_the_same_data_are_warned(two_ranks):
    two_ranks.run(lambda rig: rig.trainer(use_distributed_sampler=False).fit(Net(), DataLoader(samples(8), 4)))
    assert "every rank read the same first batch" in two_ranks.output
