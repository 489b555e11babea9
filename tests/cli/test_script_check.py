"""`hetero test SCRIPT`."""

import math
import os

import pytest

from hetero_cli.trials.updates import lopsided_shares
from hetero_cli.trials.verdict import compare
from support.command import HETERO, LEGACY_APP, finished, json_in
from support.processes import ROOT, Program

SCRIPT = f"""
import random, sys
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

def loss_of(model, batch, world_size):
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
        pytest.param(["fabric", "scaled loss"], "in update 1", marks=external),
    ],
)
def test_a_script_that_depends_on_the_number_of_ranks_fails(tmp_path, arguments, remedy):
    checks = checked(tmp_path, *arguments, code=1)
    assert (checks["replicas"]["ok"], checks["updates"]["ok"]) == (True, False)
    assert remedy in checks["updates"]["remedy"]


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
