import os
from unittest import mock

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.accelerators import MPSAccelerator
from lightning.pytorch.cli import LightningCLI

from lightning_hetero import HeteroAccelerator, HeteroStrategy
from lightning_hetero.devices import KINDS
from lightning_hetero.devices.threads import budgets, usable_cores
from support.models import Net, Recorder, SlowSecondRank, fitted, samples
from support.rig import Rig


@pytest.fixture
def machine(monkeypatch):
    def has(**counts):
        for name in ("cuda", "xpu", "mps"):
            monkeypatch.setattr(KINDS[name], "why_unusable", lambda _: None)
            monkeypatch.setattr(KINDS[name], "count", lambda name=name: counts.get(name, 0))

    return has


def devices_of(package=L, **options):
    trainer = package.Trainer(**{"strategy": "hetero", "accelerator": "hetero", "logger": False, **options})
    return " ".join(map(str, trainer.strategy.parallel_devices))


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        ("auto", "cuda:0 cuda:1 xpu:0 cpu"),
        (" Auto ", "cuda:0 cuda:1 xpu:0 cpu"),
        (-1, "cuda:0 cuda:1 xpu:0 cpu"),
        ("cuda:0,cuda:1,cpu", "cuda:0 cuda:1 cpu"),
        (" CPU , Cuda : 1,", "cpu cuda:1"),
        ("cuda xpu", "cuda:0 xpu:0"),
        ("[rocm:1, 'cpu']", "cuda:1 cpu"),
        ("cpu,cpu", "cpu cpu"),
        (["CPU", torch.device("cuda", 1), 0], "cpu cuda:1 cuda:0"),
        ("1,", "cuda:1"),
        (2, "cuda:0 cuda:1"),
        (" 5", "cuda:0 cuda:1 xpu:0 cpu cpu"),
    ],
    ids=str,
)
@pytest.mark.parametrize("package", [L, pl], ids=["lightning", "pytorch_lightning"])
def test_ways_to_name_devices(machine, package, devices, expected):
    machine(cuda=2, xpu=1)
    assert devices_of(package, devices=devices) == expected


@pytest.mark.parametrize("devices", ["cuda:1", "mps", "cpu,tpu", [3], "cuda:-1", "cuda:0;cpu"], ids=str)
def test_an_absent_device_is_refused_with_those_present(machine, devices):
    machine(cuda=1)
    with pytest.raises(ValueError, match="This machine has cuda:0, cpu"):
        devices_of(devices=devices)


@pytest.mark.parametrize("devices", ["", ",", -2, 1.5, True], ids=repr)
def test_what_names_no_device_is_refused(devices):
    with pytest.raises(ValueError, match="names no device"):
        devices_of(devices=devices)


def test_on_a_mac_every_form_passes_lightnings_guard(machine, monkeypatch, tmp_path):
    machine(mps=1)
    monkeypatch.setattr(MPSAccelerator, "is_available", lambda *_: True)
    monkeypatch.setattr("lightning.fabric.accelerators.mps.MPSAccelerator.is_available", lambda *_: True)
    with pytest.raises(ValueError, match="not supported on the MPS accelerator"):
        devices_of(strategy=HeteroStrategy(), accelerator="auto")
    assert devices_of(accelerator="auto") == "mps:0"
    assert devices_of(strategy=HeteroStrategy()) == "mps:0 cpu"
    assert devices_of(strategy=HeteroStrategy(), accelerator=HeteroAccelerator()) == "mps:0 cpu"
    (tmp_path / "mac.yaml").write_text(
        "trainer:\n  accelerator: hetero\n  devices: mps, cpu\n  logger: false\n  strategy:\n"
        "    class_path: lightning_hetero.HeteroStrategy\n    init_args: {max_batch_size: [8, null]}\n"
    )
    monkeypatch.setattr("sys.argv", ["train.py", "--config", str(tmp_path / "mac.yaml")])
    strategy = LightningCLI(Net, run=False, seed_everything_default=False).trainer.strategy
    assert (str(strategy.root_device), strategy.settings.max_batch_size) == ("mps:0", (8, None))


def test_another_strategy_is_refused():
    with pytest.raises(ValueError, match="strategy='hetero'"):
        L.Trainer(accelerator="hetero", devices="cpu", barebones=True).fit(
            Net(), torch.utils.data.DataLoader(samples(4))
        )


@given(st.lists(st.sampled_from(["cuda", "mps", "cpu"]), min_size=1, max_size=12), st.integers(1, 128))
def test_thread_budgets_are_disjoint_and_leave_cores_for_the_gpus(kinds, cores):
    threads = budgets(kinds, cores)
    assert min(threads) >= 1
    assert sum(threads) <= max(cores, len(kinds))
    assert sum(threads) > cores - len(kinds)
    if cores >= 2 * len(kinds):
        assert all(count >= 2 for count, kind in zip(threads, kinds, strict=True) if kind != "cpu")


@pytest.mark.skipif("OMP_NUM_THREADS" in os.environ, reason="a thread count in the environment is left alone")
def test_each_rank_runs_on_its_thread_budget(two_ranks):
    assert two_ranks.run(lambda rig: torch.get_num_threads()) == budgets(["cpu", "cpu"], usable_cores())


def test_timings_that_lag_a_step_still_move_the_split(two_ranks):
    def scenario(rig):
        with mock.patch("lightning_hetero.lightning.run.loop.LAGGING_BACKENDS", [rig.backend]):
            (trainer := rig.trainer("measured", max_steps=30)).fit(SlowSecondRank(), rig.loader(samples(32 * 30), 16))
        return trainer.strategy.plan.batch_sizes

    fast, slow = two_ranks.run(scenario)[0]
    assert fast > 2 * slow


@pytest.mark.cuda
def test_a_cpu_rank_opens_no_cuda_context(mixed):
    if mixed.kind != "cuda":
        pytest.skip("needs a CUDA rank")

    class Validated(Net):
        def validation_step(self, batch):
            self.log("loss", self.loss(batch))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def scenario(rig):
        loader = rig.loader(samples(16), 4, pin_memory=True, num_workers=1)
        fitted(rig.trainer(precision="16-mixed", enable_checkpointing=True), Validated(), loader, loader)
        return torch._C._cuda_hasPrimaryContext(0), torch.get_num_threads()

    (on_gpu, feeders), (on_cpu, _) = mixed.run(scenario)
    assert (on_gpu, on_cpu) == (True, False)
    assert feeders <= 2


@pytest.mark.cuda
def test_cuda_is_timed_rightly_and_its_queue_never_drains(tmp_path):
    cycles = 100_000_000

    class Queueing(Net):
        def training_step(self, batch):
            self.log("loss", loss := self.loss(batch), on_epoch=True)
            loss.register_hook(lambda _: torch.cuda._sleep(cycles))
            return loss

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return [each.to(device, non_blocking=True) for each in batch]

        def on_train_batch_end(self, *_):
            self.seen.append(not torch.cuda.current_stream().query())

    def scenario(rig):
        trainer = rig.trainer("measured", logger=(logger := Recorder()), log_every_n_steps=20, max_steps=20)
        trainer.fit(model := Queueing(), rig.loader(samples(80), 4, pin_memory=True))
        return model.seen, 4 / logger.all["hetero/samples_per_second"][-1][1]

    busy, measured = Rig(1, tmp_path, accelerator="cuda").play(scenario)
    assert all(busy[3:])
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    torch.cuda._sleep(cycles)
    end.record()
    end.synchronize()
    assert measured == pytest.approx(start.elapsed_time(end) / 1000, rel=0.3)
