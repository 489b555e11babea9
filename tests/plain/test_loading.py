"""Which worker calls ``get_batch``, and that the batches are those of one process whichever does."""

import os
import random
import threading
import time

import numpy as np
import pytest
import torch

from lightning_hetero.data import batch_source_feed
from lightning_hetero.data.batch_source import BatchSource
from lightning_hetero.plain import DistributedTrainer
from support.plain import InTurn, Noise, Parts, config, match_one_process, note, noted, rank

STEPS = 20


def counted(kind, folder):
    class Counted(kind):
        def get_batch(self, batch_size, device):
            note(folder, "calls", batch_size)
            return super().get_batch(batch_size, device)

    return Counted


class Arrays(Noise):
    def __init__(self):
        self.inputs = np.random.default_rng(0).normal(size=(500, 10)).astype("float32")

    def get_batch(self, batch_size, device):
        time.sleep(0.03 * (rank() is not None))
        return self.inputs[np.random.randint(500, size=batch_size)], random.choices(range(3), k=batch_size)


class Slow(Noise):
    def get_batch(self, batch_size, device):
        time.sleep(0.03 * (rank() is not None))
        return super().get_batch(batch_size, device)


@pytest.mark.parametrize("kind", [Slow, Arrays])
def test_workers_take_turns_to_load_random_batches(kind, tmp_path):
    match_one_process(Parts(), counted(kind, tmp_path), config(3), [STEPS])
    # Each loads the first two batches, the second of them twice, and a third of the others.
    assert list(map(len, noted(tmp_path, "calls"))) == [9, 9, 9]


class Shuffled(Arrays):
    def get_batch(self, batch_size, device):
        np.random.shuffle(self.inputs)
        return self.inputs[:batch_size].copy(), np.arange(batch_size) % 3


class OwnGenerator(Noise):
    def __init__(self):
        self.generator = torch.Generator().manual_seed(1)

    def get_batch(self, batch_size, device):
        return torch.randn(batch_size, 10, generator=self.generator), torch.randint(3, (batch_size,))


class Curriculum(Noise):
    """Its state has no effect on the first batches."""

    def __init__(self):
        self.progress = {"calls": 0}

    def get_batch(self, batch_size, device):
        self.progress["calls"] += 1
        inputs, targets = super().get_batch(batch_size, device)
        return inputs * (1 + self.progress["calls"] // 10), targets


@pytest.mark.parametrize("kind", [InTurn, Shuffled, OwnGenerator, Curriculum])
def test_every_worker_loads_each_batch_of_a_loader_with_state(kind, tmp_path):
    match_one_process(Parts(), counted(kind, tmp_path), config(3), [STEPS // 2] * 2, tolerance=1e-4)
    assert list(map(len, noted(tmp_path, "calls"))) == [STEPS] * 3


class InDataset(InTurn, torch.utils.data.Dataset):
    pass


class Generated(Noise):
    """It opens what cannot be pickled."""

    batches = None

    def get_batch(self, batch_size, device):
        source = InTurn()
        self.batches = self.batches or (source.get_batch(batch_size, device) for _ in range(99))
        return next(self.batches)


@pytest.mark.parametrize("kind", [InDataset, Generated])
def test_a_loader_goes_on_from_its_position_in_the_next_call(kind):
    match_one_process(Parts(), kind, config(3), [2, 5, 2])


def test_a_position_outside_the_loader_is_found(monkeypatch):
    class Outside(InTurn):
        position = property(
            lambda _: int(os.environ.get("PLAIN_POSITION", 0)),
            lambda _, value: os.environ.update(PLAIN_POSITION=str(value)),
        )

    monkeypatch.setenv("PLAIN_POSITION", "0")
    match_one_process(Parts(), Outside, config(3), [10])


@pytest.mark.parametrize("seed", range(3))
def test_a_loader_that_changes_only_now_and_then(seed, tmp_path):
    class Shards(Slow):
        shard = 1

        def __getstate__(self):
            return {"shard": self.shard}

        def get_batch(self, batch_size, device):
            inputs, targets = super().get_batch(batch_size, device)
            self.lock = threading.Lock()
            if random.random() < 0.25:
                self.shard += 1
            return inputs / self.shard, targets

    torch.manual_seed(seed + 3)
    trainer, _ = match_one_process(Parts(), Shards, config(3), [STEPS, 5])
    assert trainer._state.batches.loader.shard > 2


def test_workers_stop_taking_turns_if_sending_is_slower_than_loading(tmp_path):
    class SlowLink(Noise):
        def get_batch(self, batch_size, device):
            if rank() is not None and not hasattr(batch_source_feed, "fast"):
                batch_source_feed.fast = batch_source_feed.dumps

                def slowly(value):
                    batch_source_feed.dumps = vars(batch_source_feed).pop("fast")
                    time.sleep(0.1)
                    return batch_source_feed.dumps(value)

                batch_source_feed.dumps = slowly
            return super().get_batch(batch_size, device)

    match_one_process(Parts(), counted(SlowLink, tmp_path), config(3), [STEPS])
    assert list(map(len, noted(tmp_path, "calls"))) == [3 + 2 + 12] * 3


def test_batches_that_differ_between_workers_are_refused():
    class Unseeded(Noise):
        def get_batch(self, batch_size, device):
            return np.random.default_rng().normal(size=(batch_size, 10)).astype("float32"), [0] * batch_size

    with pytest.raises(ValueError, match="get_batch gives different samples on ranks 0 and 1"):
        DistributedTrainer(Parts(), Unseeded(), config(3)).train(5)


@pytest.mark.parametrize(
    "change",
    [
        lambda loader: loader.tensor.add_(1),
        lambda loader: setattr(loader, "tensor", loader.tensor.clone()),
        lambda loader: np.random.shuffle(loader.array),
        lambda loader: random.shuffle(loader.names),
        lambda loader: loader.cache.update({-1: 0}),
        lambda loader: next(loader.iterator),
    ],
)
def test_a_fingerprint_shows_each_kind_of_change(change):
    loader = Noise()
    vars(loader).update(tensor=torch.zeros(5000), array=np.arange(5000), names=list(map(str, range(5000))))
    vars(loader).update(cache=dict.fromkeys(range(5000)), iterator=iter(range(9)))
    before = (source := BatchSource(loader, 0)).fingerprint()
    assert source.fingerprint().digest == before.digest
    change(loader)
    assert source.fingerprint().digest != before.digest
