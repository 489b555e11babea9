"""Workers of this process are lost and replaced. Each test leaves three, so that the next need not start any."""

import ctypes
import json
import os
import random
import signal
import sys
import time
from collections import defaultdict
from fractions import Fraction

import lightning as L
import psutil
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import BackboneFinetuning, EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from hetero_cli import record
from lightning_hetero.base.errors import RankFailure
from lightning_hetero.parallel.local import outer
from lightning_hetero.parallel.sharding import memory
from lightning_hetero.remote.driver import session
from support import absences
from support.compressed import POWERSGD, Linear, with_remainders
from support.faults import Average, Fault, Faults, Stateful
from support.hidden_state import Shadow
from support.local import Simulation
from support.models import Net, Recorder, Stream, fitted, mlp, samples, weights
from support.processes import STARTUP
from support.records import latest
from support.releases import since
from support.rig import Rig

pytestmark = pytest.mark.external
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}


@pytest.fixture(scope="module", autouse=True)
def _interactive():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "ps1", ">>> ", raising=False)
        patch.syspath_prepend(STARTUP)
        yield
    session.close()
    assert not [
        each for each in psutil.Process().children(recursive=True) if "remote.worker" in " ".join(each.cmdline())
    ]


def close_unless_whole():
    if session._sessions and len(session._sessions[0].members) < 3:
        session.close()


@pytest.fixture
def match(tmp_path):
    """Runs ``scenario(rig, faults)`` through the faults and as the reference. Returns the world size of each batch."""

    def match(scenario, *faults, backend="bridge", whole_again=None):
        close_unless_whole()

        def play(rig):
            callback = Faults(tmp_path, *faults, whole_again=whole_again)
            return rig.play(lambda rig: scenario(rig, callback)), callback

        result, callback = play(Rig(3, tmp_path / "ranks", backend=backend))
        assert callback.fired() == [True] * len(faults)
        assert callback.timeouts() == []
        torch.testing.assert_close(result, play(Rig(3, tmp_path / "reference", reference=True))[0], **TOLERANCE)
        match.partial = getattr(callback, "partial", None)
        return callback.sizes

    return match


def everything(rig, faults, split="measured", more=(), **options):
    """Three epochs of eight batches, and all that they leave behind but the metric which a loss makes partial."""
    best = ModelCheckpoint(rig.folder, "{step}", monitor="held_out", save_top_k=2, save_last=True)
    stopping, average, logger = EarlyStopping("held_out", patience=99), Average(), Recorder()
    options = {"max_epochs": 3, "log_every_n_steps": 1, "sync_batchnorm": not rig.reference} | options
    callbacks = [faults, average, *more, best, stopping]
    trainer = rig.trainer(split, callbacks=callbacks, logger=logger, enable_checkpointing=True, **options)
    model = Stateful()
    trainer.fit(model, rig.loader(samples(93), 4, True), rig.loader(samples(29, 1), 2))
    faults.partial = [step for step, _ in logger.all.get("hetero/partial/train_accuracy", [])]
    files = {each.name: torch.load(each)["state_dict"] for each in rig.folder.glob("*.ckpt")}
    logged = {name: rows for name, rows in logger.values.items() if name not in ("train_accuracy", "epoch")}
    states = [stopping.wait_count, stopping.best_score, best.best_model_score, average.weight, model.count]
    return weights(model), trainer.global_step, files, logged, states


def test_rank_0_killed_in_forward_and_another_in_the_reduction(match, capsys, tmp_path):
    faults = (Fault("forward", 0, 2), Fault("reduction", 1, 11))
    sizes = match(lambda *args: everything(*args, enable_progress_bar=True), *faults, whole_again={5: 3, 14: 3})
    assert sizes[:6] == [3, 3, 2, 2, 2, 2]
    assert (sizes[10:12], sizes[-1], len(sizes)) == ([3, 2], 3, 24)
    printed = capsys.readouterr()
    assert "rank 0 on" in printed.err
    assert "was killed by SIGKILL" in printed.err
    assert printed.out.count("going on with a global batch of 12") == 4
    assert [f"train_accuracy is partial in epoch {epoch}" in printed.out for epoch in range(3)] == [True, True, False]
    assert "epoch 0 has changed count, sizes. Any of these that each rank collects" in printed.out
    assert match.partial == [8, 16]
    assert "accuracy is partial" not in printed.out.replace("train_accuracy", "")
    assert printed.out.count("Epoch 2: 100%") > 1
    summary = record.read(latest(tmp_path / "ranks")).summary()
    assert (summary["state"], summary["step"], summary["samples"]) == ("finished", 24, 3 * 93)
    changes = [each["text"] for each in summary["events"] if each["topic"] == "ranks"]
    assert "was killed by SIGKILL" in changes[0]
    assert changes[1].startswith("going on without rank 0 ")


