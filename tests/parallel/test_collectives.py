from collections import namedtuple

import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from torch import nn

from support.models import Net, Stream, fitted, samples


@pytest.mark.parametrize("split", ["moving", "idle first", "equal"])
@pytest.mark.parametrize("rows", ["all", "own"])
def test_a_contrastive_loss(ranks, split, rows):
    class Contrastive(Net):
        def everyones(self, tensor):
            return tensor if self.trainer.world_size == 1 else self.all_gather(tensor, sync_grads=True).flatten(0, 1)

        def training_step(self, batch):
            queries, keys, indices = self(batch[0]), self(batch[0].flip(1)), batch[2]
            all_keys, all_indices = self.everyones(keys), self.everyones(indices)
            if rows == "all":
                queries, indices = self.everyones(queries), all_indices
            targets = (indices[:, None] == all_indices).float()
            return nn.functional.cross_entropy(queries @ all_keys.T, targets)

    ranks.match_reference(lambda rig: fitted(rig.trainer(split), Contrastive(), rig.loader(samples(49), 4)))


@pytest.mark.parametrize(
    ("shares", "rows", "scalars"),
    [([1, 1, 1], (3, 4, 6), (3,)), ([1, 2, 3], (1, 12, 6), (3,)), ([1, 0, 1], (2, 6, 6), (2,))],
)
def test_the_layout_of_all_gather(three_ranks, shares, rows, scalars):
    class Gathering(Net):
        def training_step(self, batch):
            self.gathered = [self.all_gather(each).cpu() for each in (batch[0], batch[0].sum(), batch[2] % 2 == 0)]
            return self.loss(batch)

    def scenario(rig):
        rig.trainer(shares).fit(model := Gathering(), rig.loader(samples(12), 4))
        return model.gathered

    for features, sums, flags in three_ranks.run(scenario):
        assert (features.shape, sums.shape) == (rows, scalars)
        assert torch.equal(features.flatten(0, 1), samples(12)[:][0])
        assert torch.equal(flags.flatten(), torch.arange(12) % 2 == 0)


def test_tensors_that_differ_past_the_first_dimension_are_refused(two_ranks):
    class Ragged(Net):
        def test_step(self, batch):
            self.all_gather(torch.zeros(2, 1 + self.global_rank))

    two_ranks.refuse(lambda rig: rig.trainer("equal").test(Ragged(), rig.loader(samples(8), 4)), "pad the others")


class Predicting(Net):
    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return {"logits": self(batch[0]), "indices": batch[2]}


def joined(outputs):
    return {name: torch.cat([output[name] for output in outputs]) for name in ("logits", "indices")}


@pytest.mark.parametrize("split", ["moving", "idle first"])
@pytest.mark.parametrize("count", [1, 50])
def test_predict_returns_everything_in_order_on_every_rank(ranks, split, count):
    def scenario(rig):
        loaders = [rig.loader(samples(count), 3, drop_last=True), rig.loader(Stream(samples(20)), 2)]
        return [joined(outputs) for outputs in rig.trainer(split).predict(Predicting(), loaders)]

    assert ranks.match_reference(scenario)[0]["indices"].tolist() == list(range(count))


def test_a_prediction_writer_gets_true_indices_and_nothing_borrowed(ranks):
    class Writer(BasePredictionWriter):
        def __init__(self):
            super().__init__("batch_and_epoch")
            self.by_batch, self.by_epoch = [], []

        def write_on_batch_end(self, trainer, model, prediction, batch_indices, *_):
            assert prediction["indices"].tolist() == batch_indices
            self.by_batch += batch_indices

        def write_on_epoch_end(self, trainer, model, predictions, batch_indices):
            assert [each["indices"].tolist() for each in predictions] == batch_indices[0]
            self.by_epoch = [index for indices in batch_indices[0] for index in indices]

    def scenario(rig):
        trainer = rig.trainer(callbacks=(writer := Writer()))
        assert (
            trainer.predict(Predicting(), rig.loader(samples(61), 3, num_workers=1), return_predictions=False) is None
        )
        assert writer.by_batch == writer.by_epoch
        return writer.by_batch

    assert sorted(index for own in ranks.run(scenario) for index in own) == list(range(61))


@pytest.mark.parametrize("split", ["lopsided", "idle first"])
def test_lists_of_unequal_length_are_gathered_whole(ranks, split):
    class Listing(Net):
        def __init__(self):
            super().__init__()
            self.steps, self.each = [], []

        def validation_step(self, batch):
            self.steps.append({"index": batch[2]})
            self.each.extend(batch[2].tolist())

        def on_validation_epoch_end(self):
            gathered = self.all_gather({"steps": self.steps, "each": self.each})
            indices = torch.cat([step["index"].flatten() for step in gathered["steps"]])
            self.found = [sorted(indices.tolist()), sorted(torch.cat(gathered["each"]).tolist())]

    def scenario(rig):
        rig.trainer(split).validate(model := Listing(), rig.loader(samples(25), 4), verbose=False)
        return model.found

    assert ranks.run(scenario) == [[list(range(25))] * 2] * ranks.size


def test_predictions_of_a_local_class_and_a_writer_with_its_own_hook(ranks):
    class Writer(BasePredictionWriter):
        written = 0

        def on_predict_batch_end(self, trainer, model, outputs, *_):
            self.written += len(outputs.indices)

    class Named(Net):
        def predict_step(self, batch):
            return namedtuple("Output", "indices")(batch[2])

    def scenario(rig):
        outputs = rig.trainer("idle first", callbacks=(writer := Writer())).predict(Named(), rig.loader(samples(25), 4))
        assert torch.cat([each.indices for each in outputs]).tolist() == list(range(25))
        return writer.written

    assert sum(ranks.run(scenario)) == 25


def test_a_loader_that_is_left_alone_gives_each_rank_its_own_predictions(two_ranks):
    class Indices(Net):
        def predict_step(self, batch):
            return batch[2]

    def scenario(rig):
        return torch.cat(
            rig.trainer(use_distributed_sampler=False).predict(Indices(), rig.loader(samples(7), 2))
        ).tolist()

    assert two_ranks.run(scenario) == [list(range(7))] * 2
