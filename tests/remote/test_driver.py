"""A process that cannot be run again, as a notebook's, hands its runs to workers. Here that is pytest's own."""

import csv
import os
import signal
import sys
import threading
import time
import warnings
from unittest import mock

import lightning as L
import psutil
import pytest
import pytorch_lightning as legacy
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_hetero.base.errors import RankFailure
from lightning_hetero.remote.driver import session
from support.models import Net, Recorder, fitted, mlp, samples, weights
from support.processes import ROOT, STARTUP, run_python
from support.rig import Rig


@pytest.fixture(scope="module", autouse=True)
def _interactive():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "ps1", ">>> ", raising=False)
        patch.syspath_prepend(STARTUP)
        yield
    session.close()
    assert not workers()


def workers():
    return [each for each in psutil.Process().children(recursive=True) if "remote.worker" in " ".join(each.cmdline())]


@pytest.fixture
def rig(tmp_path):
    return Rig(2, tmp_path)


@pytest.fixture
def match(rig, tmp_path):
    def match(scenario):
        result = rig.play(scenario)
        torch.testing.assert_close(result, Rig(2, tmp_path / "reference", reference=True).play(scenario))
        return result

    return match


class Scored(Net):
    def __init__(self):
        super().__init__()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def validation_step(self, batch):
        self.accuracy(self(batch[0]), batch[1])
        self.log_dict({"loss": self.loss(batch), "accuracy": self.accuracy})

    test_step = validation_step

    def predict_step(self, batch):
        return self(batch[0])


def test_every_call_of_the_trainer_matches_the_reference_on_the_same_workers(match):
    pids = set()

    def scenario(rig):
        best, stopping = ModelCheckpoint(monitor="loss", save_last="link"), EarlyStopping("loss", patience=9)
        trainer = rig.trainer("lopsided", enable_checkpointing=True, callbacks=[best, stopping])
        model, data, held_out = Scored(), rig.loader(samples(29), 4, True), rig.loader(samples(13, 1), 4)
        first_layer = model.layers[0].weight
        trainer.fit(model, data, held_out)
        found = [weights(model), trainer.global_step, dict(trainer.callback_metrics), stopping.wait_count]
        found = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, found)
        pids.update(each.pid for each in workers())
        assert model.layers[0].weight is first_layer
        assert (rig.folder / "checkpoints/last.ckpt").is_symlink()
        trainer.fit_loop.max_epochs = 3
        trainer.fit(model, data, held_out)
        found += [torch.load(best.best_model_path)["state_dict"], best.best_model_score, trainer.current_epoch]
        found += [trainer.validate(model, held_out), trainer.test(dataloaders=held_out, ckpt_path="best")]
        found.append(torch.cat(trainer.predict(model, held_out)))
        resumed = rig.trainer(
            "equal", max_epochs=4, enable_checkpointing=True, callbacks=ModelCheckpoint(save_last=True)
        )
        found += [fitted(resumed, Scored(), data, ckpt_path="last"), resumed.global_step]
        assert pids == {each.pid for each in workers()}
        return found

    match(scenario)
    assert len(pids) == 2


def test_a_checkpoint_saved_after_fit_has_the_optimizers_state(match):
    def scenario(rig):
        trainer, data = rig.trainer("lopsided", max_epochs=1), rig.loader(samples(29), 4, True)
        trainer.fit(model := Scored(), data)
        trainer.validate(model, data)
        trainer.save_checkpoint(path := rig.folder / "after.ckpt")
        assert rig.reference or trainer.strategy.plan.batch_sizes == (6, 2)
        return fitted(rig.trainer("equal"), Scored(), data, ckpt_path=path), torch.load(path)["optimizer_states"][0][
            "state"
        ]

    match(scenario)


def test_what_a_run_sets_on_the_model_and_callbacks_comes_back(match, capsys):
    class Late(Net):
        def setup(self, stage):
            self.layers = mlp(nn.BatchNorm1d(8))
            self.layers[0].bias.requires_grad_(False)
            self.lock, self.data = threading.Lock(), samples(5)

        def on_train_end(self):
            self.threshold = 0.5 * self.global_step

    class Collector(L.Callback):
        def __init__(self, epochs):
            self.epochs = epochs

        def on_train_epoch_end(self, trainer, model):
            self.epochs.append(trainer.current_epoch)

    def scenario(rig):
        epochs, model = [], Late()
        trainer = rig.trainer("lopsided", callbacks=Collector(epochs), sync_batchnorm=not rig.reference)
        trainer.fit(model, rig.loader(samples(32), 4))
        assert model.trainer is trainer
        return weights(model), model.threshold, epochs, model.layers[0].bias.requires_grad

    match(scenario)
    assert "Late.lock cannot be pickled" in capsys.readouterr().err


