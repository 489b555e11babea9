"""`lightning_hetero.plain` while workers are lost, join, leave and sit out."""

import itertools
import os
import signal
import time
from functools import partial

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from lightning_hetero.base.errors import RankFailure
from lightning_hetero.comm.store import CoordinatorStore
from lightning_hetero.plain import DistributedTrainer
from lightning_hetero.remote.driver import session
from support.plain import (
    InTurn,
    Net,
    Noise,
    Parts,
    config,
    in_loader_batches,
    match_one_process,
    once,
    rank,
    reference,
    seed_of,
)

external = pytest.mark.external


class Striking(torch.optim.SGD):
    """It counts its steps in its state, and calls ``strike`` with each place and count."""

    def __init__(self, strike, model, settings):
        super().__init__(model.parameters(), settings.learning_rate, momentum=0.9)
        self.strike, self.first = strike, self.param_groups[0]["params"][0]
        self.first.register_hook(lambda _: self.reach("backward"))

    def reach(self, where):
        self.strike(where, self.state[self.first].get("steps", 0))

    def step(self, closure):
        self.reach("forward")
        super().step(closure)
        self.reach("optimizer")
        self.state[self.first]["steps"] = self.state[self.first].get("steps", 0) + 1


def fault(folder, where="forward", victim=1, step=4, how=signal.SIGKILL):
    def strike(place, steps):
        if (place, rank(), steps) == (where, victim, step) and once(folder / "fired"):
            os.kill(os.getpid(), how)

    return partial(Striking, strike)


def counting(model, inputs):
    model.calls += 1
    return inputs * (1 + (model.calls > 6))


def counting_net(before=counting):
    model = Net(before=before)
    model.calls = 0
    return model


class Iterated(Noise):
    """Its position is inside an iterator."""

    def __init__(self):
        self.numbers = itertools.count()

    def get_batch(self, batch_size, device):
        numbers = torch.tensor(list(itertools.islice(self.numbers, batch_size)))
        return (numbers[:, None] * torch.arange(1.0, 11)).sin(), numbers % 3


def test_a_lost_worker_changes_nothing_and_leaving_ends_the_rest(tmp_path):
    before = set(psutil.Process().children())
    factory = Parts(counting_net, optimizer=fault(tmp_path, "backward", victim=0))
    trainer, results = match_one_process(factory, Iterated, config(), [7, 4])
    assert (results[3]["num_workers"], results[4]["num_workers"], trainer.model.calls) == (2, 1, 11)
    with trainer:
        assert set(psutil.Process().children()) > before
    assert set(psutil.Process().children()) <= before


@external
@pytest.mark.parametrize(
    ("where", "victim", "step"), [("forward", 0, 0), ("forward", 1, 3), ("optimizer", 0, 3), ("optimizer", 0, 11)]
)
def test_a_worker_is_lost_while_they_take_turns_to_load(where, victim, step, tmp_path):
    factory = Parts(counting_net, optimizer=fault(tmp_path, where, victim, step))
    match_one_process(factory, Noise, config(3, checkpoint_interval=4), [12], checkpoint_path=tmp_path / "auto")
    assert (tmp_path / "fired").exists()
    assert [torch.load(tmp_path / f"auto_iter_{each}.pt")["iteration"] for each in (4, 8, 12)] == [4, 8, 12]


@external
def test_a_repeated_step_counts_once_in_batchnorms_statistics(tmp_path):
    factory = Parts(partial(Net, nn.BatchNorm1d(8)), optimizer=fault(tmp_path, "backward"))
    (trainer := DistributedTrainer(factory, Noise(), config())).train(7)
    assert (tmp_path / "fired").exists()
    assert trainer.model[1].num_batches_tracked == 7


