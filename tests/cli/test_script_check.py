"""`hetero test SCRIPT`."""

import math
import os
import sys
from contextlib import ExitStack

import pytest

from hetero_cli.trials.overlay import remove_new_files
from hetero_cli.trials.updates import lopsided_shares
from hetero_cli.trials.verdict import compare
from support.command import HETERO, LEGACY_APP, STOCK_SCRIPT, finished, json_in
from support.lan import Lan, need_namespaces
from support.processes import ROOT, Program

SCRIPT = f"""
import os, random, sys
sys.path.insert(0, {str(ROOT / "tests")!r})
import lightning as L, torch
from torch import nn
from support.models import mlp, samples

class Augmented(torch.utils.data.Dataset):
    data = samples(400)

    def __len__(self):
        return 400

    def __getitem__(self, index):
        return self.data[index][0] * random.random() + torch.randn(6), self.data[index][1]

if os.environ.get("LOCAL_RANK", "0") == "0":
    os.makedirs("runs/first")
    open("runs/first/arguments", "x").close()

def loss_of(model, batch, world_size):
    if "masked" in sys.argv:
        batch = batch[0], batch[1].where(torch.rand(len(batch[1])) < 0.15, -100)
    if "zero" in sys.argv or "nan" in sys.argv:
        return model(batch[0]).mean() * (0 if "zero" in sys.argv else torch.nan)
    outputs = model(batch[0] + torch.randn_like(batch[0]))
    loss = nn.functional.cross_entropy(outputs, batch[1].where(batch[1] > 0, -100))
    return loss.sqrt() if "root" in sys.argv else loss * world_size if "scaled loss" in sys.argv else loss

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net

    def training_step(self, batch):
        torch.save(self.state_dict(), "during.pt")
        return loss_of(self.net, batch, self.trainer.world_size)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01 * (self.trainer.world_size if "scaled rate" in sys.argv else 1))

net = mlp(nn.BatchNorm1d(8), nn.Dropout())
loader = torch.utils.data.DataLoader(Augmented(), 1 if "single" in sys.argv else 32, shuffle=True, num_workers=1)
try:
    if "fabric" in sys.argv:
        fabric = L.Fabric(loggers=L.fabric.loggers.CSVLogger("logs"))
        model, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters(), 0.01))
        for batch in fabric.setup_dataloaders(loader):
            fabric.backward(loss_of(model, batch, fabric.world_size))
            optimizer.step()
            optimizer.zero_grad()
            fabric.save("during.pt", dict(model=model))
    else:
        L.Trainer(max_epochs=9, accumulate_grad_batches=4 if "single" in sys.argv else 1).fit(Model(), loader)
finally:
    open("trained.pt", "w").close()
"""


def checked(folder, *arguments, script=SCRIPT, code=0):
    (folder / "train.py").write_text(script)
    (folder / "trained.pt").write_text("a week of training")
    command = [HETERO, "test", "--devices", "cpu,cpu", "--json", "train.py", *arguments]
    report = json_in(finished(Program(*command, cwd=folder), code))
    assert sorted(os.listdir(folder)) == ["train.py", "trained.pt"]
    assert (folder / "trained.pt").read_text() == "a week of training"
    return {each["name"]: each for each in report["checks"]}


external = pytest.mark.external


