from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from lightning_hetero.engine import attributes
from lightning_hetero.recovery.tallies import Tallies


class Ranks:
    """Each exchange gives this rank's value, and what the others would hold."""

    rank = 0

    def __init__(self, *others):
        self.others = list(others)

    def exchange(self, _, value):
        return [value, *self.others]


def own_to_a_rank(changes, samples, others=None):
    owner = SimpleNamespace(steps=0, rows=0, correct=0, outputs=[], epochs=[1])
    channel = Ranks()
    (tallies := Tallies(channel, lambda: [owner])).start_epoch()

    def found():
        return {path: value for path, value, _ in attributes.walk([owner])}

    if others:
        vars(owner).update(changes | others)
        channel.exchange = lambda _, value: channel.others.append(value) or [value]
        tallies.own_to_a_rank(found(), samples)
        del channel.exchange
    vars(owner).update(changes)
    return {path[1] for path in tallies.own_to_a_rank(found(), samples)}


def test_what_a_rank_has_collected_from_its_own_samples_is_not_given_to_a_new_one():
    changes = {"steps": 3, "rows": 12, "correct": 7, "outputs": [4, 5, 6]}
    assert own_to_a_rank(changes, 12, {"correct": 5, "outputs": [7, 8, 9]}) == {"rows", "correct", "outputs"}
    assert own_to_a_rank(changes, 12) == {"rows", "outputs"}


def test_values_reach_the_same_places_in_another_process():
    def made():
        model = nn.Sequential(nn.Linear(2, 2))
        model.settings = {"phase": SimpleNamespace(name="warm-up", weights=[1, 2])}
        model[0].scale, model.shadow = np.float32(1), [torch.zeros(2)]
        return model

    live, new = made(), made()
    live.settings["phase"].name, live[0].scale, live.later = "main", np.float32(2), torch.ones(1)
    live.settings["phase"].weights.append(3)
    live.shadow[0] += 1
    live[0].eval()
    held = new.shadow[0]
    found = {path: value for path, value, _ in attributes.walk([live])}
    wanted = {path: each for path, each in found.items() if attributes.is_plain(each) or type(each) is torch.Tensor}
    attributes.scatter([new], wanted, torch.device("cpu"))
    assert vars(new.settings["phase"]) == {"name": "main", "weights": [1, 2, 3]}
    assert (new[0].scale, new[0].training, new.training, new.later.item()) == (2, False, True, 1)
    assert held.tolist() == [1, 1]