def test_a_step_that_only_one_survivor_saw_agreed_and_a_loss_in_a_checkpoint_save(match):
    faults = (Fault("commit", 0, 3), Fault("checkpoint", 0, 8))
    sizes = match(lambda *args: everything(*args, [3, 1, 2]), *faults, whole_again={5: 3, 10: 3})
    assert sizes[3:5] == [3, 2], "the step was applied, and not run again"
    assert (sizes[7:9], sizes[-1]) == ([3, 2], 3)


def test_between_accumulation_steps_and_again_during_that_recovery_on_gloo(match):
    def scenario(rig, faults):
        return everything(rig, faults, accumulate_grad_batches=3, val_check_interval=4, max_epochs=5)

    # The first strikes just after a validation inside the window, whose first batch is then not run again.
    faults = (Fault("accumulation", 2, 1), Fault("recovery", 0, 1), Fault("accumulation", 1, 8))
    sizes = match(scenario, *faults, backend="gloo", whole_again={3: 3, 9: 3})
    assert (sizes[:6], sizes[21:23], sizes[-1]) == ([3, 3, 3, 3, 1, 1], [3, 2], 3)


def test_sharded_state_outlives_losses_in_the_update_in_a_move_and_in_a_checkpoint_save(match, capsys):
    def scenario(rig, faults):
        result = everything(rig, faults, hetero={"sharding": "optimizer"}, gradient_clip_val=0.5)
        return result, torch.load(rig.folder / "last.ckpt")["optimizer_states"][0]["state"]

    faults = (Fault("sending weights", 0, 2), Fault("sending state", 1, 5), Fault("checkpoint", 0, 16))
    sizes = match(scenario, *faults, whole_again={4: 3, 10: 3, 17: 3})
    assert (sizes[2:4], sizes[-1]) == ([3, 2], 3), "the step was applied, and not run again"
    printed = capsys.readouterr().out
    assert "optimizer state" in printed
    assert "no backups" not in printed


def test_weights_that_a_lost_rank_was_sending_reach_the_next_step_a_checkpoint_and_a_validation(match):
    def scenario(rig, faults):
        saving = ModelCheckpoint(rig.folder, "{step}", every_n_train_steps=7, save_top_k=-1)
        options = {"enable_checkpointing": True, "sync_batchnorm": not rig.reference, "max_epochs": 1}
        options["val_check_interval"] = 11
        trainer = rig.trainer("equal", hetero={"sharding": "optimizer"}, callbacks=[faults, saving], **options)
        final = fitted(trainer, Stateful(), rig.loader(samples(204), 4, True), rig.loader(samples(6), 2))
        return final, torch.load(rig.folder / "step=7.ckpt")["state_dict"]

    faults = (Fault("weights in flight", 0, 1), Fault("weights in flight", 1, 6), Fault("weights in flight", 2, 10))
    assert match(scenario, *faults, whole_again={3: 3, 8: 3, 13: 3})[-1] == 3


def test_sharded_state_is_rolled_back_inside_a_manual_step_and_handed_over_on_sigterm(match):
    class Twice(Net):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch):
            for _ in range(2):
                self.optimizers().zero_grad()
                self.manual_backward(self.loss(batch))
                self.optimizers().step()

    def scenario(rig, faults):
        trainer = rig.trainer("lopsided", hetero={"sharding": "optimizer"}, callbacks=faults)
        return fitted(trainer, Twice(), rig.loader(samples(96), 4, True))

    faults = (Fault("sending weights", 1, 3), Fault("optimizer", 0, 16, "SIGTERM"))
    assert match(scenario, *faults, backend="gloo", whole_again={6: 3, 20: 3})[-1] == 3


