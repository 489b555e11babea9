"""Ranks that hold different data or settings are refused before the first step, and others are not."""

import os
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback
from torch.utils.data import ConcatDataset, DataLoader, Dataset, DistributedSampler, TensorDataset, random_split

from lightning_hetero.data import sketches
from support.models import Net, Stream, fitted, samples

NO_STEP = LambdaCallback(on_before_optimizer_step=lambda *_: pytest.fail("a step was made"))


class Wrapper(Dataset):
    def __init__(self, subset, transform=lambda *sample: sample):
        self.subset, self.transform = subset, transform

    def __len__(self):
        return len(self.subset)

    def __getitem__(self, index):
        return self.transform(*self.subset[index])


class Validated(Net):
    def __init__(self):
        super().__init__()
        self.validated = []

    def validation_step(self, batch):
        self.validated += batch[2].tolist()


@pytest.mark.parametrize(
    "wrap", [Wrapper, lambda part: ConcatDataset([Wrapper(each) for each in random_split(part, [0.5, 0.5])])]
)
@pytest.mark.parametrize("own_sampler", [False, True])
def test_an_unseeded_split_is_rank_0s_wherever_it_sits(two_ranks, wrap, own_sampler):
    def scenario(rig):
        torch.seed()
        parts = map(wrap, random_split(samples(96), [64, 32]))
        loaders = [DataLoader(each, 4, sampler=DistributedSampler(each) if own_sampler else None) for each in parts]
        trainer = rig.trainer(max_epochs=1, num_sanity_val_steps=0, use_distributed_sampler=not own_sampler)
        trainer.fit(model := Validated(), *loaders)
        return [index for _, _, indices in model.seen for index in indices] + model.validated

    assert sorted(index for each in two_ranks.run(scenario) for index in each) == list(range(96))


class Keyed(Wrapper):
    def __getitem__(self, key):
        return self.subset[int(key.removeprefix("sample "))]


def missing(*sample):
    raise FileNotFoundError


OTHER_DATA = {
    "another order": (lambda data: TensorDataset(*(each.flip(0) for each in data.tensors)), "dataset[0][0] is ["),
    "wrong labels": (lambda data: Wrapper(data, lambda x, y, index: (x, (y + 1) % 3, index)), "dataset[0][1] is"),
    "another half": (lambda data: Wrapper(data, lambda x, y, index: (x * (1 + (index > 15)), y, index)), "dataset[31]"),
    "missing files": (lambda data: Wrapper(data, missing), "raises FileNotFoundError on rank 1"),
}


@pytest.mark.parametrize("name", OTHER_DATA)
@pytest.mark.parametrize("stage", ["train", "validation"])
def test_other_data_is_refused_before_the_first_step(two_ranks, name, stage):
    change, phrase = OTHER_DATA[name]

    def scenario(rig):
        data = [samples(32), change(samples(32)) if rig.rank else samples(32)][:: 1 if stage == "validation" else -1]
        rig.trainer(callbacks=NO_STEP, num_sanity_val_steps=0).fit(Validated(), *(DataLoader(each, 4) for each in data))

    two_ranks.refuse(scenario, f"{stage} loaders hold different data", phrase, "rank 0", "rank 1", "another order")


def test_a_dataset_with_keys_of_its_own_is_compared_too(two_ranks):
    def scenario(rig):
        loader = DataLoader(Keyed(samples(32, rig.rank)), 4, sampler=[f"sample {index}" for index in range(32)])
        rig.trainer(callbacks=NO_STEP).fit(Net(), loader)

    two_ranks.refuse(scenario, "dataset['sample 0'][0]")


def test_wrong_labels_are_seen_beside_an_augmentation_with_its_own_generator(two_ranks):
    def scenario(rig):
        noise = np.random.default_rng(rig.rank)
        data = Wrapper(samples(32), lambda x, y, index: (x + noise.random(), (y + rig.rank) % 3, index))
        rig.trainer(callbacks=NO_STEP).fit(Net(), DataLoader(data, 4))

    two_ranks.refuse(scenario, "dataset[0][1] is")


