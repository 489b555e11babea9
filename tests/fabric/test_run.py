"""Starting, saving and stopping a run with Fabric."""

import json

import lightning as L
import pytest
import torch
from torch.nn import functional as F

from lightning_hetero.fabric import HeteroAccelerator, HeteroStrategy
from support import fabric_script
from support.command import HETERO, finished
from support.loops import launched, sgd, train
from support.models import FEATURES, mlp, samples, weights
from support.processes import Program
from support.records import read

SCRIPT = fabric_script.__file__
SHORT_WAITS = {"HETERO_TIMEOUTS": json.dumps({"agreement": 1})}


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def launch(folder, *arguments):
    return Program(HETERO, "launch", "--devices", "cpu,cpu", SCRIPT, *arguments, cwd=folder, env=SHORT_WAITS)


def test_hetero_launch_balances_an_unedited_script(tmp_path):
    output = finished(launch(tmp_path))
    torch.testing.assert_close(torch.load(tmp_path / "result.pt")["model"], weights(fabric_script.main()[1]))
    assert "running the script's Fabric with" in output
    assert "starting with a global batch of 24, over gloo" in output
    found = read(tmp_path / "logs")
    summary = found.summary()
    assert (summary["state"], summary["samples"], list(summary["metrics"])) == ("finished", 24 * 60, ["loss"])
    assert summary["ranks"][0]["share"] > 0.6


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("exception 1", "KeyError: 'the original cause'"),
        ("exception 0", "KeyError: 'the original cause'"),
        ("SIGKILL 1", "rank 1 was killed by SIGKILL"),
        ("SIGKILL 0", "rank 0 has gone"),
        ("SIGTERM 1", "received SIGTERM"),
        ("SIGTERM-idle 0", "received SIGTERM"),
        ("exit 1", "rank 1 is ending its script"),
    ],
)
def test_a_fault_on_one_rank_stops_all_with_the_cause_and_a_checkpoint(tmp_path, fault, cause):
    with launch(tmp_path, *fault.split()) as program:
        assert program.finish(90) != 0
        assert cause in program.output, program.output
        assert program.output.count("has saved a checkpoint") == 1, program.output
    saved = torch.load(tmp_path / "interrupted.ckpt")
    assert saved["updates"] == 12
    torch.testing.assert_close(saved["model"], weights(fabric_script.main(steps=12)[1]))
    if fault.startswith("exception"):
        assert cause in read(tmp_path / "logs").error


def test_a_run_that_needs_a_driver_is_refused_before_it_trains(tmp_path):
    output = finished(Program(HETERO, "launch", "--address", "127.0.0.1:1", SCRIPT, cwd=tmp_path), code=1)
    assert "--coordinator" in output
    assert not (tmp_path / "result.pt").exists()


