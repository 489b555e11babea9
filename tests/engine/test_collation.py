"""Micro-batches are made by the user's collate function, whatever a batch looks like."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence
from torch.utils.data import default_collate

from support.models import Net, Stream, samples, weights


class Indexed(Net):
    """Targets are rows of ``[image index, value]``, as in detection."""

    @staticmethod
    def collate(items):
        features, labels, _ = default_collate(items)
        return features, torch.stack([torch.arange(len(items)).flip(0), labels.flip(0)], 1)

    def loss(self, batch):
        return F.cross_entropy(self(batch[0])[batch[1][:, 0]], batch[1][:, 1])


class Unsorted(Net):
    @staticmethod
    def collate(items):
        features, labels, _ = default_collate(items)
        order = features[:, 0].argsort()
        return features[order], labels, order.argsort()

    def loss(self, batch):
        return F.cross_entropy(self(batch[0])[batch[2]], batch[1])


class TimeFirst(Net):
    collate = staticmethod(default_collate)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        batch[0] = batch[0].T
        return batch

    def loss(self, batch):
        return F.cross_entropy(self(batch[0].T), batch[1])


class SharedVector(Net):
    """With shares of 3:1, the vector is as long as the larger."""

    @staticmethod
    def collate(items):
        return *default_collate(items)[:2], torch.linspace(0.5, 2, 6)

    def loss(self, batch):
        return F.cross_entropy(self(batch[0] * batch[2]), batch[1])


class Graphs(Net):
    @staticmethod
    def collate(items):
        sizes = torch.tensor([1 + int(index) % 3 for _, _, index in items])
        features, labels, _ = default_collate(items)
        return {
            "nodes": features.repeat_interleave(sizes, 0),
            "graph": torch.repeat_interleave(sizes),
            "labels": labels,
        }

    def loss(self, batch):
        nodes = self(batch["nodes"])
        return F.cross_entropy(
            nodes.new_zeros(len(batch["labels"]), 3).index_add(0, batch["graph"], nodes), batch["labels"]
        )


class Packed(Net):
    @staticmethod
    def collate(items):
        rows = [features.expand(1 + int(index) % 3, -1) for features, _, index in items]
        return pack_sequence(rows, enforce_sorted=False), default_collate(items)[1]

    def loss(self, batch):
        return F.cross_entropy(self(pad_packed_sequence(batch[0])[0].sum(0)), batch[1])


@pytest.mark.parametrize(
    "kind", [Indexed, Unsorted, TimeFirst, SharedVector, Graphs, Packed], ids=lambda each: each.__name__
)
@pytest.mark.parametrize("why", ["a cap", "a cap on a stream", "out of memory"])
def test_any_batch_can_run_as_micro_batches(two_ranks, kind, why):
    class Model(kind):
        def training_step(self, batch):
            labels = batch["labels"] if isinstance(batch, dict) else batch[1]
            if len(labels) > 2 and self.trainer.world_size > 1:
                raise torch.OutOfMemoryError
            self.log("loss", loss := self.loss(batch), batch_size=len(labels))
            return loss

        validation_step = training_step

    def scenario(rig):
        data = Stream(samples(32)) if "stream" in why else samples(32)
        loader, model = rig.loader(data, 4, collate_fn=kind.collate), Model()
        trainer = rig.trainer("lopsided", hetero={"max_batch_size": 2 if "cap" in why else None})
        trainer.fit(model, loader)
        return weights(model), trainer.validate(model, loader, verbose=False)

    two_ranks.match_reference(scenario)
    assert "whole loader batches" not in two_ranks.output
