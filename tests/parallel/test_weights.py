import pytest
import torch
from torch import nn

from support.models import Net, Recorder, fitted, samples, weights
from support.rig import Rig


class Summed(Net):
    def training_step(self, batch, batch_idx):
        loss = 0.1 * nn.functional.cross_entropy(self(batch[0]), batch[1], reduction="sum")
        self.log("loss", loss, on_epoch=True)
        return loss


class Tokens(Net):
    """A mean over ``index % 4`` tokens a sample. A rank with no tokens has a NaN loss and NaN gradients."""

    def token_losses(self, batch):
        tokens = batch[2] % 4 * (batch[2] % 12 > 3)
        return nn.functional.cross_entropy(self(batch[0]), batch[1], reduction="none") * tokens, tokens.sum()

    def training_step(self, batch, batch_idx):
        losses, tokens = self.token_losses(batch)
        loss = losses.sum() / tokens
        self.log("loss", loss)
        return {"loss": loss, "loss_weight": tokens}


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_summed_loss(ranks, accumulation):
    def scenario(rig):
        logger = Recorder()
        trainer = rig.trainer(
            hetero={"loss_reduction": "sum"}, accumulate_grad_batches=accumulation, logger=logger, log_every_n_steps=1
        )
        return fitted(trainer, Summed(), rig.loader(samples(49), 4)), logger.values

    ranks.match_reference(scenario)


@pytest.mark.parametrize("split", ["moving", "lopsided"])
def test_loss_weight_gives_total_loss_over_total_weight(ranks, split):
    def scenario(rig):
        logger = Recorder()
        trainer = rig.trainer(split, logger=logger, log_every_n_steps=1)
        return fitted(trainer, Tokens(), rig.loader(samples(54), 4)), logger.values

    ranks.match_reference(scenario)


def test_loss_weight_spans_the_accumulation_window(ranks):
    def scenario(rig):
        # The reference takes each window as one batch. The last window is short.
        accumulation, batch_size = (1, 12) if rig.reference else (3, 4)
        return fitted(rig.trainer(accumulate_grad_batches=accumulation), Tokens(), rig.loader(samples(90), batch_size))

    ranks.match_reference(scenario)


def test_loss_weight_spans_the_window_on_one_rank_too(tmp_path):
    def scenario(rig):
        accumulation, batch_size = (1, 24) if rig.reference else (3, 8)
        return fitted(rig.trainer(accumulate_grad_batches=accumulation), Tokens(), rig.loader(samples(90), batch_size))

    torch.testing.assert_close(Rig(1, tmp_path).play(scenario), Rig(1, tmp_path, reference=True).play(scenario))


def test_a_rank_that_returns_none_counts_as_zero(ranks):
    """Rank 1 gives up on even batches, and all ranks on batch 3."""

    def scenario(rig):
        class Skipping(Net):
            def training_step(self, batch, batch_idx):
                if batch_idx == 3 or (batch_idx % 2 == 0 and rig.rank == 1):
                    return None
                if batch_idx % 2 == 0 and rig.reference:
                    batch = [torch.cat([part[:4], part[8:]]) for part in batch]
                return self.loss(batch)

            def on_train_batch_end(self, outputs, batch, batch_idx):
                losses.append(outputs["loss"].item() if outputs else -1.0)

        losses = []
        trainer = rig.trainer("equal")
        return fitted(trainer, Skipping(), rig.loader(samples(28 * rig.size), 4)), losses

    ranks.match_reference(scenario)


def test_no_weight_anywhere_means_no_update(two_ranks):
    def scenario(rig):
        model = Tokens()
        before = {name: tensor.clone() for name, tensor in weights(model).items()}
        return before, fitted(rig.trainer("equal"), model, rig.loader(samples(4), 2))

    for before, after in two_ranks.run(scenario):
        torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("weight", "hetero", "phrase"),
    [
        (lambda rank: -1, {}, "zero or more"),
        (lambda rank: torch.ones(2), {}, "one finite number"),
        (lambda rank: None if rank else 2, {}, "always or never"),
        (lambda rank: 2, {"loss_reduction": "sum"}, "Drop one of the two"),
    ],
)
def test_a_bad_loss_weight_is_refused(two_ranks, weight, hetero, phrase):
    def scenario(rig):
        class Bad(Net):
            def training_step(self, batch, batch_idx):
                return {"loss": self.loss(batch), "loss_weight": weight(rig.rank)}

        rig.trainer("equal", hetero=hetero).fit(Bad(), rig.loader(samples(16), 4))

    two_ranks.refuse(scenario, phrase)