def test_a_metric_that_is_read_after_the_call_covers_every_ranks_samples_once(match):
    class Counting(Net):
        def __init__(self):
            super().__init__()
            self.matrix = torchmetrics.ConfusionMatrix("multiclass", num_classes=3)
            self.others = {"indices": torchmetrics.CatMetric()}
            self.correlation = torchmetrics.PearsonCorrCoef()

        def on_test_start(self):
            self.so_far = self.matrix.compute()

        def test_step(self, batch):
            self.matrix.update(self(batch[0]), batch[1])
            self.correlation.update(batch[0][:, 0], batch[0][:, 1])
            self.others["indices"].update(batch[2])
            self.log("loss", self.loss(batch))

    def scenario(rig):
        trainer, model, found = rig.trainer("lopsided"), Counting(), []
        for count in (13, 9):
            trainer.test(model, rig.loader(samples(count), 4))
            found += [model.matrix.compute(), model.others["indices"].compute().sort().values, trainer.callback_metrics]
        return [*found, model.correlation.compute(), model.so_far]

    assert match(scenario)[3].sum() == 22


def test_objects_that_the_caller_gave_to_a_callback_are_updated(match):
    class Tally:
        total = 0

    class Averaging(L.Callback):
        def __init__(self, *given):
            self.average, self.metric, self.record, self.tally = given

        def on_train_batch_end(self, trainer, model, outputs, batch, _):
            self.average.load_state_dict(model.layers.state_dict())
            self.metric.update(batch[2])
            self.record["steps"].append(trainer.global_step)
            self.tally.total += 1

    def scenario(rig):
        average, metric, steps, tally = mlp(), torchmetrics.SumMetric(), [], Tally()
        trainer = rig.trainer("lopsided", callbacks=Averaging(average, metric, {"steps": steps}, tally))
        trainer.fit(Net(), rig.loader(samples(32), 4))
        return average.state_dict(), metric.compute(), steps, tally.total

    assert match(scenario)[1:] == (992, [*range(1, 9)], 8)


@pytest.mark.parametrize("owner", ["model", "data module"])
def test_a_split_that_setup_made_once_is_not_made_again(match, rig, owner, capsys):
    class Splitting:
        held_out = None

        def setup(self, stage):
            if self.held_out is None:
                self.held_out = torch.utils.data.random_split(samples(40), [30, 10])[1]

        def test_dataloader(self):
            return DataLoader(self.held_out, 2)

    class Data(Splitting, L.LightningDataModule):
        pass

    class Indexing(*(Splitting, Net)[owner != "model" :]):
        def test_step(self, batch):
            self.log("index", batch[2].float().mean())

    def scenario(rig):
        model, data = made[rig.reference] = Indexing(), None if owner == "model" else Data()
        first = rig.trainer("equal").test(model, datamodule=data)
        rig.trainer("equal").test(Indexing(), rig.loader(samples(8), 2))
        assert rig.trainer("equal").test(model, datamodule=data) == first
        return first

    made = {}
    match(scenario)
    assert "have ended" not in capsys.readouterr().err
    with mock.patch.object(session._sessions[0], "number", -1):
        rig.trainer("equal").test(made[False][0], datamodule=made[False][1])
    assert ".held_out have ended, so `setup` has to make that data again" in capsys.readouterr().err


