import time

import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from support.models import Net, Recorder, Stream, fitted, samples, weights
from support.releases import since


class Joint(Net):
    def training_step(self, batch):
        parts = batch.values() if isinstance(batch, dict) else batch
        return sum(self.loss(part) for part in parts if part is not None)


@pytest.mark.parametrize("mode", ["min_size", "max_size_cycle", "max_size"])
@pytest.mark.parametrize("streamed", [False, True], ids=["indexed", "one streamed"])
def test_combined_loaders_with_ragged_ends(ranks, mode, streamed):
    def scenario(rig):
        short = Stream(samples(29, seed=1)) if streamed else samples(29, seed=1)
        loaders = {"long": rig.loader(samples(100), 6, shuffle=True), "short": rig.loader(short, 4)}
        return fitted(rig.trainer(), Joint(), CombinedLoader(loaders, mode))

    ranks.match_reference(scenario)


def test_a_list_of_loaders_with_workers(two_ranks):
    def scenario(rig):
        loaders = [rig.loader(samples(150), 4, num_workers=1), rig.loader(samples(50, seed=1), 8)]
        return fitted(rig.trainer(), Joint(), loaders)

    two_ranks.match_reference(scenario)


def test_a_combined_loader_can_be_passed_again(two_ranks):
    def scenario(rig):
        model, loaders = Joint(), CombinedLoader([rig.loader(samples(32), 4), rig.loader(samples(16), 2)])
        rig.trainer().fit(model, loaders)
        return fitted(rig.trainer(), model, loaders)

    two_ranks.match_reference(scenario)


def test_mixing_sliced_and_unsliced_loaders_is_refused(two_ranks):
    two_ranks.refuse(
        lambda rig: rig.trainer().fit(Joint(), [DataLoader(samples(8), 2), DataLoader(Stream([samples(8)[:2]]), None)]),
        "cannot combine",
    )


class Validated(Net):
    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True)


@pytest.mark.parametrize(
    "options",
    [
        {"limit_train_batches": 3, "limit_val_batches": 2},
        {"limit_train_batches": 0.5, "limit_val_batches": 0.5},
        {"overfit_batches": 2},
        {"fast_dev_run": 3},
        {"val_check_interval": 2, "accumulate_grad_batches": 3},
        {"val_check_interval": 0.5},
        {"val_check_interval": 4, "check_val_every_n_epoch": None},
        {"max_steps": 8},
    ],
    ids=str,
)
def test_loop_limits(ranks, options):
    def scenario(rig):
        logger, model = Recorder(), Validated()
        trainer = rig.trainer(logger=logger, **options)
        train = rig.loader(samples(67), 4, shuffle="overfit_batches" not in options)
        trainer.fit(model, train, rig.loader(samples(25, seed=1), 2))
        return weights(model), logger.values, trainer.global_step, trainer.estimated_stepping_batches

    ranks.match_reference(scenario)


def test_reloaded_loaders_may_change_size(ranks):
    def scenario(rig):
        class Growing(Net):
            def train_dataloader(self):
                return rig.loader(samples(30 + 7 * self.current_epoch), 2 + self.current_epoch, shuffle=True)

        return fitted(rig.trainer(reload_dataloaders_every_n_epochs=1, max_epochs=3), Growing())

    ranks.match_reference(scenario)


@since("lightning", "2.6")
def test_validation_by_time_starts_on_all_ranks_together(ranks):
    class Skewed(Validated):
        validated_at = ()

        def on_train_batch_end(self, *_):
            time.sleep(0.03 * self.global_rank)

        def on_validation_start(self):
            self.validated_at += (self.global_step,)

    def scenario(rig):
        model, trainer = Skewed(), rig.trainer(val_check_interval={"milliseconds": 80}, num_sanity_val_steps=0)
        trainer.fit(model, rig.loader(samples(96), 4), rig.loader(samples(8), 4))
        return model.validated_at

    (steps,) = set(ranks.run(scenario))
    assert len(steps) >= 2


def test_ending_an_epoch_from_on_train_batch_start(two_ranks):
    class Short(Net):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 else None

    two_ranks.match_reference(lambda rig: fitted(rig.trainer(), Short(), rig.loader(samples(80), 4, num_workers=1)))


def test_the_trainers_loader_is_an_ordinary_one(two_ranks):
    """A callback may read it on one rank, and gets what it would on one device."""

    class Peeking(Net):
        def on_train_epoch_start(self):
            if self.trainer.is_global_zero:
                self.peeked = next(iter(self.trainer.train_dataloader))[2]

    def scenario(rig):
        rig.trainer().fit(model := Peeking(), rig.loader(samples(20), 4))
        return getattr(model, "peeked", None)

    assert torch.equal(two_ranks.run(scenario)[0], torch.arange(8))


def test_a_step_that_takes_the_iterator_is_refused(two_ranks):
    class Pulling(Net):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

    two_ranks.refuse(lambda rig: rig.trainer().fit(Pulling(), rig.loader(samples(8), 2)), "Take `batch` instead")


def test_prepare_data_runs_once_before_the_others_read(ranks):
    def scenario(rig):
        class Downloading(Net):
            def prepare_data(self):
                time.sleep(0.3)
                with (rig.folder / "data").open("a") as file:
                    file.write("written ")

            def setup(self, stage):
                self.read = (rig.folder / "data").read_text()

        rig.trainer(max_steps=1).fit(model := Downloading(), rig.loader(samples(8), 2))
        return model.read

    assert ranks.run(scenario) == ["written "] * ranks.size