def harmless(rig):
    own, picture = np.random.default_rng(rig.rank), np.random.default_rng(9).integers(3, 250, (3, 20, 20), np.uint8)
    (folder := rig.folder / str(rig.rank)).mkdir(exist_ok=True)
    (path := folder / "cat.png").touch()
    return {
        "global noise": lambda x, *rest: (x + random.random() + np.random.rand() + torch.randn(6), *rest),
        "its own flips": lambda x, *rest: (x.flip(0) if own.random() < 0.5 else x, *rest),
        "rare flips": lambda x, *rest: (x.flip(0) if own.random() < 0.1 else x, *rest),
        "rounding": lambda x, *rest: (x * (1 + 1e-4 * rig.rank), *rest),
        "another decoder": lambda *sample: (*sample, picture + (picture % 3 == 0) * np.uint8(rig.rank)),
        "paths": lambda *sample: (*sample, str(path)),
    }


@pytest.mark.parametrize(
    "name", ["global noise", "its own flips", "rare flips", "rounding", "another decoder", "paths"]
)
def test_noise_rounding_and_paths_are_no_cause(two_ranks, name):
    def scenario(rig):
        data = Wrapper(samples(32), harmless(rig)[name])
        rig.trainer(max_steps=2).fit(Net(), DataLoader(data, 4))
        for options in [{}, {"accumulate_grad_batches": 2}] if "flips" not in name else []:
            rig.trainer(max_steps=2, **options).fit(Net(), DataLoader(Stream(data), 4))

    two_ranks.run(scenario)
    assert "not compared" not in two_ranks.output


def test_the_check_reads_a_few_samples(two_ranks):
    class Endless(Dataset):
        reads = 0

        def __len__(self):
            return 10**12

        def __getitem__(self, index):
            self.reads += 1
            return samples(8)[index % 8]

    def scenario(rig):
        rig.trainer(max_steps=1).fit(Net(), DataLoader(data := Endless(), 4))
        return data.reads

    assert all(12 <= reads < 40 for reads in two_ranks.run(scenario))


class Opening(Dataset):
    """It must be read only in workers, each of which sets it up and opens its own file."""

    def __len__(self):
        return 32

    def __getitem__(self, index):
        assert self.set_up_by == os.getpid()
        return samples(32)[index]

    @staticmethod
    def set_up(_):
        torch.utils.data.get_worker_info().dataset.set_up_by = os.getpid()


def test_a_dataset_that_workers_read_is_never_read_by_the_rank_itself(two_ranks):
    def scenario(rig):
        loader = rig.loader(Opening(), 4, num_workers=1, worker_init_fn=Opening.set_up)
        return fitted(rig.trainer(max_epochs=1), Net(), loader)

    two_ranks.match_reference(scenario)
    assert "not compared" not in two_ranks.output
    assert "whole loader batches" not in two_ranks.output


@pytest.mark.parametrize("order", [range(64), torch.randperm(64, generator=torch.Generator().manual_seed(0)).tolist()])
def test_a_subset_that_is_a_ranks_shard_is_not_replaced_by_rank_0s(two_ranks, order):
    def scenario(rig):
        shard = Wrapper(torch.utils.data.Subset(samples(64), order[rig.rank :: 2]))
        rig.trainer(callbacks=NO_STEP).fit(Net(), DataLoader(shard, 4))

    two_ranks.refuse(scenario, "hold different data", "use_distributed_sampler=False")


@dataclass
class Graph:
    nodes: torch.Tensor


class Slotted:
    __slots__ = ("nodes",)

    def __init__(self, nodes):
        self.nodes = nodes


class Stored:
    """As PyTorch Geometric's, it keeps its arrays in a store that refers back to it."""

    def __init__(self, nodes):
        self._store = {"parent": self, "nodes": nodes}

    def __call__(self):
        yield from self._store


class OnObjects(Net):
    def training_step(self, batch):
        nodes = [each._store["nodes"] if isinstance(each, Stored) else each.nodes for each in batch]
        return self(torch.stack(nodes).to(self.device)).mean()

    def transfer_batch_to_device(self, batch, *_):
        return batch


@pytest.mark.parametrize("kind", [Graph, Slotted, Stored])
def test_a_stream_of_objects_that_shards_itself_is_refused(two_ranks, kind):
    def scenario(rig):
        stream = Stream([kind(each[0]) for each in samples(32)][rig.rank :: 2])
        rig.trainer(callbacks=NO_STEP).fit(OnObjects(), DataLoader(stream, 4, collate_fn=list))

    two_ranks.refuse(scenario, "read different samples", "stream='sharded'")