@pytest.mark.parametrize("sharding", ["none", "optimizer"])
def test_a_checkpoint_is_an_ordinary_one_and_resumes_on_other_ranks(two_ranks, three_ranks, sharding):
    def scenario(rig, path=None, load=False, epochs=1):
        fabric, model = launched(rig, hetero={"sharding": sharding}), mlp()
        model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), 0.01))
        loader = fabric.setup_dataloaders(rig.loader(samples(120), 12 // rig.size))
        state = {"model": model, "optimizer": optimizer, "loader": loader}
        if load:
            fabric.load(path, state, weights_only=False)
        for batch in (each for _ in range(epochs) for each in loader):
            fabric.backward(cross_entropy(model, batch))
            optimizer.step()
            optimizer.zero_grad()
        if path and not load:
            fabric.save(path, state)
        return weights(model)

    path = two_ranks.folder / "saved.pt"
    two_ranks.run(lambda rig: scenario(rig, path))
    assert ("optimizer state" in two_ranks.output) == (sharding == "optimizer")
    assert b"lightning_hetero" not in path.read_bytes()
    expected = two_ranks.reference(lambda rig: scenario(rig, epochs=2))
    torch.testing.assert_close(three_ranks.run(lambda rig: scenario(rig, path, load=True))[2], expected)
    torch.testing.assert_close(two_ranks.reference(lambda rig: scenario(rig, path, load=True)), expected)


def test_the_collectives_and_the_loaders_look_as_under_ddp(two_ranks, three_ranks):
    def scenario(rig):
        fabric = launched(rig)
        loader = fabric.setup_dataloaders(rig.loader(samples(23), 4, shuffle=True))
        with fabric.rank_zero_first():
            assert fabric.is_global_zero or (rig.folder / "first").exists()
            (rig.folder / "first").touch()
        unmanaged = torch.ones((), requires_grad=True)
        fabric.backward(unmanaged * 2)
        assert unmanaged.grad == 2
        seen = [fabric.all_gather(batch[2]).cpu() for _ in range(2) for batch in loader]
        reduced = fabric.all_reduce({"sum": fabric.global_rank + 1.0}, reduce_op="sum")["sum"].item()
        return (
            seen,
            reduced,
            fabric.broadcast(fabric.global_rank, 1),
            len(loader),
            loader.batch_size,
            len(loader.dataset),
        )

    torch.testing.assert_close(two_ranks.run(scenario), two_ranks.run(lambda rig: scenario(rig.under_ddp())))
    assert three_ranks.run(scenario)[2][1:] == (6, 1, 2, 4, 23)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_a_gpu_beside_a_cpu(mixed, precision):
    def scenario(rig):
        fabric = launched(rig, precision="32-true" if rig.reference else precision)
        return train(fabric, mlp(), rig.loader(samples(120), 4), cross_entropy, epochs=1, max_norm=1)

    (first, sizes), (second, _) = mixed.run(scenario)
    tolerance = 1e-4 if precision == "32-true" else 0.03
    torch.testing.assert_close([first, second], [mixed.reference(scenario)[0]] * 2, atol=tolerance, rtol=tolerance)
    assert sizes[-1] == 6


def test_a_compiled_model_is_sliced(two_ranks):
    def scenario(rig):
        model = torch.compile(mlp(), backend="eager")
        found, sizes = train(launched(rig), model, rig.loader(samples(120), 4), cross_entropy, epochs=1)
        torch.compiler.reset()
        return found, sizes

    found, sizes = two_ranks.run(scenario)[0]
    torch.testing.assert_close(found, two_ranks.reference(scenario)[0])
    assert sizes[-1] == 6


def test_no_rank_is_left_without_a_slice_and_an_evaluation_has_equal_batches(two_ranks):
    def scenario(rig):
        fabric, model = launched(rig, [99, 1]), mlp(torch.nn.BatchNorm1d(8))
        model, loader, sizes = fabric.setup(model), fabric.setup_dataloaders(rig.loader(samples(400), 20)), []
        for batch in loader:
            fabric.backward(cross_entropy(model, batch))
            sizes.append(len(batch[0]))
        with torch.no_grad():
            return sizes[-1], {len(batch[0]) for batch in loader}

    assert two_ranks.run(scenario) == [(24, {20}), (16, {20})]


def test_weights_are_initialised_even_if_a_script_asks_for_empty_ones():
    with L.Fabric(strategy="hetero", accelerator="cpu").strategy.module_init_context(empty_init=True):
        assert torch.nn.init.constant_(torch.zeros(3), 7).tolist() == [7] * 3


def test_auto_adds_no_cpu_beside_a_gpu(monkeypatch):
    monkeypatch.setattr(
        "lightning_hetero.devices.choice.usable", lambda: [torch.device("cuda", 0), torch.device("cpu")]
    )
    assert HeteroAccelerator.get_parallel_devices("auto") == [torch.device("cuda", 0)]
    assert HeteroAccelerator.get_parallel_devices(2) == [torch.device("cuda", 0), torch.device("cpu")]


def test_one_rank_trains_by_name_and_leaves_no_patch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before, found = L.Fabric._setup_dataloader, []
    for strategy in ("hetero", "auto"):
        torch.manual_seed(0)
        fabric = L.Fabric(strategy=strategy, accelerator="cpu", devices=1)
        found.append(fabric.launch(train, mlp(), torch.utils.data.DataLoader(samples(50), 4), cross_entropy))
        fabric.strategy.teardown()
    torch.testing.assert_close(*found)
    assert L.Fabric._setup_dataloader is before
    assert read(tmp_path).summary()["samples"] == 100


def skip_one(fabric, model, loader):
    for number, batch in enumerate(loader):
        if (number, fabric.global_rank) != (2, 1):
            fabric.backward(cross_entropy(model, batch))


def fixed_size(fabric, model, loader):
    for features, targets, _ in loader:
        fabric.backward(cross_entropy(model, (features.view(4, FEATURES), targets[: len(features)])))


def own_count(fabric, model, loader):
    optimizer = fabric.setup_optimizers(sgd(model))
    for batch in loader:
        fabric.backward(cross_entropy(model, batch))
        for each in model.parameters():
            each.grad /= len(batch[0])
        optimizer.step()
        optimizer.zero_grad()


def on_rank_zero(fabric, model, loader):
    if fabric.is_global_zero:
        next(iter(loader))
    fabric.all_reduce(1.0)


def other_loader(fabric, model, loader):
    held_out = iter(fabric.setup_dataloaders(torch.utils.data.DataLoader(samples(8), 2)))
    for number, batch in enumerate(loader):
        if number == 10:
            next(held_out)
        fabric.backward(cross_entropy(model, batch))


@pytest.mark.parametrize(
    ("loop", "phrase"),
    [
        (lambda _, model, loader: cross_entropy(model, next(iter(loader))).backward(), "fabric.backward(loss)"),
        (own_count, "by the samples that each rank has had"),
        (on_rank_zero, "a loop over one of Fabric's loaders"),
        (skip_one, "for different batches"),
        (other_loader, "torch.no_grad()"),
        (fixed_size, "needs batches of one size"),
    ],
)
def test_a_loop_that_would_go_wrong_is_stopped_with_the_remedy(two_ranks, loop, phrase):
    def scenario(rig):
        fabric, model = launched(rig), mlp()
        arguments = fabric.setup(model, sgd(model))[0], fabric.setup_dataloaders(rig.loader(samples(200), 4))
        try:
            with fabric.strategy.run.ending_on(Exception):
                loop(fabric, *arguments)
        except RuntimeError as error:
            return str(error)

    assert all(phrase in each + two_ranks.output for each in two_ranks.run(scenario))


def test_bad_settings_are_refused(two_ranks):
    with pytest.raises(ValueError, match="needs a Trainer"):
        HeteroStrategy(compression="powersgd")
    with pytest.raises(ValueError, match="Leave that device out"):
        HeteroStrategy(shares=[1, 0])
    with pytest.raises(TypeError, match="takes no local_steps"):
        HeteroStrategy(local_steps=4)
    two_ranks.refuse(
        lambda rig: launched(rig, hetero={"max_batch_size": 3}).setup_dataloaders(rig.loader(samples(8), 4)),
        "starts with 4 samples",
    )
