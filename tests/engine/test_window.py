"""With accumulation, whole loader batches are dealt out over the window."""

import time
from datetime import timedelta
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader, default_collate

from support.models import Net, Recorder, Stream, fitted, samples, weights


class Tokens(Net):
    """A sample has from one to five labels that count, as a padded row has."""

    def loss(self, batch):
        labels = batch[1][:, None].where(torch.arange(5, device=self.device) <= batch[2][:, None] % 5, -100)
        return F.cross_entropy(self(batch[0])[:, :, None].expand(-1, -1, 5), labels)

    def training_step(self, batch, batch_idx):
        self.seen.append((batch_idx, batch[2].tolist()))
        self.log("loss", loss := self.loss(batch), on_epoch=True, sync_dist=True, batch_size=len(batch[0]))
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


@pytest.mark.parametrize("split", ["moving", "lopsided", "idle first"])
@pytest.mark.parametrize(("batch_size", "cap"), [(1, None), (2, None), (4, 2)])
def test_updates_and_logs_are_those_of_ddp_with_a_short_last_window(ranks, split, batch_size, cap):
    def scenario(rig):
        options = {"accumulate_grad_batches": 4, "gradient_clip_val": 0.3, "val_check_interval": 7}
        trainer = rig.trainer(
            split, logger=(logger := Recorder()), log_every_n_steps=1, hetero={"max_batch_size": cap}, **options
        )
        data = samples(22 * batch_size * rig.size)
        trainer.fit(
            model := Tokens(), rig.loader(data, batch_size, True), rig.loader(samples(12 * rig.size), batch_size)
        )
        assert rig.ddp or {len(indices) for _, indices in model.seen} <= {cap or batch_size}
        return weights(model), logger.values, trainer.global_step

    assert ranks.match_ddp(scenario)[2] == 12
    assert "whole loader batches" not in ranks.output
    assert "in windows of 4" in ranks.output


def test_a_stream_is_dealt_as_a_dataset_is(ranks):
    def scenario(data):
        return lambda rig: fitted(rig.trainer(accumulate_grad_batches=3), Tokens(), DataLoader(data, 2))

    torch.testing.assert_close(ranks.run(scenario(Stream(samples(101)))), ranks.run(scenario(samples(101))))


def test_streams_that_differ_inside_a_window_are_refused_before_the_update(two_ranks):
    def scenario(rig):
        data = Stream([samples(40)[index + (rig.rank and index > 8)] for index in range(32)])
        updates = LambdaCallback(on_before_optimizer_step=lambda *_: pytest.fail("an update was made"))
        rig.trainer(accumulate_grad_batches=4, callbacks=updates).fit(Tokens(), DataLoader(data, 2))

    two_ranks.refuse(scenario, "read different samples")


def test_what_each_rank_runs_and_what_the_hooks_see(two_ranks):
    class Hooked(Tokens):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.note((batch_idx, self.trainer.strategy.batch_is_borrowed, outputs["loss"].isfinite().item()))

        def on_after_backward(self):
            assert self.layers[0].weight.grad is not None

    def scenario(rig):
        model, ends = Hooked(), []
        model.note = ends.append
        (trainer := rig.trainer([3, 1], accumulate_grad_batches=4, max_steps=1)).fit(model, rig.loader(samples(8), 1))
        return [index for index, _ in model.seen], ends, trainer.strategy.plan.batch_sizes

    fast, slow = two_ranks.run(scenario)
    assert fast == ([0, 0, 1, 2, 2, 3], [(index, False, True) for index in range(4)], (6, 2))
    assert slow == ([1, 3], [(index, index % 2 == 0, True) for index in range(4)], (6, 2))


@pytest.mark.parametrize("streamed", [False, True], ids=["indexed", "streamed"])
def test_ranks_exchange_as_often_in_a_long_window_as_in_a_short_one(two_ranks, streamed):
    def scenario(rig):
        def exchanges(accumulation):
            counts, data = [], samples(2 * 6 * accumulation)
            note = LambdaCallback(
                on_before_optimizer_step=lambda trainer, *_: counts.append(trainer.strategy.run.world.channel.exchanges)
            )
            options = {"accumulate_grad_batches": accumulation, "max_epochs": 1, "max_time": "00:01:00:00"}
            timed = ModelCheckpoint(rig.folder, train_time_interval=timedelta(hours=1))
            trainer = rig.trainer("lopsided", callbacks=[note, timed], enable_checkpointing=True, **options)
            trainer.fit(Tokens(), DataLoader(Stream(data) if streamed else data, 1))
            # Some window may hold a review of the ranks as well, which goes by the clock.
            return min(after - before for before, after in pairwise(counts))

        return exchanges(2), exchanges(16)

    short, long = two_ranks.run(scenario)[0]
    assert short == long


