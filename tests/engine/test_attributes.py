from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from lightning_hetero.base import attributes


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
    attributes.set_paths([new], wanted, torch.device("cpu"))
    assert vars(new.settings["phase"]) == {"name": "main", "weights": [1, 2, 3]}
    assert (new[0].scale, new[0].training, new.training, new.later.item()) == (2, False, True, 1)
    assert held.tolist() == [1, 1]
