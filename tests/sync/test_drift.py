from unittest import mock

import pytest
import torch

from lightning_hetero.comm.world import World
from lightning_hetero.sync import drift
from support.models import Net, fitted, samples


def state_of(model):
    momenta = [state["momentum_buffer"] for state in model.trainer.optimizers[0].state.values()]
    return torch.cat([each.detach().flatten().cpu() for each in [*model.parameters(), *momenta]])


@pytest.mark.parametrize("where", ["weight", "optimizer"])
def test_one_flipped_bit_is_repaired_at_the_next_interval_and_at_the_end(ranks, where):
    class Perturbed(Net):
        def on_train_batch_end(self, *_):
            if self.global_rank == 1 and self.global_step in (2, 6):
                weight = self.layers[0].weight
                target = weight.data if where == "weight" else self.optimizers().state[weight]["momentum_buffer"]
                target.view(torch.int32)[0, 0] ^= 64
            self.states.append(state_of(self))

    def scenario(rig):
        (model := Perturbed()).states = []
        with mock.patch.object(drift, "INTERVAL", 4):
            rig.trainer("lopsided", max_steps=7).fit(model, rig.loader(samples(96), 4))
        return [*model.states, state_of(model)]

    first, second = ranks.run(scenario)[:2]
    assert [torch.equal(*pair) for pair in zip(first, second, strict=True)] == [1, 0, 0, 1, 1, 0, 0, 1]
    assert "more than rounding" not in ranks.output


def test_a_difference_beyond_rounding_is_reported(two_ranks):
    class Meddling(Net):
        def on_train_epoch_end(self):
            self.layers[0].weight.data *= 1 + self.global_rank

    two_ranks.match_reference(lambda rig: fitted(rig.trainer(max_epochs=1), Meddling(), rig.loader(samples(16), 4)))
    assert "layers.0.weight differed between ranks by more than rounding" in two_ranks.output


def test_equal_replicas_send_nothing(two_ranks):
    def scenario(rig):
        with mock.patch.object(drift, "INTERVAL", 1), mock.patch.object(World, "copy_from", autospec=True) as copy:
            rig.trainer(max_steps=5).fit(Net(), rig.loader(samples(96), 4))
        return sum(len(call.args[2]) for call in copy.call_args_list)

    assert two_ranks.run(scenario) == [4, 4]