@pytest.mark.parametrize(("slowness", "most"), [(4, 5), (60, 0)])
def test_a_slow_rank_runs_fewer_batches_or_none(two_ranks, slowness, most):
    class Slow(Tokens):
        def training_step(self, batch, batch_idx):
            time.sleep(0.004 * slowness**self.global_rank)
            return super().training_step(batch, batch_idx)

    def scenario(rig):
        trainer = rig.trainer("measured", accumulate_grad_batches=8, max_steps=10)
        trainer.fit(Slow(), rig.loader(samples(160), 1))
        return trainer.strategy.plan.batch_sizes

    assert two_ranks.run(scenario)[0][1] <= most


def test_a_loss_that_cannot_be_split_is_balanced_over_the_window_without_a_word(two_ranks):
    class Rooted(Tokens):
        def loss(self, batch):
            return (self(batch[0]) - self(batch[0]).mean(0) - 1).square().mean().sqrt()

    def scenario(rig):
        model = Rooted()
        final = fitted(
            rig.trainer([3, 1], accumulate_grad_batches=4, max_epochs=1), model, rig.loader(samples(32), 4, True)
        )
        assert rig.ddp or len(model.seen) == (6, 2)[rig.rank]
        return final

    two_ranks.match_ddp(scenario)
    assert "whole loader batches" not in two_ranks.output


def test_a_rank_that_cannot_hold_a_batch_that_cannot_be_cut_sits_out(two_ranks):
    class Rooted(Tokens):
        def loss(self, batch):
            return super().loss(batch).sqrt()

    def scenario(rig):
        trainer = rig.trainer("measured", accumulate_grad_batches=2, hetero={"max_batch_size": [None, 2]})
        final = fitted(trainer, model := Rooted(), rig.loader(samples(48), 4, True))
        assert rig.ddp or bool(model.seen) == (rig.rank == 0)
        return final

    two_ranks.match_ddp(scenario)


def test_a_gathering_loss_is_sliced_inside_the_window(ranks):
    class Gathering(Net):
        def training_step(self, batch):
            output = self(batch[0])
            everyones = (
                output if self.trainer.world_size == 1 else self.all_gather(output, sync_grads=True).flatten(0, 1)
            )
            return (output @ everyones.T).logsumexp(1).mean()

    ranks.match_reference(
        lambda rig: fitted(rig.trainer(accumulate_grad_batches=3), Gathering(), rig.loader(samples(84), 4))
    )


def test_a_batch_whose_step_returns_none_adds_nothing(ranks):
    def scenario(skipped):
        class Skipping(Net):
            def training_step(self, batch):
                return skipped(self.loss(batch)) if batch[2][0] % 3 == 0 else self.loss(batch)

        return lambda rig: fitted(rig.trainer(accumulate_grad_batches=3), Skipping(), rig.loader(samples(72), 2, True))

    torch.testing.assert_close(ranks.run(scenario(lambda loss: None)), ranks.run(scenario(lambda loss: loss * 0)))


def test_a_stop_that_one_rank_asks_for_inside_a_window_comes_at_its_end(ranks):
    def scenario(rig):
        def ask(trainer, model, outputs, batch, batch_idx):
            trainer.should_stop |= batch_idx == 5 and trainer.global_rank == 1

        trainer = rig.trainer(accumulate_grad_batches=4, callbacks=LambdaCallback(on_train_batch_end=ask))
        trainer.fit(Tokens(), rig.loader(samples(96), 1))
        return trainer.global_step

    assert set(ranks.run(scenario)) == {2}


@pytest.mark.parametrize(("accumulation", "cap"), [(4, None), (1, 3)])
def test_loader_workers_do_the_collating(two_ranks, accumulation, cap):
    def collate(items):
        return [*default_collate(items), torch.utils.data.get_worker_info() is not None]

    class Noting(Net):
        def training_step(self, batch, batch_idx):
            self.seen.append((batch_idx, batch[3]))
            return self.loss(batch)

    def scenario(rig):
        trainer = rig.trainer("lopsided", accumulate_grad_batches=accumulation, hetero={"max_batch_size": cap})
        trainer.fit(model := Noting(), rig.loader(samples(96), 4, collate_fn=collate, num_workers=1))
        return model.seen

    for seen in two_ranks.run(scenario):
        assert seen
        assert all(in_worker for _, in_worker in seen)
