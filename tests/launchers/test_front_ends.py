import csv
import sys

import pytest
import torch

from support.models import Net, fitted, samples
from support.processes import ROOT, Program, run_python
from support.rig import Rig

CLI, CONFIG = ROOT / "examples/cli.py", ROOT / "examples/cli.yaml"


def logged(folder):
    with next(folder.glob("lightning_logs/*/metrics.csv")).open() as file:
        return [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]


def last(rows, name):
    return [row[name] for row in rows if name in row][-1]


@pytest.mark.external
def test_lightning_cli_runs_its_own_printed_config(tmp_path):
    printed = run_python(
        CLI, "fit", "--config", CONFIG, "--trainer.strategy.shares", "[3, 1]", "--print_config", cwd=tmp_path
    )
    assert "class_path: lightning_hetero.HeteroStrategy" in printed
    (tmp_path / "printed.yaml").write_text(printed)
    run_python(
        CLI,
        "fit",
        "--config",
        "printed.yaml",
        "--trainer.logger=CSVLogger",
        "--trainer.logger.save_dir=.",
        cwd=tmp_path,
    )
    assert last(logged(tmp_path), "hetero/rank0/batch_size") == 48
    assert last(logged(tmp_path), "accuracy") > 0.9


def test_lightning_cli_takes_the_name(tmp_path):
    (tmp_path / "name.yaml").write_text(
        "trainer: {strategy: hetero, accelerator: cpu, devices: 2, max_epochs: 1, log_every_n_steps: 5}\n"
        "optimizer: {class_path: Adam}\n"
    )
    assert "starting with a global batch of 64" in run_python(CLI, "fit", "--config", "name.yaml", cwd=tmp_path)


def test_lightning_cli_rejects_a_misspelt_option_by_name(tmp_path):
    (tmp_path / "typo.yaml").write_text(CONFIG.read_text().replace("global_batch_size", "global_batchsize"))
    with Program(sys.executable, CLI, "fit", "--config", "typo.yaml", cwd=tmp_path) as program:
        assert program.finish() == 2
        assert "global_batchsize" in program.output


SCRIPT = """
import sys
sys.path.insert(0, {tests!r})
import lightning as L, lightning_hetero, torch
from torch.utils.data import DataLoader
from support.models import Net, samples, weights

def train(devices, epochs, path):
    torch.manual_seed(0)
    trainer = L.Trainer(strategy="hetero", accelerator="cpu", devices=devices, max_epochs=epochs, barebones=True)
    trainer.fit(model := Net(), DataLoader(samples(53), 12 // devices, shuffle=True))
    torch.save(weights(model), path.format(rank=trainer.global_rank))
""".format(tests=str(ROOT / "tests"))


def assert_reference(path, epochs):
    rig = Rig(1, path.parent, reference=True)
    expected = rig.play(lambda rig: fitted(rig.trainer(max_epochs=epochs), Net(), rig.loader(samples(53), 12, True)))
    torch.testing.assert_close(torch.load(path), expected)


def test_a_hydra_sweep_runs_each_job_once(tmp_path):
    (tmp_path / "config.yaml").write_text("devices: 2\nepochs: 1\n")
    (tmp_path / "app.py").write_text(
        SCRIPT
        + """
import hydra

@hydra.main(".", "config", version_base=None)
def main(config):
    with open("../../ran", "a") as file:
        file.write(f"{config.devices}-{config.epochs} ")
    train(config.devices, config.epochs, "weights{rank}.pt")

main()
"""
    )
    sweep = ["-m", "devices=2,3", "hydra.job.chdir=true", "hydra.sweep.dir=sweep", "epochs=2"]
    run_python("app.py", *sweep, cwd=tmp_path)
    assert (tmp_path / "ran").read_text().split() == ["2-2"] * 2 + ["3-2"] * 3
    assert_reference(tmp_path / "sweep/0/weights1.pt", 2)
    assert_reference(tmp_path / "sweep/1/weights2.pt", 2)


def test_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT + "train(2, 2, 'weights{rank}.pt')\n")
    run_python(
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
        "train.py",
        cwd=tmp_path,
    )
    assert_reference(tmp_path / "weights1.pt", 2)