def test_the_callers_edits_to_a_dataset_win_and_each_rank_keeps_its_shard(rig):
    class Data(L.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.data, self.shard = samples(8), None

        def setup(self, stage):
            self.shard = self.shard or [self.trainer.global_rank]

        def test_dataloader(self):
            return DataLoader(self.data, 2)

    class Reporting(Net):
        def test_step(self, batch):
            self.log_dict({"index": batch[2].float().mean(), "shard": float(self.trainer.datamodule.shard[0])})

    data, found = Data(), []
    for _ in range(2):
        found += rig.play(lambda rig: rig.trainer("equal").test(Reporting(), data))
        data.data.tensors[2].add_(10)
    assert found == [{"index": 3.5, "shard": 0.5}, {"index": 13.5, "shard": 0.5}]


def test_modules_see_the_scripts_arguments_and_what_only_workers_can_open_loses_nothing(rig, monkeypatch, capsys):
    (rig.folder / "hidden").mkdir()
    (rig.folder / "hidden/only_there.py").write_text("import sys\nclass Thing:\n    argument = sys.argv[-1]\n")
    monkeypatch.setattr(sys, "argv", ["train.py", "--lr=0.5"])
    folder = str(rig.folder / "hidden")

    class Importing(Net):
        def setup(self, stage):
            sys.path.append(folder)
            self.thing = __import__("only_there").Thing()
            self.argument = self.thing.argument

    trainer, model = rig.trainer("equal", max_steps=2), Importing()
    trainer.fit(model, rig.loader(samples(16), 4))
    assert (trainer.global_step, model.argument, hasattr(model, "thing")) == (2, "--lr=0.5", False)
    assert (
        "Importing.thing cannot be pickled, or cannot be unpickled on the driver (No module" in capsys.readouterr().err
    )


def test_a_data_modules_data_stays_on_the_workers_for_the_next_call(match):
    class Data(L.LightningDataModule):
        size = 4

        def setup(self, stage):
            if stage == "fit":
                self.train, self.test, self.classes = samples(24), samples(11, 1), 3

        def train_dataloader(self):
            return DataLoader(self.train, self.size)

        def test_dataloader(self):
            return DataLoader(self.test, self.size)

    def scenario(rig):
        trainer, model, data = rig.trainer("lopsided"), Scored(), Data()
        data.size = 8 if rig.reference else 4
        trainer.fit(model, data)
        assert hasattr(data, "train") == rig.reference
        results = rig.trainer("lopsided").test(model, data)
        data.test = samples(7, 2)
        return results, trainer.test(model, data), data.classes

    match(scenario)


def test_the_processs_settings_and_a_notebooks_globals_reach_the_workers(match):
    cell = {"__name__": "__main__", "Net": Net, "torch": torch, "SCALE": 1.0}
    exec(
        "class Scaled(Net):\n"
        "    def training_step(self, batch):\n"
        "        self.flags = [torch.are_deterministic_algorithms_enabled(), torch.ones(1).element_size()]\n"
        "        return SCALE * self.loss([batch[0].double(), batch[1]])\n",
        cell,
    )

    def scenario(rig):
        found = []
        L.seed_everything(5)
        torch.set_default_dtype(torch.float64)
        try:
            for cell["SCALE"] in (1.0, 3.0):
                trainer, model = rig.trainer("lopsided", deterministic=True), cell["Scaled"]()
                found += [fitted(trainer, model, rig.loader(samples(29), 4, True)), model.flags]
                torch.manual_seed(1)
        finally:
            torch.set_default_dtype(torch.float32)
            torch.use_deterministic_algorithms(False)
        return found

    assert match(scenario)[1] == [True, 8]


def test_loggers_and_checkpoint_plugins_run_in_the_driver(rig, capsys):
    class Board(Recorder):
        lock = experiment = None

    class Counting(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            saved.append((os.getpid(), checkpoint["global_step"]))
            super().save_checkpoint(checkpoint, path)

    class Talker(Net):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.tensor(1.0))

        def training_step(self, batch):
            self.log("loss", loss := self.loss(batch), prog_bar=True)
            return loss + self.bias

        def on_train_epoch_end(self):
            assert isinstance(self.loggers[1], Recorder)
            self.loggers[1].experiment.set()
            self.loggers[1].log_metrics({"bias": self.bias}, self.global_step)
            self.print("the end, said by rank 0")

    board, saved, folder = Board(), [], rig.folder
    board.experiment = threading.Event()
    options = {"enable_checkpointing": True, "enable_progress_bar": True, "plugins": Counting(), "log_every_n_steps": 1}
    rig.play(
        lambda rig: rig.trainer("lopsided", logger=[CSVLogger(folder), board], **options).fit(
            Talker(), rig.loader(samples(16), 4)
        )
    )
    with (folder / "lightning_logs/version_0/metrics.csv").open() as file:
        written = [float(row["loss"]) for row in csv.DictReader(file) if row["loss"]]
    assert written == [value for _, value in board.values["loss"]]
    assert len(written) == 4
    assert board.experiment.is_set()
    assert 1 > board.values["bias"][0][1] > board.values["bias"][1][1]
    assert saved == [(os.getpid(), 2), (os.getpid(), 4)]
    printed = capsys.readouterr().out
    assert all(phrase in printed for phrase in ("Epoch 1", "starting with a global batch of 8", "said by rank 0")), (
        printed
    )


def test_the_learning_rate_finder(match):
    class Tuned(Net):
        lr = 0.1

    def scenario(rig):
        model = Tuned()
        finder = Tuner(rig.trainer("lopsided")).lr_find(model, rig.loader(samples(64), 4), num_training=25)
        return finder.results["loss"], model.lr, weights(model)

    match(scenario)


def test_a_compiled_model_and_the_other_import_name(tmp_path):
    class Old(legacy.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = mlp()

        def training_step(self, batch):
            self.compiling = torch.compiler.is_compiling()
            return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def scenario(rig):
        model = Old()
        trainer = rig.trainer("equal", package=legacy, strategy="auto" if rig.reference else "hetero", max_steps=3)
        trainer.fit(model if rig.reference else torch.compile(model, backend="eager"), rig.loader(samples(29), 4))
        assert model.compiling != rig.reference
        return weights(model)

    torch.testing.assert_close(Rig(2, tmp_path).play(scenario), Rig(2, tmp_path, reference=True).play(scenario))


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in ("standin", "cuda", "mps")]
)
def test_what_comes_back_from_a_gpu_is_on_the_cpu(tmp_path, kind):
    assert "matches the reference" in run_python(ROOT / "tests/support/mixed_driver.py", kind, cwd=tmp_path)


