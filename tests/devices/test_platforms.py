"""What differs on a Mac, on Windows and between cards, with the system's answers given."""

import os
import platform
import resource
import subprocess
import time
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch

from lightning_hetero.devices import choice, cpu, power, threads
from lightning_hetero.devices.cuda import Cuda
from lightning_hetero.devices.mps import Mps
from support.models import Net, samples
from support.processes import run_python
from support.rig import Rig

WHEEL = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "compute_100"]


@pytest.mark.parametrize(
    ("built", "card", "is_usable"),
    [
        (WHEEL, (6, 1), False),
        (WHEEL, (7, 0), False),
        (WHEEL, (7, 5), True),
        (WHEEL, (8, 9), True),
        (WHEEL, (12, 0), True),
        (WHEEL[:-1], (12, 0), False),
        (["gfx90a:xnack-", "gfx1100"], "gfx90a:sramecc+", True),
        (["gfx90a", "gfx1100"], "gfx803", False),
    ],
    ids=str,
)
def test_auto_leaves_out_a_card_that_torch_has_no_kernels_for(monkeypatch, built, card, is_usable):
    is_amd = isinstance(card, str)
    facts = {"gcnArchName": card} if is_amd else dict(zip(("major", "minor"), card, strict=True))
    monkeypatch.setattr(torch.version, "hip", "6.4" if is_amd else None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name="Old Card", **facts))
    assert (torch.device("cuda", 0) in choice.parse("auto")) == is_usable
    if not is_usable:
        with pytest.raises(ValueError, match=r"cuda:0 cannot be used: .* none for its Old Card"):
            Cuda(choice.parse("cuda:0")[0]).prepare()


def test_a_driver_that_does_not_start_is_named_and_left_alone_if_only_cpus_are(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", start := mock.Mock(side_effect=RuntimeError("Too old.")))
    assert (choice.parse("cpu,cpu"), start.called) == ([torch.device("cpu")] * 2, False)
    assert torch.device("cuda", 0) not in choice.parse("auto")
    assert choice.unusable() == {torch.device("cuda", 0): "Too old"}


CHILD = """
import os
from lightning_hetero.launchers.command import Command
from lightning_hetero.launchers.coordinator_link import host_alone
from lightning_hetero.launchers.local_ranks import LocalRanks
os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
link, report = host_alone(), "import os; print('order=' + os.environ['CUDA_DEVICE_ORDER'] + '.')"
LocalRanks(link.client, link.agent.number, Command(["-c", report], None), {1: {}}).wait(60)
"""


def test_later_ranks_start_with_the_order_of_cards_that_rank_0_started_with(tmp_path):
    assert "order=FASTEST_FIRST." in run_python("-c", CHILD, cwd=tmp_path, env={"CUDA_DEVICE_ORDER": "FASTEST_FIRST"})


def test_a_mac_is_kept_awake_for_as_long_as_it_trains(tmp_path, monkeypatch):
    class Watching(Net):
        def on_train_end(self):
            while not (tmp_path / "asked").exists() or not (tmp_path / "asked").read_text():
                time.sleep(0.01)

    (program := tmp_path / "caffeinate").write_text(f'#!/bin/sh\necho $$ "$@" > {tmp_path}/asked\nexec sleep 60\n')
    program.chmod(0o755)
    monkeypatch.setattr(power, "_CAFFEINATE", program)
    monkeypatch.setattr(power, "sys", SimpleNamespace(platform="darwin"))
    Rig(1, tmp_path).play(lambda rig: rig.trainer(max_steps=1).fit(Watching(), rig.loader(samples(8), 4)))
    pid, *arguments = (tmp_path / "asked").read_text().split()
    assert arguments == ["-i", "-s", "-w", str(os.getpid())]
    assert not psutil.pid_exists(int(pid))


def test_efficiency_cores_are_not_counted(monkeypatch):
    monkeypatch.setattr(threads, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(subprocess, "check_output", lambda line: {"hw.perflevel0.physicalcpu": b"6\n"}[line[-1]])
    assert threads.usable_cores() == 6


@pytest.mark.parametrize(
    ("variables", "calls"), [({}, [mock.call(1.0)]), ({"PYTORCH_MPS_HIGH_WATERMARK_RATIO": "0"}, [])]
)
def test_mps_runs_out_of_memory_at_its_recommended_working_set_unless_the_user_has_chosen(variables, calls):
    with mock.patch.dict(os.environ, variables), mock.patch.object(torch.mps, "set_per_process_memory_fraction") as cap:
        Mps(torch.device("mps")).prepare()
    assert cap.call_args_list == calls


def test_the_limit_of_a_container_or_a_scheduler_bounds_the_cpus_free_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cpu, "_OWN_CGROUP", tmp_path / "own")
    (tmp_path / "own").write_text("0::/job/step\n")
    for folder, limit in [("job", "1000"), ("job/step", "max")]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "memory.stat").write_text("anon 300\nfile 500\nshmem 100\n")
        (tmp_path / folder / "memory.max").write_text(f"{limit}\n")
    assert cpu.Cpu(torch.device("cpu")).free_memory() == 600
    (tmp_path / "job/memory.max").write_text("max\n")
    assert cpu.Cpu(torch.device("cpu")).free_memory() > 10**7


def test_the_bridge_raises_a_low_limit_of_open_files(three_ranks):
    def scenario(rig):
        usual = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 20, usual[1]))
        (trainer := rig.trainer(max_steps=1)).fit(Net(), rig.loader(samples(12), 4))
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)
        return trainer.global_step

    assert three_ranks.run(scenario) == [1] * 3


ON_WINDOWS = """
import sys, lightning as L, psutil
sys.modules.update(fcntl=None, resource=None)
import lightning_hetero
sys.platform = "win32"
try:
    L.Trainer(strategy="hetero", accelerator="cpu")
except RuntimeError as error:
    print(error)
"""


def test_windows_is_refused_at_once(tmp_path):
    assert "Run it in WSL 2" in run_python("-c", ON_WINDOWS, cwd=tmp_path)