@external
@pytest.mark.parametrize("is_sliced", [True, False])
def test_a_loss_keeps_its_scale_and_its_loader_batches_on_fewer_workers(is_sliced, tmp_path):
    def criterion(outputs, targets):
        total = F.cross_entropy(outputs, targets, reduction="none").sum() / 12
        return total if is_sliced else total.sqrt()

    factory = Parts(criterion=lambda: criterion, optimizer=fault(tmp_path))
    _, results = match_one_process(factory, Noise, config(3), [8, 3], in_loader_batches(3))
    assert results[-1]["num_workers"] == 2


@external
def test_a_worker_is_lost_between_two_calls_of_a_closure(tmp_path):
    def lbfgs(model, _):
        def strike(_):
            if (next(passes), rank()) == (4, 1) and once(tmp_path / "fired"):
                os.kill(os.getpid(), signal.SIGKILL)

        passes = itertools.count()
        model[0].weight.register_hook(strike)
        return torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)

    _, results = match_one_process(Parts(optimizer=lbfgs), Noise, config(), [4], tolerance=1e-3)
    assert [each["num_workers"] for each in results] == [2, 1, 1, 1]


def waiting_for(size, model, inputs):
    """Go slowly while there are fewer ranks."""
    time.sleep(0.25 * (rank() is not None and dist.get_world_size() < size))
    return counting(model, inputs)


@external
@pytest.mark.parametrize(("loader", "how"), [(Iterated, signal.SIGKILL), (Noise, signal.SIGTERM)])
def test_a_new_worker_gets_the_model_the_optimizer_and_the_loaders_position(loader, how, tmp_path):
    factory = Parts(partial(counting_net, partial(waiting_for, 2)), optimizer=fault(tmp_path, victim=0, how=how))
    _, results = match_one_process(factory, loader, config(learning_rate=0.01), [90], tolerance=1e-4)
    assert [size for size, _ in itertools.groupby(each["num_workers"] for each in results)][:3] == [2, 1, 2]


@external
def test_a_worker_that_slows_training_down_sits_out(capsys):
    def before(*_):
        time.sleep(0.1 if rank() == 1 else 0.002 * (rank() == 0))

    factory = Parts(partial(Net, before=before))
    _, results = match_one_process(factory, Noise, config(learning_rate=0.01), [600], tolerance=1e-3)
    assert "going on without rank 1" in capsys.readouterr().out
    assert sum(each["num_workers"] == 2 for each in results) < 100


def resumed_steps(factory, loader):
    """Check the checkpoint that a stopped run has left against the reference, and return its iteration."""
    trainer = DistributedTrainer(factory, loader(), config())
    trainer.load_checkpoint("lightning_logs/interrupted.pt")
    steps = torch.load("lightning_logs/interrupted.pt")["iteration"]
    model, _ = reference(factory, loader(), config(), seed_of(trainer), steps)
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())
    return steps


@external
def test_sigterm_to_the_driver_leaves_a_checkpoint(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    factory = Parts(partial(Net, before=lambda *_: time.sleep(0.01)))
    with pytest.raises(SystemExit, match="143"):
        DistributedTrainer(factory, InTurn(), config()).train(
            5000, lambda number, _: number == 3 and os.kill(os.getpid(), signal.SIGTERM)
        )
    assert "To go on, call load_checkpoint(" in capsys.readouterr().err
    assert 3 <= resumed_steps(factory, InTurn) < 200


@external
def test_a_step_that_needs_every_worker_stops_with_a_checkpoint(tmp_path, monkeypatch):
    def criterion(outputs, targets):
        if rank() is not None:
            dist.barrier()
        return F.cross_entropy(outputs, targets)

    monkeypatch.chdir(tmp_path)
    factory = Parts(criterion=lambda: criterion, optimizer=fault(tmp_path))
    with pytest.raises(RankFailure, match="cannot go on, because the step calls a collective"):
        DistributedTrainer(factory, Noise(), config()).train(9)
    assert resumed_steps(factory, Noise) == 4


@external
def test_after_an_error_in_a_step_the_next_call_takes_the_same_batch(tmp_path):
    def strike(place, steps):
        if (place, rank(), steps) == ("backward", 1, 3) and once(tmp_path / "fired"):
            raise KeyError("bad sample")

    factory = Parts(counting_net, optimizer=partial(Striking, strike))
    trainer = DistributedTrainer(factory, Iterated(), config())
    with pytest.raises(KeyError, match="bad sample"):
        trainer.train(9)
    assert trainer.train(5)[0]["iteration"] == 4
    model, _ = reference(factory, Iterated(), config(), seed_of(trainer), 8)
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())