@pytest.mark.parametrize("divided", [True, False])
def test_objects_are_said_to_be_the_same_only_if_they_are(two_ranks, divided):
    def scenario(rig):
        data = [Stored(each[0]) for each in samples(16)]
        loader = DataLoader(data, 4, sampler=DistributedSampler(data) if divided else None, collate_fn=list)
        rig.trainer(use_distributed_sampler=False, max_epochs=1).fit(OnObjects(), loader)

    two_ranks.run(scenario)
    assert ("every rank read the same first batch" in two_ranks.output) != divided


@given(st.integers(0, 99), st.integers(1, 3000), st.floats(1e-3, 1e4), st.floats(-2, 2))
def test_an_array_is_like_itself_when_rounded_and_unlike_any_other(seed, size, scale, offset):
    first, other = (np.random.default_rng(seed).normal(offset, 1, (2, size + 3)) * scale).astype(np.float32)
    own = [sketches.sketch(first)]
    assert not sketches.differences(
        own, [sketches.sketch(torch.from_numpy(first).half().float() if scale > 0.1 else first)]
    )
    assert sketches.differences(own, [sketches.sketch(other)]) == [(0, "")]


class Configured(Net):
    def __init__(self, rate=0.1, decay=0.9, **hparams):
        super().__init__()
        self.save_hyperparameters(hparams)
        self.rate, self.decay = rate, decay

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.rate)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, self.decay)]


@pytest.mark.parametrize(
    ("model", "trainer", "phrase"),
    [
        ({"rate": 0.2}, {}, "The optimizer's lr is 0.1 on rank 0 but 0.2 on rank 1"),
        ({"decay": 0.5}, {}, "gamma is 0.9 on rank 0 but 0.5 on rank 1"),
        ({"loss": {"kind": "l1"}}, {}, "hyperparameter loss.kind is 'l2' on rank 0 but 'l1' on rank 1"),
        ({"lora_rank": 16}, {}, "lora_rank is 8 on rank 0 but 16 on rank 1"),
        ({}, {"gradient_clip_val": 1.0}, "gradient_clip_val=...) is None on rank 0 but 1.0 on rank 1"),
        ({}, {"accumulate_grad_batches": 2}, "accumulate_grad_batches=...) is 1 on rank 0 but 2 on rank 1"),
        ({}, {"max_epochs": 3}, "max_epochs=...) is 2 on rank 0 but 3 on rank 1"),
        ({}, {"callbacks": GradientAccumulationScheduler({0: 2})}, "accumulate_grad_batches is 1 on rank 0 but 2"),
    ],
)
def test_another_setting_is_refused_with_both_values(two_ranks, model, trainer, phrase):
    def scenario(rig):
        module = Configured(**{"loss": {"kind": "l2"}, "lora_rank": 8} | (model if rig.rank else {}))
        rig.trainer(**{"callbacks": NO_STEP} | (trainer if rig.rank else {})).fit(module, rig.loader(samples(16), 4))

    two_ranks.refuse(scenario, phrase)


def test_a_machines_own_settings_may_differ(two_ranks):
    def scenario(rig):
        own = {"data_dir": "ab"[rig.rank], "vocab": f"/mnt/{rig.rank}/v.txt", "numWorkers": rig.rank}
        own |= {"targets": ["q_proj", "k_proj"][:: 1 - 2 * rig.rank]}
        own |= {"where": ("cuda:0", "cpu")[rig.rank], "name": f"run-20240101-12000{rig.rank}"}
        return fitted(rig.trainer(), Configured(**own), rig.loader(samples(16), 4, num_workers=rig.rank))

    two_ranks.match_reference(scenario)


def test_a_random_plain_attribute_is_rank_0s_and_one_from_setup_is_a_ranks_own(two_ranks):
    class Projecting(Net):
        def __init__(self):
            super().__init__()
            self.projection, self.order = torch.randn(6, 6), [np.random.permutation(6)]

        def setup(self, stage):
            self.own = getattr(self, "own", torch.tensor(self.global_rank))

        def forward(self, features):
            return self.layers(features[:, self.order[0]] @ self.projection.to(self.device))

    def scenario(rig):
        torch.manual_seed(2**40 + rig.rank), np.random.seed(rig.rank)
        model, data = Projecting(), TensorDataset(*samples(16).tensors)
        for _ in range(2):
            rig.trainer().fit(model, rig.loader(data, 4))
        assert model.own == rig.rank
        return model.layers.cpu().state_dict()

    two_ranks.match_reference(scenario)
