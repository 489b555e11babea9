"""`hetero doctor`, `test` and `benchmark`. They run on Ray in `test_cluster.py`."""

import json
import os
import re
import shlex
import socket
from importlib import metadata
from unittest import mock

import pytest
import torch

from hetero_cli.benchmark import choose
from support.command import HETERO, LEGACY_APP, finished, invoke, json_in
from support.lan import Lan, need_namespaces
from support.processes import ROOT, Program


def failures(result):
    return {each["name"]: each["remedy"] for each in json.loads(result.stdout)["checks"] if not each["ok"]}


def test_the_doctor_finds_this_machine_well():
    result = invoke("doctor")
    assert result.exit_code == 0
    assert all(word in result.stdout for word in (torch.__version__.partition("+")[0], "cores", "gloo", "bridge"))
    whole, bare = re.search(r"free, for at most (\S+)M parameters with AdamW, or (\S+)M", result.stdout).groups()
    assert int(bare.replace(",", "")) == pytest.approx(2 * int(whole.replace(",", "")), abs=2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that finds no GPU")
def test_the_doctor_has_a_remedy_for_an_old_package_and_an_unseen_gpu(tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: A card (UUID: GPU-1)'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    os.environ["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    real = metadata.version
    with mock.patch.object(metadata, "version", lambda name: "2.1.0" if name == "lightning" else real(name)):
        result = invoke("doctor", "--json")
    assert result.exit_code == 1
    assert failures(result).keys() == {"lightning", "cuda"}
    assert re.search(r"pip install --upgrade 'lightning\S*>=2.5", failures(result)["lightning"])


def test_the_doctor_has_a_remedy_for_a_cluster_that_does_not_answer():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = invoke("doctor", "--json", "--address", f"127.0.0.1:{closed.getsockname()[1]}")
    assert result.exit_code == 1
    assert "hetero cluster up" in failures(result)["cluster"]


def test_the_self_test_passes_on_two_ranks(tmp_path):
    report = json_in(finished(Program(HETERO, "test", "--devices", "cpu,cpu", "--json", cwd=tmp_path)))
    names = [each["name"] for each in report["checks"]]
    assert report["ok"]
    assert {"torch", "rank 1", "unequal shares", "synchronised BatchNorm", "measured shares"} <= set(names)
    assert not list(tmp_path.iterdir())


WRONG_SUMS = """
import sys

if "hetero_cli.runner" in sys.orig_argv:
    from lightning_hetero.engine.weighting import LossWeighting

    LossWeighting.root = lambda _, __, ___, loss, ____: loss * 0.5
"""


def test_the_self_test_fails_if_ranks_are_weighted_equally(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WRONG_SUMS)
    program = Program(HETERO, "test", "--devices", "cpu,cpu", cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)})
    lines = [line.split()[:3] for line in finished(program, 1).splitlines()]
    assert ["FAILED", "unequal", "shares"] in lines
    assert ["ok", "a", "logged"] in lines


SLEEPY = f"""
import sys, time
sys.path.insert(0, {str(ROOT / "tests")!r})
import lightning as L, torch
from lightning.pytorch.callbacks import ModelCheckpoint
from support.models import Net, samples

class Sleepy(Net):
    def on_train_start(self):
        self.log_dir = self.trainer.log_dir

    def training_step(self, batch):
        self.logger.experiment.add_image("a picture", None)
        assert self.log_dir and (self.trainer.world_size > 1 or "--never-alone" not in sys.argv)
        time.sleep(len(batch[0]) * float(sys.argv[1 + self.global_rank]))
        return self.loss(batch)

options = {{}}
try:
    trainer = L.Trainer(max_epochs=99, callbacks=ModelCheckpoint("saved", every_n_train_steps=1))
    trainer.fit(Sleepy(), torch.utils.data.DataLoader(samples(4000), 20, **options))
except Exception as error:
    sys.exit(f"The fit has failed: {{error}}")
finally:
    open("trained.pt", "w")
"""


@pytest.mark.external
def test_the_benchmark_of_a_script_says_which_devices_to_use(tmp_path):
    # The first plan starts only after the 16 batches that have been fetched ahead.
    (tmp_path / "train.py").write_text(SLEEPY.replace("= {}", "= dict(num_workers=1, prefetch_factor=16)"))
    command = [HETERO, "benchmark", "--devices", "cpu,cpu", "--seconds", "1", "--json", "train.py", "0.01", "0.03"]
    report = json_in(finished(Program(*command, cwd=tmp_path)))
    speeds = {each["name"]: each["samples_per_second"] for each in report["cases"]}
    assert report["global_batch_size"] == 40
    # Sleeps give upper bounds, however busy the machine is.
    assert speeds["equal split"] < 40 / 0.6
    assert speeds["equal split"] < speeds["alone"] < 100
    assert speeds["equal split"] < speeds["balanced"] < 134
    assert report["cases"][-1]["ranks"][0]["share"] == pytest.approx(0.75, abs=0.1)
    devices = ",".join(each["device"] for each in report["best"]["ranks"])
    assert f"(--devices {devices} --global-batch-size 40)" in report["advice"]
    assert os.listdir(tmp_path) == ["train.py"]


WRITING = """
import os, pathlib, shutil
import lightning as L, numpy, torch
from lightning.pytorch.demos.boring_classes import BoringModel

OUT = pathlib.Path(__file__).parent / "out"
shutil.rmtree(OUT / "old")
open(OUT / "log.txt", "w").close()

class Writing(BoringModel):
    def prepare_data(self):
        (OUT / "download").write_text("data" * 250_000)

    def on_train_batch_end(self, *_):
        torch.save(self.global_step, OUT / "best.pt")
        assert torch.load(OUT / "best.pt") == self.global_step
        numpy.save("out/new.npy", [1])
        with open("out/history.txt", "a") as file:
            file.write("trial")
        assert (OUT / "history.txt").read_text().startswith("realtrial")
        (OUT / "next.txt").write_text("trial")
        os.replace(OUT / "next.txt", OUT / "last.txt")

L.Trainer(max_epochs=1).fit(Writing())
"""