def test_a_spawned_loader_worker_gets_a_notebooks_dataset(match):
    cell = {"__name__": "__main__", "samples": samples}
    exec("class Own(list):\n    def __getitem__(self, index):\n        return samples(8)[index]\n", cell)

    def scenario(rig):
        options = {} if rig.reference else {"num_workers": 1, "multiprocessing_context": "spawn"}
        return fitted(rig.trainer("equal", max_epochs=1), Net(), rig.loader(cell["Own"](range(8)), 2, **options))

    match(scenario)


@pytest.mark.parametrize("where", ["model", "dataset", "global", "callback"])
def test_what_cannot_be_pickled_is_named(rig, where):
    lock = threading.Lock()

    class Locked(Dataset):
        def __init__(self):
            self.handles = {"db": lock}

    class Closing(Net):
        def on_train_end(self):
            lock.release()

    model, data, callback = Closing() if where == "global" else Net(), samples(8), L.Callback()
    if where == "model":
        model.layers[0].guard = lock
    elif where == "callback":
        callback.guard = lock
    path = {
        "model": "Net.layers.0.guard",
        "dataset": "loaders.dataset.handles['db']",
        "global": "Closing.on_train_end, which uses lock",
        "callback": "Callback.guard",
    }[where]
    with pytest.raises(TypeError) as caught:
        rig.trainer("equal", callbacks=callback).fit(model, DataLoader(Locked() if where == "dataset" else data))
    assert str(caught.value).startswith(f"{path}, a _thread.lock, cannot be pickled")


class Stricken(Net):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.driver = fault, os.getpid()

    def on_train_batch_start(self, *_):
        if self.global_step == 3 and self.global_rank == (self.fault != "SIGKILL"):
            print("fault fired")
            if self.fault == "raise":
                raise KeyError("the original cause")
            os.kill(os.getpid() if self.fault == "SIGKILL" else self.driver, getattr(signal, self.fault))


def test_a_workers_exception_is_raised_here_and_the_training_so_far_is_kept(rig, tmp_path):
    def scenario(rig):
        trainer, model = (
            rig.trainer("lopsided", callbacks=OnExceptionCheckpoint(tmp_path), enable_checkpointing=True),
            Stricken("raise"),
        )
        with pytest.raises(KeyError, match="the original cause") as caught:
            trainer.fit(model, rig.loader(samples(64), 4))
        assert "on rank 1" in str(caught.value.__cause__)
        assert "in on_train_batch_start" in str(caught.value.__cause__)
        assert (trainer.global_step, len(trainer.callbacks)) == (3, 1)
        return weights(model)

    expected = Rig(2, tmp_path, True).play(
        lambda rig: fitted(rig.trainer(max_steps=3), Net(), rig.loader(samples(64), 4))
    )
    torch.testing.assert_close(rig.play(scenario), expected)
    torch.testing.assert_close(torch.load(tmp_path / "on_exception.ckpt")["state_dict"], expected)
    assert not workers()


