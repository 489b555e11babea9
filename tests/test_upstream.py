"""Fails when Lightning, torch or torchmetrics change the code that we patch, or the state that we roll back.

After such a failure, read the upstream change, mend the patch if it needs that, and run this file as a script.
"""

import ast
import inspect
import json
import tempfile
import textwrap
import zlib
from importlib import metadata
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.plugins import MixedPrecision
from packaging.version import Version
from torch.utils.data import DataLoader

from lightning_hetero import HeteroStrategy
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.patches import loops, wrapping
from support.models import Net, samples

RECORDED = Path(__file__).with_name("upstream.json")
PACKAGES = ("lightning", "torch", "torchmetrics")


def digest(function):
    """Return a checksum of a function's code, without its docstring and comments."""
    function = inspect.unwrap(getattr(function, "fget", function))
    tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    tree.body = tree.body[bool(ast.get_docstring(tree)) :]
    return f"{zlib.crc32(ast.unparse(tree).encode()):08x}"


def patched_code(folder):
    """Apply every patch, and return the digest of each Python function that one replaces, by its full name."""
    found = {}

    def note(owner, name, value):
        stock = inspect.unwrap(getattr(each := getattr(owner, name, None), "fget", each))
        if str(getattr(stock, "__module__", "")).partition(".")[0] in PACKAGES and not inspect.isbuiltin(stock):
            found.setdefault(f"{stock.__module__}.{stock.__qualname__}", digest(stock))
        setattr(owner, name, value)

    with mock.patch.object(wrapping, "setattr", note, create=True), mock.patch.dict("os.environ", HETERO_TOKEN="x"):
        strategy, writer = HeteroStrategy(process_group_backend="bridge"), BasePredictionWriter()
        options = {"max_steps": 1, "default_root_dir": folder, "callbacks": writer, "logger": False}
        trainer = L.Trainer(strategy=strategy, accelerator="cpu", devices=1, **options)
        trainer.fit(Net(), DataLoader(samples(4)))
        for patch in (
            patches.redirected_files(trainer, None, None),
            patches.broadcasts_from_any_rank(trainer),
            patches.synchronise_batchnorm(None, None),
            patches.intercept_autocast(MixedPrecision("bf16-mixed", "cpu"), None, None),
            patches.intercept_gradients(MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu")), None),
            patches.intercept_fabric(None, mock.Mock()),
            patches.hide_cuda(),
            patches.intercept_parameter_reads(None),
            patches.save_as_cpu_tensors(),
        ):
            with patch:
                pass
    # This one lasts, and so is made as the package is imported.
    lasting = inspect.unwrap(type(trainer._accelerator_connector)._choose_and_init_cluster_environment)
    return found | {f"{lasting.__module__}.{lasting.__qualname__}": digest(lasting)}


def broadcasts():
    """Return how often each of Lightning's files broadcasts. `broadcasts_from_any_rank` must know those of a fit."""
    root = Path(L.pytorch.__file__).parent
    counts = {str(path.relative_to(root)): path.read_text().count("strategy.broadcast(") for path in root.rglob("*.py")}
    return {name: count for name, count in sorted(counts.items()) if count}


def releases():
    return {name: Version(metadata.version(name)).base_version for name in PACKAGES}


def recorded(package):
    saved = json.loads(RECORDED.read_text())
    if Version(releases()[package]) < Version(saved["releases"][package]):
        pytest.skip(f"needs {package} {saved['releases'][package]}")
    return saved


@pytest.mark.parametrize("package", PACKAGES)
def test_the_code_under_each_patch_is_unchanged(package, tmp_path):
    def of_package(digests):
        return {name: each for name, each in digests.items() if name.startswith(f"{package}.")}

    expected = of_package(recorded(package)["patched"])
    assert expected
    assert of_package(patched_code(tmp_path)) == expected


def test_lightning_broadcasts_only_where_we_know():
    assert broadcasts() == recorded("lightning")["broadcasts"]


# What a loop holds besides what `loops.counters` saves. A step and a validation leave these as they found them, or set
# them anew before they use them, or `loop_savepoint` and the loaders' reopening restore them.
NOT_COUNTERS = {
    *("trainer", "inference_mode", "verbose", "_stage", "_trainer_fn", "_warning_cache"),
    *("epoch_loop", "val_loop", "automatic_optimization", "manual_optimization", "optim_progress"),
    *("max_epochs", "min_epochs", "max_steps", "min_steps", "max_batches"),
    *("_restarting", "_restart_stage", "_resuming_from_checkpoint", "_loaded_from_state_dict", "_skip_next_val"),
    *("_data_source", "_data_fetcher", "_combined_loader", "_combined_loader_states_to_load"),
    *("_results", "_logged_outputs", "_module_mode", "_output", "_skip_backward"),
}


def test_every_field_of_a_loop_is_rolled_back_or_known_not_to_need_it(tmp_path):
    class Validated(Net):
        def validation_step(self, batch):
            pass

    trainer = L.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=tmp_path, logger=False)
    trainer.fit(Validated(), DataLoader(samples(2)), DataLoader(samples(2)))
    epoch = trainer.fit_loop.epoch_loop
    owners = [trainer.fit_loop, epoch, epoch.val_loop, epoch.automatic_optimization, epoch.manual_optimization]
    saved = {(id(owner), name) for owner, name in loops._others(trainer)}
    saved.add((id(epoch.val_loop), "_seen_batches_per_dataloader"))
    trackers = set(map(id, loops._trackers(trainer)))
    fields = [(owner, name, value) for owner in owners for name, value in vars(owner).items()]
    unsaved = {name for owner, name, value in fields if (id(owner), name) not in saved and id(value) not in trackers}
    assert len(unsaved) > 15
    assert unsaved - NOT_COUNTERS == set()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        patched = dict(sorted(patched_code(scratch).items()))
    RECORDED.write_text(
        json.dumps({"releases": releases(), "broadcasts": broadcasts(), "patched": patched}, indent=2) + "\n"
    )