@pytest.mark.external
def test_the_benchmark_leaves_the_scripts_real_outputs_as_they_are(tmp_path):
    (tmp_path / "train.py").write_text(WRITING)
    (out := tmp_path / "out/old").mkdir(parents=True)
    real = dict.fromkeys(["old/a.txt", "log.txt", "best.pt", "history.txt", "last.txt"], "real")
    for name, text in real.items():
        (out.parent / name).write_text(text)
    finished(Program(HETERO, "benchmark", "--devices", "cpu", "--seconds", "0", "train.py", cwd=tmp_path))
    files = {str(each.relative_to(out.parent)): each.read_text() for each in out.parent.rglob("*") if each.is_file()}
    assert files == real | {"download": "data" * 250_000}


@pytest.mark.external
def test_the_benchmark_goes_on_without_a_device_that_cannot_train_alone(tmp_path):
    (tmp_path / "train.py").write_text(SLEEPY.replace("max_epochs=99", "max_epochs=99, accumulate_grad_batches=4"))
    command = [HETERO, "benchmark", "--devices", "cpu,cpu", "--seconds", "0", "train.py", "0", "0", "--never-alone"]
    advice = finished(Program(*command, cwd=tmp_path)).splitlines()[-1]
    assert re.fullmatch(
        r"Training failed with cpu alone\. Use .*cpu,cpu .*\)\. That is \S+ times .* an equal split\.", advice
    )


@pytest.mark.external
def test_the_benchmark_of_a_legacy_cli_app_on_three_ranks_also_tries_two(tmp_path):
    (tmp_path / "app.py").write_text(LEGACY_APP)
    command = [HETERO, "benchmark", "--devices", "cpu,cpu,cpu", "--seconds", "0", "--json", "app.py", "fit"]
    report = json_in(finished(Program(*command, cwd=tmp_path)))
    cases = [(each["name"], len(each["ranks"])) for each in report["cases"]]
    assert cases == [("alone", 1), ("equal split", 3), ("balanced", 3), ("balanced", 2)]
    assert report["global_batch_size"] == 12
    assert os.listdir(tmp_path) == ["app.py"]


@pytest.mark.external
def test_the_benchmark_says_why_a_loader_has_no_split(tmp_path):
    (tmp_path / "train.py").write_text(SLEEPY.replace("max_epochs=99", "use_distributed_sampler=False"))
    output = finished(Program(HETERO, "benchmark", "--devices", "cpu,cpu", "train.py", "0", "0", cwd=tmp_path), 1)
    assert re.search("no split to time, because .*use_distributed_sampler", output)


@pytest.mark.external
def test_the_built_in_benchmark_on_one_device(tmp_path):
    output = finished(Program(HETERO, "benchmark", "--devices", "cpu", "--seconds", "0", cwd=tmp_path))
    assert "With a global batch of 32" in output
    assert "alone (--devices cpu). There is no other device." in output


@pytest.mark.external
def test_the_benchmark_shows_why_a_script_failed(tmp_path):
    (tmp_path / "train.py").write_text("raise KeyError('no such column')")
    assert "no such column" in finished(Program(HETERO, "benchmark", "train.py", cwd=tmp_path), 1)


@pytest.mark.parametrize(("pair", "trio", "ranks"), [(103, 90, 1), (130, 133, 2), (130, 140, 3)])
def test_a_device_is_chosen_only_for_a_clear_gain(pair, trio, ranks):
    cases = [("alone", 100, 1), ("alone", 30, 1), ("equal split", 150, 3), ("balanced", trio, 3), ("balanced", pair, 2)]
    best = choose([{"name": name, "samples_per_second": speed, "ranks": [{}] * count} for name, speed, count in cases])
    assert (len(best["ranks"]), best["samples_per_second"]) == (ranks, [100, pair, trio][ranks - 1])


@pytest.mark.parametrize(
    "options",
    [
        ["--address", "http://a"],
        ["--address", "auto", "--devices", "tpu"],
        ["--devices", "gpus"],
        ["--hosts", "box"],
        ["--address=auto", "--coordinator=a:1", "--nodes=2"],
    ],
)
def test_places_that_make_no_sense_are_refused(options):
    assert invoke("test", *options).exit_code == 2


@pytest.mark.external
def test_the_benchmark_on_two_machines_without_ray(tmp_path):
    need_namespaces()
    (script := tmp_path / "train.py").write_text(SLEEPY)
    with Lan() as lan:
        alpha, beta, *_ = lan.hosts
        options = ["--coordinator", "alpha:29400", "--nodes", "2", "--devices", "cpu", "--seconds", "0", "--json"]
        with alpha.start(HETERO, "benchmark", *options, script, "0.001", "0.001") as first:
            first.wait_for("train.py")
            token, _, *line = shlex.split(re.search(r"HETERO_TOKEN=.*", first.output)[0])
            second = beta.start(HETERO, line[0], "--json", "--devices", "cpu", *line[1:], env=dict([token.split("=")]))
            theirs = json_in(finished(second))
            assert first.finish() == 0
            assert json_in(first.output) == theirs
    hosts = [[rank["host"] for rank in case["ranks"]] for case in theirs["cases"]]
    assert hosts == [["alpha"], ["beta"], ["alpha", "beta"], ["alpha", "beta"]]