class Witness(L.LightningModule):
    """Its gradient does not depend on its weights, which so show every sample that has counted, and by how much."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(8, 6, dtype=torch.float64))

    def training_step(self, batch):
        return (batch[0] @ self.weight.T).mean()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        with open(f"{self.trainer.default_root_dir}/steps", "a") as file:
            indices = [] if self.trainer.strategy.batch_is_borrowed else batch[2].tolist()
            print(json.dumps([self.global_step, os.getpid(), indices]), file=file)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize(("at", "noticed"), [(12, 14), (16, 16)], ids=["inside a round", "at its end"])
def test_with_local_steps_a_loss_costs_only_that_ranks_part_of_a_round_and_a_worker_joins(
    tmp_path, capsys, at, noticed
):
    close_unless_whole()
    data, faults = samples(12 * 40), Faults(tmp_path, Fault("fragment", 0, at), whole_again={20: 3})

    def scenario(rig):
        options = {"max_epochs": 1, "precision": "64-true", "callbacks": faults}
        return fitted(rig.trainer("lopsided", hetero={"local_steps": 8}, **options), Witness(), rig.loader(data, 4))

    final, steps = Rig(3, tmp_path, backend="bridge").play(scenario), defaultdict(dict)
    for step, process, indices in map(json.loads, (tmp_path / "steps").read_text().splitlines()):
        assert process not in steps[step], "no step is run again"
        steps[step][process] = indices
    processes = list(steps[1])
    simulation = Simulation(Witness(), lambda own: [own.configure_optimizers()], 3, 8, outer.DECAY, outer.GAIN)
    for step in range(1, 41):
        for lost in set(processes) - steps[step].keys():
            simulation.lose(processes.index(lost))
            processes.remove(lost)
        for new in steps[step].keys() - set(processes):
            simulation.add()
            processes.append(new)
        batches = [data[steps[step][each]] for each in processes]
        simulation.step(
            [(lambda own, b=b: (own.training_step([b[0].double()]), len(b[0]))) if len(b[0]) else None for b in batches]
        )
        if step == noticed:
            simulation.average()
    torch.testing.assert_close(final, weights(simulation.average()))
    assert [step for step, own in steps.items() if sum(map(len, own.values())) < 12] == [*range(at, noticed + 1)]
    assert (faults.fired(), len(processes)) == ([True], 3)
    assert "differed between ranks" not in capsys.readouterr().out


def test_local_steps_outlive_losses_in_an_average_a_validation_and_a_window(tmp_path, capsys):
    def scenario(rig, *faults):
        callback = Faults(tmp_path, *faults, whole_again={6: 3, 11: 3, 15: 3})
        options = {"hetero": {"local_steps": 3}, "accumulate_grad_batches": 2, "max_epochs": 5, "sync_batchnorm": False}
        trainer, model = rig.trainer("equal", callbacks=callback, **options), Stateful()
        trainer.fit(model, rig.loader(samples(480), 20, True), rig.loader(samples(29, 1), 2))
        assert callback.fired() == [True] * len(faults)
        return trainer.global_step, model.count, trainer.callback_metrics["validated"], weights(model)

    close_unless_whole()
    faults = (Fault("reduction", 0, 4), Fault("validation", 1, 8), Fault("accumulation", 2, 13))
    found = Rig(3, tmp_path, backend="bridge").play(lambda rig: scenario(rig, *faults))
    assert found[:3] == (20, 40, sum(range(30)))
    assert all(each.isfinite().all() for each in found[3].values())
    assert "differed between ranks" not in capsys.readouterr().out


class Terms(Net):
    """A mean over some samples, and a sum that has the scale of three loader batches under "ddp"."""

    def __init__(self, summed_over):
        super().__init__()
        self.summed_over = summed_over

    def training_step(self, batch):
        output = self(batch[0])
        mean = nn.functional.cross_entropy(output, batch[1], output.new_tensor([1.0, 5.0, 0.2]))
        return mean + output.square().sum() / (50 * self.summed_over)


def test_the_terms_of_a_loss_keep_their_scale_when_ranks_leave_and_join(match):
    def scenario(rig, faults):
        trainer = rig.trainer("measured", callbacks=faults)
        return fitted(trainer, Terms(3 if rig.reference else 1), rig.loader(samples(96), 4, True))

    sizes = match(scenario, Fault("forward", 1, 2), whole_again={5: 3})
    assert (set(sizes), sizes[-1]) == ({2, 3}, 3)


def test_single_samples_are_dealt_to_whichever_ranks_there_are(match):
    def scenario(rig, faults):
        trainer = rig.trainer("measured", callbacks=faults, accumulate_grad_batches=12 if rig.reference else 4)
        return fitted(trainer, Terms(1), DataLoader(samples(96), 1))

    sizes = match(scenario, Fault("accumulation", 0, 2), whole_again={5: 3})
    assert (set(sizes), sizes[-1]) == ({2, 3}, 3)


def test_nobody_waits_for_a_worker_that_is_lost_just_before_it_connects_to_the_bridge(match):
    sizes = match(everything, Fault("forward", 2, 2), Fault("dialling", 1, 2), whole_again={4: 3})
    assert (sizes[:4], sizes[-1]) == ([3, 3, 1, 1], 3)


@since("lightning", "2.6")
def test_validations_that_swap_weights_are_redone_and_a_worker_is_lost_as_it_joins(match, capsys):
    def scenario(rig, faults):
        return everything(rig, faults, more=[L.pytorch.callbacks.WeightAveraging(use_buffers=False)])

    faults = (Fault("validation", 1, 8, "SIGSTOP"), Fault("joining", 2, 0), Fault("validation end", 0, 16))
    assert match(scenario, *faults, backend="gloo", whole_again={10: 3, 17: 3})[-1] == 3
    assert "has been frozen" in capsys.readouterr().err


def test_manual_optimization_after_the_first_of_two_optimizer_steps_with_reloaded_loaders(match):
    class Two(Net):
        def __init__(self):
            super().__init__()
            self.other, self.automatic_optimization = mlp(), False

        def training_step(self, batch):
            (first, second), logits = self.optimizers(), self(batch[0])
            first.zero_grad()
            self.manual_backward(nn.functional.cross_entropy(logits, batch[1]))
            first.step()
            self.lr_schedulers().step()
            second.zero_grad()
            self.manual_backward(nn.functional.mse_loss(self.other(batch[0]), logits.detach()))
            second.step()

        def configure_optimizers(self):
            optimizers = [torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in (self.layers, self.other)]
            return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.9)]

    class Chunks(L.LightningDataModule):
        def __init__(self, rig):
            super().__init__()
            self.make, self.chunk = Rig(3, None, rig.reference).loader, 0

        def train_dataloader(self):
            self.chunk += 1
            return self.make(samples(93, self.chunk), 4, True)

    def scenario(rig, faults):
        trainer = rig.trainer("lopsided", callbacks=faults, reload_dataloaders_every_n_epochs=1)
        return fitted(trainer, Two(), Chunks(rig))

    assert match(scenario, Fault("reduction", 0, 15), whole_again={18: 3})[-1] == 3


def test_samplers_streams_and_fine_tuning_go_on_in_a_worker_that_came_late_and_became_rank_0(match):
    class Shuffling:
        def __init__(self):
            self.random, self.order = random.Random(3), list(range(72))

        def __iter__(self):
            self.random.shuffle(self.order)
            return iter(self.order)

        def __len__(self):
            return len(self.order)

    class Tuned(Net):
        def __init__(self):
            super().__init__()
            self.backbone = nn.Linear(6, 6)

        def training_step(self, batches):
            return sum(self.loss([self.backbone(batch[0]), batch[1]]) for batch in batches)

        def validation_step(self, batch):
            self.log("index", float(batch[2].item()), batch_size=1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.layers.parameters(), 0.1, 0.9)

    def scenario(rig, faults):
        trainer = rig.trainer("equal", callbacks=[faults, BackboneFinetuning(1)], max_epochs=5)
        ordered = rig.loader(samples(72), 4, sampler=Shuffling(), num_workers=1)
        loaders = [ordered, rig.loader(Stream(samples(72, 2)), 4)]
        return fitted(trainer, Tuned(), loaders, DataLoader(samples(7), 1)), trainer.callback_metrics["index"]

    faults = (Fault("review", 0, 5), Fault("epoch end", 0, 12), Fault("forward", 0, 21))
    assert match(scenario, *faults, whole_again={8: 3, 14: 3, 23: 3})[-1] == 3


def test_a_worker_that_gets_sigterm_leaves_with_nothing_partial_and_a_slow_step_is_no_death(match, capsys):
    class Collecting(Net):
        def __init__(self):
            super().__init__()
            self.outputs, self.indices = [], torchmetrics.SumMetric()

        def training_step(self, batch):
            if (self.global_rank, self.global_step) == (1, 2):
                ctypes.PyDLL(None).sleep(7)  # Longer than a worker may be frozen, and with the GIL held.
            self.outputs.append(batch[2])
            self.indices.update(batch[2])
            return self.loss(batch)

        def on_train_end(self):
            self.found = self.all_gather(torch.cat(self.outputs)).flatten().sort().values, self.indices.compute()

    def scenario(rig, faults):
        model = Collecting()
        return fitted(
            rig.trainer("equal", callbacks=faults, max_epochs=1), model, rig.loader(samples(140), 4)
        ), model.found

    sizes = match(scenario, Fault("forward", 2, 0, "SIGTERM"), whole_again={5: 3})
    assert (sizes[:3], sizes[-1]) == ([3, 2, 2], 3)
    printed = capsys.readouterr()
    assert "has received SIGTERM, and leaves" in printed.err
    assert "partial" not in printed.out


class Tallying(Net):
    """On an equal split, the count of all ranks' tokens and each rank's count of its own samples look alike."""

    def __init__(self):
        super().__init__()
        self.tokens_seen = self.own = 0

    def training_step(self, batch):
        return self.loss(batch) * min(1, (1 + self.tokens_seen) / 2000)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.tokens_seen += 12 * 16
        self.own += len(batch[0])
        if self.global_step == 3:
            self.after_loss = int(self.all_gather(self.own).sum())

    def on_train_end(self):
        self.added = int(self.all_gather(self.own).sum()) - self.after_loss


def test_a_new_worker_gets_the_count_of_all_ranks_and_not_a_ranks_own(match):
    def scenario(rig, faults):
        trainer, model = rig.trainer("equal", callbacks=faults, max_epochs=1), Tallying()
        return fitted(trainer, model, rig.loader(samples(168), 4)), model.tokens_seen, model.added

    sizes = match(scenario, Fault("forward", 2, 2), whole_again={8: 3})
    assert (sizes[2], sizes[-1]) == (2, 3)


class LateTeacher(Net):
    """Its teacher is made at step 5, and first moves at step 9, before the gradients are summed."""

    def __init__(self):
        super().__init__()
        self.teachers = []

    def on_train_batch_start(self, *_):
        if self.global_step == 5:
            self.teachers.append(nn.Linear(300, 300, device=self.device).requires_grad_(False))
            nn.init.ones_(self.teachers[0].weight)
        if self.global_step >= 9:
            self.teachers[0].weight.data.mul_(0.8)

    def training_step(self, batch):
        return self.loss(batch) * (self.teachers[0].weight.mean() if self.teachers else 1)


def test_a_teacher_that_first_moves_late_is_rolled_back(match):
    def scenario(rig, faults):
        return fitted(rig.trainer("equal", callbacks=faults), LateTeacher(), rig.loader(samples(96), 4))

    assert match(scenario, Fault("forward", 1, 9))[9] == 2


def test_powersgd_keeps_its_remainders_when_ranks_leave_and_join_and_a_step_is_redone(match, tmp_path):
    def scenario(rig, faults):
        # A rank that is killed takes its own remainders with it. This one has no share, and so has none.
        trainer = rig.trainer([0, 1, 2], hetero=POWERSGD, callbacks=faults)
        trainer.fit(Linear(), rig.loader(samples(144), 6, True))
        return with_remainders(rig, trainer)

    faults = (Fault("commit pending", 0, 2), Fault("forward", 1, 8, "SIGTERM"))
    sizes = match(scenario, *faults, whole_again={4: 3, 11: 3})
    assert (sizes[:3], sizes[8:10], sizes[-1]) == ([3, 3, 2], [3, 2], 3)

    def afterwards(rig):
        (trainer := rig.trainer([1, 2, 3], max_steps=1)).fit(Net(), rig.loader(samples(6), 2))
        return trainer.strategy.plan.batch_sizes

    # Rank 0's replacement came last, but a new call numbers the ranks as the first did.
    assert Rig(3, tmp_path, backend="bridge").play(afterwards) == (1, 2, 3)


def test_a_call_that_trains_nothing_starts_again_logs_once_and_outlives_rank_0(match, capsys):
    def scenario(rig, faults):
        trainer = rig.trainer("measured", callbacks=faults, logger=(logger := Recorder()))
        return trainer.test(Stateful(), rig.loader(samples(29, 1), 2)), logger.values

    match(scenario, Fault("test end", 1, 0), Fault("outcome", 0, 0))
    assert "starting this call again, on 2 worker(s)" in capsys.readouterr().err


def test_the_users_own_error_just_after_a_loss_is_raised_as_it_is(tmp_path):
    class Broken(Net):
        def on_train_epoch_end(self):
            if self.global_rank:
                os.kill(os.getpid(), signal.SIGKILL)
            while not self.trainer.strategy.run.membership.is_broken:
                time.sleep(0.01)
            raise RuntimeError("the user's own")

    with pytest.raises(RuntimeError, match="the user's own"):
        Rig(2, tmp_path).play(lambda rig: rig.trainer().fit(Broken(), rig.loader(samples(16), 4)))


def test_a_change_to_a_backbone_of_which_there_is_no_copy_stops_the_fit_with_a_checkpoint(tmp_path):
    class Merging(Net):
        def __init__(self):
            super().__init__()
            self.backbone = nn.Linear(1100, 1100).requires_grad_(False)

        def on_train_batch_start(self, *_):
            self.backbone.weight.data.mul_(0.5 if self.global_step == 5 else 1)

    def scenario(rig):
        trainer = rig.trainer("equal", callbacks=Faults(tmp_path, Fault("forward", 1, 5)))
        with pytest.raises(RankFailure, match=r"just after backbone.weight had changed.*To resume"):
            trainer.fit(Merging(), rig.loader(samples(64), 4))

    Rig(2, tmp_path).play(scenario)
    assert torch.load(tmp_path / "interrupted.ckpt")["global_step"] == 5


def test_data_that_each_rank_reads_for_itself_stops_the_fit_with_a_checkpoint(tmp_path):
    class Shard(Stream):
        def __iter__(self):
            return (self.dataset[index] for index in range(torch.distributed.get_rank(), 64, 2))

    def scenario(rig):
        faults = Faults(tmp_path, Fault("forward", 0, 3))
        trainer = rig.trainer("equal", hetero={"stream": "sharded"}, callbacks=faults)
        with pytest.raises(RankFailure, match=r"cannot go on because each rank reads its own data") as caught:
            trainer.fit(Net(), rig.loader(Shard(samples(64)), 4))
        return str(caught.value)

    path = tmp_path / "interrupted.ckpt"
    assert Rig(2, tmp_path).play(scenario).endswith(f"To resume: trainer.fit(..., ckpt_path={str(path)!r})")
    expected = Rig(2, tmp_path, True).play(
        lambda rig: fitted(rig.trainer(max_steps=3), Net(), rig.loader(samples(64), 4))
    )
    torch.testing.assert_close(torch.load(path)["state_dict"], expected)


def without_backups():
    class Cramped(Net):
        scale = 1.0

        def setup(self, stage):
            self.register_buffer("noise", torch.rand(()), persistent=False)
            if getattr(self.trainer.strategy, "has_driver", False):
                measure = memory.measure_budget
                memory.measure_budget = lambda *args: measure(*args)._replace(host_memory=0)

        def on_train_batch_end(self, *_):
            if self.global_step == 7:
                self.scale /= 2
                self.layers[0].requires_grad_(False)

        def training_step(self, batch):
            return super().training_step(batch, 0) * self.scale * (1 + self.noise)

        def on_save_checkpoint(self, checkpoint):
            checkpoint["not for weights_only"] = Fraction(1, 3)

    return Cramped()


def test_without_room_for_backups_a_loss_restarts_from_the_last_whole_checkpoint(tmp_path, capsys):
    def scenario(rig):
        faults, logger = Faults(tmp_path, Fault("forward", 0, 8)), Recorder()
        whole = ModelCheckpoint(rig.folder, every_n_train_steps=3)
        later = ModelCheckpoint(rig.folder, "weights", every_n_train_steps=7, save_weights_only=True)
        options = {"enable_checkpointing": True, "logger": logger, "log_every_n_steps": 1}
        trainer = rig.trainer("equal", hetero={"sharding": "optimizer"}, callbacks=[faults, whole, later], **options)
        trainer.fit(model := without_backups(), rig.loader(samples(40), 4, True))
        assert rig.reference or faults.fired() == [True]
        assert trainer.state.finished
        return weights(model), trainer.global_step, logger.values

    try:
        result = Rig(2, tmp_path / "ranks").play(scenario)
    finally:
        session.close()
    printed = capsys.readouterr()
    torch.testing.assert_close(result, Rig(2, tmp_path / "reference", True).play(scenario))
    assert not list(tmp_path.glob("ranks/interrupted*"))
    assert "is lost, the run restarts from its last checkpoint" in printed.out
    assert f"restarting from {tmp_path / 'ranks/epoch=1-step=6.ckpt'}" in printed.err


def test_without_backups_or_a_checkpoint_a_loss_stops_the_run_as_its_start_said(tmp_path, capsys):
    faults = Faults(tmp_path, Fault("forward", 1, 2))
    trainer = Rig(2, tmp_path).trainer("equal", hetero={"sharding": "optimizer"}, callbacks=faults)
    with pytest.raises(RankFailure, match="only copy of a part of the optimizer's state") as caught:
        trainer.fit(without_backups(), DataLoader(samples(96), 4))
    assert "no backups, which do not fit" in capsys.readouterr().out
    assert "interrupted-weights.ckpt has only the weights" in caught.value.__notes__[-1]
    assert torch.load(tmp_path / "interrupted-weights.ckpt", weights_only=False)["global_step"] == 2


def test_a_second_loss_with_no_checkpoint_in_between_stops_the_run(tmp_path, capsys):
    class Crash(L.Callback):
        def on_train_batch_start(self, trainer, *_):
            if (trainer.global_rank, trainer.global_step) == (1, 3):
                os.kill(os.getpid(), signal.SIGKILL)

    callbacks = [Crash(), ModelCheckpoint(tmp_path, every_n_train_steps=2)]
    options = {"hetero": {"sharding": "optimizer"}, "callbacks": callbacks, "enable_checkpointing": True}
    with pytest.raises(RankFailure, match="only copy of a part of the optimizer's state") as caught:
        Rig(2, tmp_path).trainer("equal", **options).fit(without_backups(), DataLoader(samples(96), 4))
    assert capsys.readouterr().err.count("restarting from") == 1
    assert "interrupted-weights.ckpt has only the weights" in caught.value.__notes__[-2]
    assert "step=2.ckpt" in caught.value.__notes__[-1]
    assert torch.load(tmp_path / "interrupted-weights.ckpt", weights_only=False)["global_step"] == 3


def test_a_named_worker_sits_out_and_a_new_one_takes_its_place_with_the_hooks_state(match, capsys):
    class Absence(L.Callback):
        def __init__(self):
            self.plans = []

        def on_fit_start(self, trainer, _):
            if getattr(trainer.strategy, "has_driver", False):
                absences.IN_WORKER.enter_context(absences.scripted(lambda step: {2} if 2 <= step < 12 else set()))

        def on_train_batch_start(self, trainer, *_):
            if run := getattr(trainer.strategy, "run", None):
                self.plans.append(len(run.plan.batch_sizes))
                while trainer.global_step == 13 and self.plans[-1] == 2 and not run.membership.has_arrivals:
                    time.sleep(0.02)

        def on_fit_end(self, *_):
            absences.IN_WORKER.close()

    def scenario(rig, _):
        history = []

        class Remembering(Net):
            shadow = None

            def training_step(self, batch):
                scale = len(history) / 20 + (float(self.shadow.average.abs().mean()) if self.shadow else 0)
                return self.loss(batch) * (1 + scale)

            def on_train_batch_end(self, *_):
                history.append(self.global_step)
                if self.global_step >= 4:
                    self.shadow = self.shadow or Shadow(self)
                    self.shadow.update()

        fit = rig.trainer("measured", callbacks=(absence := Absence()), max_epochs=3)
        final = fitted(fit, Remembering(), rig.loader(samples(96), 4, True))
        assert rig.reference or absence.plans == [3] * 2 + [2] * 12 + [3] * 10
        return final

    match(scenario)
    assert "sits out" in capsys.readouterr().out


def test_losses_after_a_hook_has_ended_an_epoch_inside_a_step(match):
    class Brief(Net):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 else None

        def on_train_epoch_end(self):
            self.optimizers().param_groups[0]["lr"] *= 0.7

    def scenario(rig, faults):
        return fitted(rig.trainer("measured", callbacks=[faults], max_epochs=5), Brief(), rig.loader(samples(93), 4))

    match(scenario, Fault("epoch end", 1, 3), Fault("forward", 0, 9), whole_again={4: 3, 10: 3})
