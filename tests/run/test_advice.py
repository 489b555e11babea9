from types import SimpleNamespace
from unittest import mock

import pytest

from lightning_hetero import HeteroStrategy
from lightning_hetero.comm.backends import RankLocation
from lightning_hetero.lightning.run import advice
from lightning_hetero.monitor.clock import Timing
from lightning_hetero.monitor.step_timing import StepTiming
from support.models import Net


@pytest.mark.parametrize(
    ("second", "megabits", "waiting", "names_nccl"),
    [
        ("cuda:0", 25_000, 0.5, [True]),
        ("cuda:0", 1000, 0.5, [False]),
        ("cpu", 25_000, 0.5, [False]),
        ("cuda:0", 25_000, 0.05, []),
    ],
    ids=["a fast link", "the link is the limit", "no GPU", "little waiting"],
)
def test_one_line_names_nccl_where_it_would_be_much_faster(second, megabits, waiting, names_nccl):
    places = [RankLocation(node, "Linux", device, "NCCL 2") for node, device in enumerate(["cuda:0", second])]
    world, said = SimpleNamespace(backend="bridge", places=places, is_one_node=False), []
    trainer = SimpleNamespace(accumulate_grad_batches=1, lightning_module=Net(), optimizers=[])
    adviser = advice.BottleneckAdvisor(trainer, world, SimpleNamespace(say=said.append), HeteroStrategy().settings)
    with mock.patch.object(advice, "link_speed", return_value=megabits):
        for _ in range(30):
            adviser.record([StepTiming(8, Timing(0.5, waiting), True)] * 2)
    assert ["set HETERO_ENCRYPT=0 on every machine" in each for each in said] == names_nccl


@pytest.mark.parametrize(
    ("local_steps", "is_automatic", "phrases"),
    [
        (1, True, ['local_steps="auto") could make steps up to 4.0 times as fast, by exchanging weights less often']),
        (1, False, []),
        (4, True, ['for their weights. HeteroStrategy(local_steps="auto") could make steps up to 4.0 times as fast']),
        ("auto", True, []),
    ],
)
def test_a_slow_link_names_local_steps_with_their_gain(local_steps, is_automatic, phrases):
    world, said = SimpleNamespace(backend="gloo", is_one_node=False), []
    trainer = SimpleNamespace(accumulate_grad_batches=1, lightning_module=Net(), optimizers=[])
    trainer.lightning_module.automatic_optimization = is_automatic
    settings = HeteroStrategy(local_steps=local_steps).settings
    adviser = advice.BottleneckAdvisor(trainer, world, SimpleNamespace(say=said.append), settings)
    for _ in range(30):
        adviser.record([StepTiming(8, Timing(0.5, 1.5), True)] * 2)
    named = [each for each in said if "local_steps" in each]
    assert all(phrase in each for phrase, each in zip(phrases, named, strict=True))
