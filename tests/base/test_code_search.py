import functools

import lightning as L
import pytest
import torch
from lightning.pytorch.utilities import grad_norm

from lightning_hetero.base.attributes import is_framework
from lightning_hetero.base.code_search import search
from support.faults import Stateful


def mentions(objects, name, is_skipped):
    return name in search(objects, is_skipped).names


def histograms(model):
    return [each.grad.histc() for each in model.parameters()]


class Tracker:
    def watch(self, model):
        return histograms(model)


def logged(method):
    @functools.wraps(method)
    def wrapper(*args):
        return method(*args)

    return wrapper


@pytest.mark.parametrize(
    "member",
    [
        lambda self: self.weight.grad,
        lambda self: getattr(self.weight, "grad"),  # noqa: B009
        lambda self: histograms(self),
        lambda self: grad_norm(self, 2),
        lambda self: torch.nn.utils.clip_grad_norm_(self.parameters(), 1),
        lambda self: Tracker().watch(self),
        property(lambda self: histograms(self)),
        staticmethod(histograms),
        logged(histograms),
    ],
)
def test_a_use_of_gradients_is_found(member):
    assert mentions([type("Model", (Stateful,), {"hook": member})()], "grad", is_framework)


def test_a_helper_that_was_passed_in_is_searched():
    (model := L.LightningModule()).tracker = Tracker()
    assert mentions([model], "grad", is_framework)


def test_ordinary_code_does_not_count():
    class Model(Stateful):
        @torch.no_grad()
        def average(self):
            self.requires_grad_(False).zero_grad()
            return torch.optim.AdamW(self.parameters()), torch.nn.functional.cross_entropy

    assert not mentions([Model(), L.pytorch.callbacks.ModelCheckpoint()], "grad", is_framework)


def test_a_search_from_some_methods_follows_only_what_they_call():
    class Model(L.LightningModule):
        def training_step(self):
            self.helper()

        def helper(self):
            return histograms(self)

        def on_train_end(self):
            return self.global_rank

    found = search([Model()], is_framework, ["training_step"])
    assert ("grad" in found.names, "global_rank" in found.names) == (True, False)
    assert histograms in [each.get() for each in found.variables.values()]
