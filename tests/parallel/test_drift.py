from unittest import mock

import pytest
import torch

from lightning_hetero.comm.world import World
from lightning_hetero.parallel import drift
from support.models import Net, fitted, samples


def state_of(model):
    momenta = [state["momentum_buffer"] for state in model.trainer.optimizers[0].state.values()]
    return torch.cat([each.detach().flatten().cpu() for each in [*model.parameters(), *momenta]])


@pytest.mark.parametrize("where", ["weight", "optimizer"])
def test_one_flipped_bit_is_repaired_at_the_next_comparison_and_at_the_end(ranks, where):
    class Perturbed(Net):
        def on_train_batch_end(self, *_):
            if self.global_rank == 1 and self.global_step in (4, 10):
                weight = self.layers[0].weight
                target = weight.data if where == "weight" else self.optimizers().state[weight]["momentum_buffer"]
                target.view(torch.int32)[0, 0] ^= 64
            self.states.append(state_of(self))

    def scenario(rig):
        (model := Perturbed()).states = []
        rig.trainer("lopsided", max_steps=11).fit(model, rig.loader(samples(144), 4))
        return [*model.states, state_of(model)]

    first, second = ranks.run(scenario)[:2]
    unequal = [step for step, pair in enumerate(zip(first, second, strict=True), 1) if not torch.equal(*pair)]
    assert unequal == [4, 5, 6, 7, 10, 11]
    assert "more than rounding" not in ranks.output


def test_unlike_devices_are_left_to_round_until_the_interval(mixed):
    class Perturbed(Net):
        def on_train_batch_end(self, *_):
            self.layers[0].weight.data *= 1 + 1e-6 * (self.global_rank and self.global_step == 1)
            if self.trainer.is_global_zero:
                torch.randn(3, device=self.device)

    def scenario(rig):
        def note(world, source, tensors, *args):
            copies.extend([trainer.global_step] * bool(tensors))
            return stock(world, source, tensors, *args)

        copies, stock, trainer = [], World.copy_from, rig.trainer(max_steps=10)
        with mock.patch.object(drift, "INTERVAL", 8), mock.patch.object(World, "copy_from", note):
            trainer.fit(Perturbed(), rig.loader(samples(96), 4))
        return [step for step in copies if 0 < step < 10]

    assert mixed.run(scenario) == [[8], [8]]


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