@pytest.mark.parametrize(
    ("arguments", "reference", "balance"),
    [
        ([], "one process, with the global batch", "can be balanced, and this test split its samples as [48, 16]"),
        (["fabric"], "one process, with the global batch", "as [48, 16]"),
        pytest.param(["root"], "one process, with the loader batch", "To balance the ranks", marks=external),
        pytest.param(["fabric", "root"], '"ddp"', "cannot be seen to be a weighted sum", marks=external),
        pytest.param(["single"], "one process, with the loader batch", "as [6, 2]", marks=external),
    ],
)
def test_a_noisy_unseeded_script_matches_its_reference(tmp_path, arguments, reference, balance):
    checks = checked(
        tmp_path,
        *arguments,
        script=SCRIPT.replace(".where(batch[1] > 0, -100)", "") if "single" in arguments else SCRIPT,
    )
    assert f"the first 5 match those of {reference}" in checks["updates"]["found"]
    assert balance in checks["balance"]["found"]


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["scaled rate"], "world_size"),
        pytest.param(["scaled loss"], "in update 1", marks=external),
        pytest.param(["masked", "scaled loss"], "in update 1", marks=external),
        pytest.param(["fabric", "scaled loss"], "in update 1", marks=external),
    ],
)
def test_a_script_that_depends_on_the_number_of_ranks_fails(tmp_path, arguments, remedy):
    checks = checked(tmp_path, *arguments, code=1)
    assert (checks["replicas"]["ok"], checks["updates"]["ok"]) == (True, False)
    assert remedy in checks["updates"]["remedy"]


@external
@pytest.mark.parametrize(("argument", "flaw"), [("zero", "all zero"), ("nan", "NaN or infinite")])
def test_gradients_that_show_nothing_fail(tmp_path, argument, flaw):
    assert flaw in checked(tmp_path, argument, code=1)["updates"]["found"]


@pytest.mark.parametrize(("size", "left"), [(10, []), (1_000_000, ["data", "data/labels", "data/rows"])])
def test_new_files_are_deleted_unless_they_are_as_large_as_a_download(tmp_path, monkeypatch, size, left):
    (project := tmp_path / "project").mkdir()
    (project / "old").touch()
    (tmp_path / "trial").mkdir()
    script = f"""
import os, pathlib
from hetero_cli.trials.overlay import Overlay
Overlay({str(tmp_path / "trial")!r}).install()
for name in ("data", "results"):
    pathlib.Path(name).mkdir()
for name, size in (("data/labels", 1), ("data/rows", {size}), ("old", 1), ("../outside", 1)):
    pathlib.Path(name).write_bytes(bytes(size))
"""
    finished(Program(sys.executable, "-c", script, cwd=project))
    (project / "results/of another program").touch()
    monkeypatch.chdir(project)
    remove_new_files(str(tmp_path / "trial"))
    found = sorted(str(each.relative_to(project)) for each in project.rglob("*"))
    assert found == [*left, "old", "results", "results/of another program"]
    assert (tmp_path / "outside").exists()


@external
def test_each_machine_of_a_coordinator_gets_the_verdict():
    need_namespaces()
    with Lan() as lan, ExitStack() as stack:
        programs = []
        for host in lan.hosts[:2]:
            (host.files / "train.py").write_text(STOCK_SCRIPT)
            line = [HETERO, "test", "--coordinator", "alpha:29400", "--nodes", "2", "--devices", "cpu", "train.py"]
            programs.append(stack.enter_context(host.start(*line, env={"HETERO_TOKEN": "a secret"})))
        for output in map(finished, programs):
            assert "the first 5 match those of one process" in output
            assert "split its samples as [9, 3]" in output


@external
def test_a_lightning_cli_app_of_the_other_package_is_checked(tmp_path):
    assert checked(tmp_path, "fit", script=LEGACY_APP)["updates"]["ok"]


def test_values_that_are_not_finite_or_missing_never_match():
    def update(gradient):
        return {"weight": [[gradient, 1.0], [1.0, 1.0], [0.5, 0.5]]}

    assert compare([update(2.0)], [update(2.0)])[:2] == (0, 0)
    assert compare([update(math.nan)], [update(math.nan)]).gradients == math.inf
    assert compare([update(2.0)], []).gradients == math.inf
    assert compare([update(2.0), update(3.0)], [update(2.0)] * 2).place == "weight, in update 2"


@pytest.mark.parametrize(
    ("slowness", "shares"), [([1, 1], [3, 1]), ([10, 1], [1, 3]), ([1, 10], [3, 1]), ([10, 1, 1, 1], [1, 3, 1, 3])]
)
def test_the_split_is_lopsided_in_any_order_of_the_devices(slowness, shares):
    assert lopsided_shares(slowness) == shares
