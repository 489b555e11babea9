import pytest
import torch
import torchmetrics as tm
from lightning.pytorch import Callback
from torchmetrics import MeanMetric, classification

from support.models import CLASSES, Net, Recorder, samples


class Rows(tm.Metric):
    """A list state with no reduction, as detection metrics have."""

    def __init__(self):
        super().__init__()
        self.add_state("rows", [], dist_reduce_fx=None)

    def update(self, logits, labels):
        self.rows.extend(logits)

    def compute(self):
        return torch.stack(self.rows).sum() + len(self.rows)


def collection(prefix):
    metrics = {
        "accuracy": classification.MulticlassAccuracy(CLASSES, average="micro"),
        "f1": classification.MulticlassF1Score(CLASSES),
        "precision": classification.MulticlassPrecision(CLASSES),
        "auroc": classification.MulticlassAUROC(CLASSES),
        "rows": Rows(),
    }
    return tm.MetricCollection(metrics, prefix=prefix)


class Measured(Net):
    def __init__(self):
        super().__init__()
        self.training_metrics, self.validation_metrics = collection("train_"), collection("val_")
        self.pearson, self.sometimes = tm.PearsonCorrCoef(), tm.SumMetric()

    def training_step(self, batch):
        self.training_metrics(self(batch[0]).softmax(1), batch[1])
        self.log_dict(self.training_metrics, on_step=True, on_epoch=True, prog_bar=True)
        self.pearson.update(batch[0][:, 0], batch[0][:, 1])
        if 7 in batch[2]:
            self.sometimes.update(3.0)
            self.log("sometimes", self.sometimes, on_step=False, on_epoch=True)
        return self.loss(batch)

    def on_train_epoch_end(self):
        self.log("pearson", self.pearson.compute())
        self.pearson.reset()

    def validation_step(self, batch):
        self.validation_metrics.update(self(batch[0]).softmax(1), batch[1])

    def on_validation_epoch_end(self):
        self.log_dict(self.validation_metrics.compute())
        self.validation_metrics.reset()


@pytest.mark.parametrize("split", ["moving", "idle first"])
@pytest.mark.parametrize("validation", [1, 23])
def test_metrics_and_collections(ranks, split, validation):
    def scenario(rig):
        logger = Recorder()
        trainer = rig.trainer(split, logger=logger, log_every_n_steps=1, enable_progress_bar=True)
        trainer.fit(Measured(), rig.loader(samples(49), 4), rig.loader(samples(validation, seed=1), 2))
        return logger.values

    assert len(ranks.match_reference(scenario)) == 18


def test_a_callbacks_metric_that_is_computed_and_reset_inside_steps(ranks):
    class Windowed(Callback):
        def __init__(self):
            self.mean, self.values = tm.MeanMetric(), []

        def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
            self.mean.update(batch[0][:, 0].cpu())
            if batch_idx % 2:
                self.values.append(self.mean.compute())
                self.mean.reset()

    def scenario(rig):
        rig.trainer(callbacks=(windowed := Windowed())).fit(Net(), rig.loader(samples(72), 3))
        return windowed.values

    ranks.match_reference(scenario)


def test_a_metric_computed_on_one_rank_is_an_error_and_not_a_hang(two_ranks):
    class OneSided(Measured):
        def on_train_epoch_end(self):
            if self.global_rank == 0:
                self.pearson.compute()

    two_ranks.refuse(
        lambda rig: rig.trainer().fit(OneSided(), rig.loader(samples(16), 4)),
        "rank 0 is computing PearsonCorrCoef while rank 1 is in on_train_epoch_end",
    )


@pytest.mark.parametrize("split", ["lopsided", "idle first"])
def test_a_mean_metric_of_each_batchs_loss(ranks, split):
    class Averaging(Net):
        def __init__(self):
            super().__init__()
            self.called, self.updated, self.weighted = (MeanMetric() for _ in range(3))

        def validation_step(self, batch):
            self.called(loss := self.loss(batch))
            self.updated.update(float(loss))
            self.weighted.update(loss, weight=len(batch[0]))
            self.log_dict({name: getattr(self, name) for name in ("called", "updated", "weighted")})

    ranks.match_reference(
        lambda rig: rig.trainer(split).validate(Averaging(), rig.loader(samples(53), 8), verbose=False)
    )