def test_the_last_workers_loss_is_named_and_no_checkpoint_is_overwritten(rig, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        trainer = rig.trainer("lopsided", callbacks=OnExceptionCheckpoint(tmp_path), enable_checkpointing=True)
        # Whichever becomes rank 0 meets the same fault.
        with pytest.raises(RankFailure, match=r"rank 0 on \S+ was killed by SIGKILL.* No worker is left"):
            trainer.fit(Stricken("SIGKILL"), rig.loader(samples(64), 4, num_workers=1))
    assert not list(tmp_path.glob("**/*.ckpt"))
    assert not workers()


def test_a_module_that_a_notebook_has_reloaded_gets_new_workers(rig, monkeypatch):
    monkeypatch.syspath_prepend(rig.folder)
    found = []
    for value in ("1.0", "22.0"):
        (rig.folder / "edited.py").write_text(f"def test_step(self, batch):\n    self.log('value', {value})\n")
        monkeypatch.delitem(sys.modules, "edited", raising=False)
        kind = type("Edited", (Net,), {"test_step": __import__("edited").test_step})
        found += rig.trainer("equal").test(kind(), rig.loader(samples(8), 4))
    assert found == [{"value": 1}, {"value": 22}]


def test_a_worker_that_has_frozen_between_calls_is_replaced(rig):
    trainer = rig.trainer("equal")
    trainer.test(Scored(), rig.loader(samples(8), 4))
    (frozen := workers()[0]).suspend()
    while frozen.status() != psutil.STATUS_STOPPED:
        time.sleep(0.01)
    trainer.test(Scored(), rig.loader(samples(8), 4))
    assert (trainer.world_size, frozen.is_running()) == (2, False)


@pytest.mark.parametrize(("name", "code"), [("SIGINT", 1), ("SIGTERM", 143), ("SIGHUP", 143)])
def test_a_signal_to_the_driver_stops_the_workers_and_brings_back_the_weights(rig, name, code, capsys):
    model = Stricken(name)
    before, trainer = model.layers[0].weight.clone(), rig.trainer("lopsided", max_steps=10**6)
    on_hangup = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    try:
        with pytest.raises(SystemExit) as caught:
            trainer.fit(model, rig.loader(samples(64), 4))
    finally:
        signal.signal(signal.SIGHUP, on_hangup)
        # Lightning leaves it ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
    assert (trainer.interrupted, caught.value.code) == (True, code)
    assert trainer.global_step >= 3
    assert not torch.equal(before, model.layers[0].weight)
    if name != "SIGINT":
        path = str(rig.folder / "interrupted.ckpt")
        assert f"To resume: trainer.fit(..., ckpt_path={path!r})" in capsys.readouterr().err
        torch.testing.assert_close(torch.load(path)["state_dict"], weights(model))
    assert not workers()


def test_lists_and_dicts_of_outputs_come_back_whole(rig, capsys):
    class Collecting(Net):
        def __init__(self):
            super().__init__()
            self.indices, self.zeros, self.by_label, self.by_index, self.rates = ["earlier"], [], {}, {}, []
            self.correct = 0

        def on_train_batch_end(self, *_):
            self.rates.append(self.global_step)

        def test_step(self, batch):
            self.indices += batch[2].tolist()
            self.zeros += [0] * len(batch[2])
            self.correct += int(batch[2].sum())
            for index in batch[2].tolist():
                self.by_label.setdefault(min(index // 2, 3) if index % 2 else -1, []).append(index)
                self.by_index[index] = torch.tensor(index)

    def scenario(rig):
        (trainer := rig.trainer("equal", max_epochs=1)).fit(model := Collecting(), rig.loader(samples(16), 4))
        trainer.test(model, rig.loader(samples(16), 4), verbose=False)
        return model

    model, everything = rig.play(scenario), list(range(16))
    assert sorted(index for _, _, indices in model.seen for index in indices) == everything
    assert (model.indices[0], sorted(model.indices[1:]), model.zeros) == ("earlier", everything, [0] * 16)
    assert sorted(index for each in model.by_label.values() for index in each) == sorted(model.by_index) == everything
    assert model.rates == [1, 2]
    assert "the ranks hold different values of correct, and only rank 0's come back" in capsys.readouterr().out