@external
def test_ctrl_c_during_an_update_lets_it_finish(tmp_path):
    factory = Parts(optimizer=fault(tmp_path, "optimizer", victim=0, how=signal.SIGINT))
    trainer = DistributedTrainer(factory, InTurn(), config())
    with pytest.raises(KeyboardInterrupt):
        trainer.train(9)
    assert trainer.train(3)[0]["iteration"] == 6
    model, _ = reference(factory, InTurn(), config(), seed_of(trainer), 8)
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())


@external
def test_synchronised_batchnorm_goes_on_with_one_worker(tmp_path):
    layers = iter([nn.SyncBatchNorm(8), nn.BatchNorm1d(8)])
    factory = Parts(lambda: Net(next(layers)), optimizer=fault(tmp_path))
    _, results = match_one_process(factory, Noise, config(), [8])
    assert results[-1]["num_workers"] == 1


@external
def test_a_failure_in_a_later_call_saves_the_earlier_calls(tmp_path, monkeypatch):
    def strike(place, steps):
        if steps == 4 and rank() is not None:
            os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.chdir(tmp_path)
    trainer = DistributedTrainer(factory := Parts(optimizer=partial(Striking, strike)), Noise(), config())
    trainer.train(3)
    with pytest.raises(RankFailure, match="No worker is left"):
        trainer.train(3)
    assert resumed_steps(factory, Noise) == 3


@external
def test_a_first_update_that_fails_halfway_is_rolled_back(tmp_path):
    def strike(place, steps):
        if (place, rank()) == ("optimizer", 0) and once(tmp_path / "fired"):
            raise torch.OutOfMemoryError("out of memory")

    trainer = DistributedTrainer(factory := Parts(optimizer=partial(Striking, strike)), Noise(), config())
    with pytest.raises(torch.OutOfMemoryError):
        trainer.train(3)
    trainer.train(3)
    model, _ = reference(factory, Noise(), config(), seed_of(trainer), 3)
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())


@external
def test_a_worker_is_lost_in_the_second_closure_call_of_the_first_step(tmp_path):
    class TwoCalls(torch.optim.SGD):
        def step(self, closure):
            super().step(closure)
            if rank() == 1 and once(tmp_path / "fired"):
                os.kill(os.getpid(), signal.SIGKILL)
            return super().step(closure)

    factory = Parts(optimizer=lambda model, _: TwoCalls(model.parameters(), 0.1, momentum=0.9))
    assert match_one_process(factory, Noise, config(), [3])[1][0]["num_workers"] == 1


@external
@pytest.mark.skipif(
    torch.__version__ < "2.9", reason="an older Gloo has one timeout for connecting and for collectives"
)
@pytest.mark.parametrize("second", [0, 1])
def test_a_second_worker_is_lost_while_gloo_connects(second, tmp_path, monkeypatch):
    def strike(place, steps):
        if (place, rank(), steps) == ("optimizer", second, 2):
            stock = CoordinatorStore.set
            CoordinatorStore.set = lambda *args: (stock(*args), time.sleep(0.02), os.kill(os.getpid(), signal.SIGKILL))
        if (place, rank(), steps) == ("forward", 2, 3) and once(tmp_path / "fired"):
            os.kill(os.getpid(), signal.SIGKILL)

    session.close()
    monkeypatch.setenv("HETERO_TIMEOUTS", '{"gloo_connect": 5}')
    _, results = match_one_process(Parts(optimizer=partial(Striking, strike)), Noise, config(3), [5])
    assert results[3]["num_workers"] == 1
    assert results[3]["total_step_time"] < 20
