"""The larger examples, at a small size. The notebook runs in `cli/test_cluster.py`."""

import runpy
from functools import cache

import lightning as L
import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from hetero_cli.record import read
from support.processes import ROOT, run_python
from support.records import latest

pytestmark = pytest.mark.external

EXAMPLES = ROOT / "examples"


@cache
def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def write_cifar(folder, names, labels):
    """Class 3 is bright, and class 7 dark."""
    folder.mkdir()
    for name in names:
        rows = np.random.default_rng(0).integers(0, 100, (48, labels + 3072), np.uint8)
        rows[::2] += 150
        rows[::2, labels - 1], rows[1::2, labels - 1] = 3, 7
        rows.tofile(folder / name)


def test_resnet_learns_cifar_and_logs_to_mlflow(tmp_path):
    write_cifar(tmp_path / "cifar", ["data_batch_1.bin", "data_batch_2.bin", "test_batch.bin"], 1)
    small = ["--model.width=4", "--data.workers=0", "--trainer.devices=cpu,cpu", "--trainer.max_epochs=5"]
    small += ["--trainer.strategy.global_batch_size=16", "--data.root=cifar"]
    config = ["--config", EXAMPLES / "resnet.yaml"]
    run_python(EXAMPLES / "resnet.py", "fit", *config, *small, cwd=tmp_path, env={"MLFLOW_DISABLE_TELEMETRY": "true"})
    (accuracy,) = tmp_path.glob("mlruns/*/*/metrics/accuracy")
    assert float(accuracy.read_text().splitlines()[-1].split()[1]) > 0.9
    assert read(latest(tmp_path)).summary()["samples"] == 5 * 96


@pytest.mark.parametrize("layout", ["ImageNet", "TinyImageNet", "CIFAR-100"])
def test_resnet_reads_each_layout(tmp_path, layout):
    root, labels = tmp_path / "data", {3, 7} if layout == "CIFAR-100" else {0, 1}
    if layout == "CIFAR-100":
        write_cifar(root, ["train.bin", "test.bin"], 2)
    else:
        tiny = layout == "TinyImageNet"
        for name, shade in [("n02", 0), ("n01", 255)]:
            for folder in (f"train/{name}{'/images' * tiny}", f"val/{'images' if tiny else name}"):
                (root / folder).mkdir(parents=True, exist_ok=True)
                Image.new("L", (90, 70), shade).save(root / folder / f"{name}.JPEG")
        if tiny:
            (root / "train/n01/n01_boxes.txt").touch()
            (root / "val/val_annotations.txt").write_text("n02.JPEG\tn02\t0\t0\t9\t9\nn01.JPEG\tn01\t0\t0\t9\t9\n")
    data = example("resnet")["Images"](str(root), size=64, batch_size=2, workers=0)
    assert data.classes == (100 if layout == "CIFAR-100" else 2)
    for loader in (data.train_dataloader(), data.val_dataloader()):
        seen = {(label, tuple(pixels.shape), pixels.mean().item() > 0) for pixels, label in loader.dataset}
        assert seen == {(label, (3, 64, 64), label == min(labels)) for label in labels}


@pytest.mark.parametrize(("depth", "parameters"), [(18, 11_689_512), (50, 25_557_032)])
def test_the_resnets_have_their_usual_sizes(depth, parameters):
    with torch.device("meta"):
        net = example("resnet")["ResNet"](1000, 224, depth).net
        assert net(torch.empty(2, 3, 224, 224)).shape == (2, 1000)
    assert sum(each.numel() for each in net.parameters()) == parameters


def test_the_language_model_learns(tmp_path):
    small = ["--config", EXAMPLES / "language_model.yaml", "--trainer.max_steps=30", "--data.context=48"]
    run_python(EXAMPLES / "language_model.py", "fit", *small, cwd=tmp_path)
    summary = read(latest(tmp_path)).summary()
    assert summary["samples"] == 30 * 32
    assert summary["loss"] < 4, "guessing scores 5.6"


def test_the_language_model_trains_as_one_process_does(two_ranks):
    def scenario(rig):
        names = runpy.run_path(str(EXAMPLES / "language_model.py"))
        rows = names["Passages"]([ROOT / "LICENSE"], 60)
        model = names["Decoder"](2, 16, 4, 2, 32)
        model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0.5)
        rig.trainer("lopsided", max_steps=3).fit(model, rig.loader(rows, 4, collate_fn=names["padded"]))
        return {name: each.cpu() for name, each in model.state_dict().items()}

    two_ranks.match_reference(scenario)


def test_the_language_model_cannot_see_ahead():
    L.seed_everything(0)
    model, tokens = example("language_model")["Decoder"](2, 16, 4, 2, 32), torch.randint(256, (1, 9))
    torch.testing.assert_close(model(tokens)[:, :5], model(tokens[:, :5]))


def test_the_large_config_has_a_billion_parameters_and_runs_when_shrunk(tmp_path):
    config = yaml.safe_load((path := EXAMPLES / "language_model_1b.yaml").read_text())
    with torch.device("meta"):
        model = example("language_model")["Decoder"](**config["model"])
    assert sum(each.numel() for each in model.parameters()) == pytest.approx(1e9, rel=0.01)
    small = ["--model.layers=1", "--model.width=32", "--model.hidden=32", "--data.context=16", "--trainer.max_steps=1"]
    run_python(
        EXAMPLES / "language_model.py", "fit", "--config", path, *small, "--trainer.accelerator=cpu", cwd=tmp_path
    )
    assert read(latest(tmp_path)).summary()["samples"] == 256
