"""What a failure leaves behind while a rank of a script sits out."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.models import Counting, fitted, samples
from support.processes import ROOT, Program
from support.rig import Rig

# The fault, the rank that sits out and the rank that is struck, and then the checkpoint with its earliest step.
FAULTS = {
    "Ctrl-C 0 all": ("on_exception.ckpt", 5),
    "SIGINT 0 0": ("on_exception.ckpt", 5),
    "SIGKILL 1 1": ("interrupted.ckpt", 5),
    "SIGKILL 0 0": ("interrupted.ckpt", 5),
    "SIGKILL 0 1": ("interrupted-step=2.ckpt", 2),
}


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    def end(fault, folder):
        with Program(sys.executable, ROOT / "tests/support/idling.py", *fault.split(), cwd=folder) as program:
            program.wait_for("fault fired")
            return program.finish(30), program.output, folder

    with ThreadPoolExecutor(2) as threads:
        yield {fault: threads.submit(end, fault, tmp_path_factory.mktemp("idling")) for fault in FAULTS}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_job_ends_with_a_checkpoint_that_leads_to_the_unbroken_run(endings, fault):
    (code, output, folder), (name, earliest) = endings[fault].result(), FAULTS[fault]
    assert code != 0
    assert "sits out" in output
    assert (folder / name).exists(), output
    step = torch.load(folder / name, weights_only=False)["global_step"]
    assert step >= earliest

    def scenario(rig):
        resume = {} if rig.reference else {"ckpt_path": folder / name}
        return fitted(rig.trainer(max_steps=step + 2), Counting(), rig.loader(samples(9600), 12), **resume)

    torch.testing.assert_close(Rig(1, folder).play(scenario), Rig(1, folder, reference=True).play(scenario))
