import re
import time
from unittest import mock

import pytest

from lightning_hetero.elastic import retirement
from support.models import Net, samples
from support.processes import ROOT, run_python


@pytest.mark.standin
def test_a_cpu_beside_a_far_faster_device_is_retired_and_the_script_goes_on_without_it(tmp_path):
    output = run_python(ROOT / "tests/support/useless.py", "Slow", cwd=tmp_path)
    said = r"dropping rank 1 \(cpu on \S+\)\. Rank 1 needs [\d,.]+ ms for \d+ of 8 samples\. A step takes .* ms"
    assert len(re.findall(said, output)) == 1, output
    assert "not using cpu, which an earlier fit has dropped" in output
    assert output.count("matches the reference") == 1
    assert output.count("ends with 1 rank(s)") == 3, "twice as the reference, and then on rank 0 alone"


@pytest.mark.standin
@pytest.mark.parametrize("model", ["Whole", "Gathering"])
def test_a_cpu_that_whole_loader_batches_leave_nothing_for_is_retired_before_the_first_step(tmp_path, model):
    output = run_python(ROOT / "tests/support/useless.py", model, cwd=tmp_path)
    assert output.count("The step runs on whole loader batches, and the GPUs take them all.") == 1, output
    assert output.count("matches the reference") == 1


def test_a_device_that_the_user_named_gets_one_warning_and_stays(two_ranks):
    class Slow(Net):
        def training_step(self, batch):
            time.sleep(0.05 * self.global_rank)
            return self.loss(batch)

    def scenario(rig):
        with mock.patch.object(retirement, "_SHORTEST", 0.1):
            (trainer := rig.trainer("measured", max_steps=40)).fit(Slow(), rig.loader(samples(400), 8))
        return trainer.world_size

    assert two_ranks.run(scenario) == [2, 2]
    assert two_ranks.output.count("training would be faster without rank 1 (") == 1
