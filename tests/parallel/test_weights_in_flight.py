"""A sharded optimizer's new weights arrive during the next forward pass. `test_recovery.py` has that with a loss."""

import copy
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightning_hetero.balance.ownership import Shard
from lightning_hetero.comm.world import World
from lightning_hetero.parallel.sharding import broadcasts
from support.models import Net, fitted, samples


@contextmanager
def late_weights():
    """A broadcast overwrites its target with NaN at once, and delivers only when it is waited for."""
    start = World.start_broadcast

    def start_late(world, flat, source):
        if world.rank == source:
            return start(world, flat, source)
        wait = start(world, arrived := torch.empty_like(flat), source)
        flat.fill_(torch.nan)
        return lambda: (wait(), flat.copy_(arrived))

    with (
        mock.patch.object(World, "start_broadcast", start_late),
        mock.patch.object(broadcasts, "assign_buckets", lambda tensors, _: [[each] for each in reversed(tensors)]),
        mock.patch.object(torch._dynamo.convert_frame, "FRAME_COUNTER", 0),
    ):
        yield


def unfinished(model):
    return len(model.trainer.strategy.run.sharding.broadcasts.in_flight._queue)


def scripted_sum(tensor: torch.Tensor):
    return tensor.sum()


READS = {
    "a kept list": lambda model: model.kept[-1].sum(),
    "a kept list's data": lambda model: model.kept[-1].data.sum(),
    "a keyword": lambda model: torch.cat(tensors=[model.kept[-1]]).sum(),
    "TorchScript": lambda model: torch.jit.script(scripted_sum)(model.layers[-1].bias),
    "torch.func": lambda model: torch.func.grad(lambda x: x.square().sum())(list(model.parameters())[-1]).sum(),
    "the state_dict": lambda model: model.layers.state_dict()["2.bias"].sum(),
    "a copy": lambda model: copy.deepcopy(model.kept[-1]).sum(),
    "a view": lambda model: model.view.sum(),
}


@pytest.mark.parametrize("read", READS)
def test_any_read_of_a_parameter_waits_for_its_new_values(three_ranks, read):
    class Reading(Net):
        def on_train_start(self):
            self.kept, self.read = list(self.parameters()), []
            self.view = self.kept[-1].detach() if read == "a view" else None

        def on_train_batch_start(self, *_):
            self.read.append(READS[read](self).item())

    def scenario(rig):
        trainer = rig.trainer("lopsided", hetero={"sharding": "optimizer"}, max_epochs=1)
        with late_weights():
            final = fitted(trainer, model := Reading(), rig.loader(samples(96), 4))
        assert {type(each) for each in model.parameters()} == {nn.Parameter}
        assert not hasattr(nn.Module.__getattr__, "__wrapped__")
        return final, model.read

    three_ranks.match_reference(scenario)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_first_layer_runs_while_the_last_is_in_flight(three_ranks, accumulation):
    def scenario(rig):
        model, counts = Net(), {}
        options = {"max_epochs": 1, "accumulate_grad_batches": accumulation, "gradient_clip_val": 0.5}
        trainer = rig.trainer("equal", hetero={"sharding": "optimizer"}, **options)

        def note(*_):
            counts.setdefault(trainer.global_step, unfinished(model))

        if not rig.reference:
            model.layers[1].register_forward_hook(note)
        with late_weights():
            final = fitted(trainer, model, rig.loader(samples(192), 4))
        # The replicas are compared at steps 1, 3 and 7, which needs all weights.
        assert rig.reference or all(counts[step] for step in (4, 5, 6)), counts
        return final

    three_ranks.match_reference(scenario)


def test_the_weights_are_whole_after_an_error_on_all_ranks(three_ranks):
    class Failing(Net):
        def on_train_batch_start(self, *_):
            if self.global_step == 6:
                raise KeyError("on all ranks")

    def scenario(rig):
        trainer, model = rig.trainer("equal", hetero={"sharding": "optimizer"}), Failing()
        with late_weights(), pytest.raises(KeyError):
            trainer.fit(model, rig.loader(samples(96), 4))
        assert {type(each) for each in model.parameters()} == {nn.Parameter}
        return [each.detach().cpu() for each in model.parameters()]

    three_ranks.match_reference(scenario)


@given(st.lists(st.tuples(st.integers(1, 15_000_000), st.integers(0, 2)), min_size=1, max_size=12), st.booleans())
def test_each_shard_is_sent_once_and_a_bounded_tail_is_overlapped(tensors, overlaps):
    views = [
        broadcasts.ShardView(None, number, None, Shard((0, 1), (owner,)), torch.empty(size, device="meta"))
        for number, (size, owner) in enumerate(tensors)
    ]
    awaited, overlapped = broadcasts.make_buckets(views, overlaps)
    assert sorted(each.group for bucket in awaited + overlapped for each in bucket) == list(range(len(views)))
    assert all(len({each.shard for each in bucket}) == 1 for bucket in awaited + overlapped)
    assert sum(each.weights.nbytes for bucket in overlapped for each in bucket) <= overlaps * 100 * 2**20
    firsts = [bucket[0].group for bucket in overlapped]
    assert firsts == sorted(firsts)
    assert all(bucket[0].group < min(firsts, default=len(views)) for bucket in awaited)
