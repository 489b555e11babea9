"""Ranks that come to sit out by their timings. `test_standby.py` has what happens once they do."""

import os
import re
import time
from contextlib import closing
from unittest import mock

import pytest

from lightning_hetero.balance import trials
from lightning_hetero.comm.world import World
from lightning_hetero.elastic import selection
from support.models import Net, fitted, samples
from support.pool import Pool
from support.processes import ROOT, run_python


@pytest.mark.standin
def test_a_cpu_beside_a_far_faster_device_sits_out_and_the_script_goes_on_with_it(tmp_path):
    output = run_python(ROOT / "tests/support/useless.py", "Slow", cwd=tmp_path)
    said = r"trying a few steps without rank 1 \(cpu on \S+\)\. Rank 1 needs [\d,.]+ ms for \d+ of 8 samples\. A step"
    assert len(re.findall(said, output)) == 1, output
    assert output.count("matches the reference") == 2


@pytest.mark.standin
@pytest.mark.parametrize("model", ["Whole", "Gathering"])
def test_a_cpu_that_whole_loader_batches_leave_nothing_for_sits_out_from_the_first_step(tmp_path, model):
    output = run_python(ROOT / "tests/support/useless.py", model, cwd=tmp_path)
    assert output.count("will sit out, because the step runs on whole loader batches") == 2, "once in each fit"
    assert output.count("matches the reference") == 2


@pytest.fixture(scope="module")
def pools(request):
    """These tests have few steps in which to decide, and so get ranks that no other file has used."""
    with closing(Pool(2, request.config.getoption("--backend") or "gloo")) as pool:
        yield {2: pool}


class Paced(Net):
    """Each process's step takes a fixed time plus a time for each sample, which `pace` gives by the step."""

    def __init__(self, pace, steps):
        super().__init__()
        os.environ["PACED_RANK"], self.pace, self.steps = os.environ.get("LOCAL_RANK", "0"), pace, steps

    def training_step(self, batch):
        fixed, each = self.pace(int(os.environ["PACED_RANK"]), self.global_step) if self.pace else (0, 0)
        time.sleep(fixed + each * len(batch[0]))
        self.trainer.should_stop = self.global_step + 1 == self.steps
        return self.loss(batch)


def paced_fit(two_ranks, pace, steps, split="measured", budget=0.01):
    def scenario(rig):
        with mock.patch.object(selection, "_SHORTEST", 0.1), mock.patch.object(trials, "_BUDGET", budget):
            trainer = rig.trainer(split, reviews=True)
            final = fitted(trainer, Paced(None if rig.reference else pace, steps), rig.loader(samples(80_000), 8))
        rig.folder.joinpath("plan").write_text("" if rig.reference else str(trainer.strategy.plan.batch_sizes))
        return final

    (two_ranks.folder / "reference").mkdir()
    two_ranks.match_reference(scenario, 1e-3)
    return (two_ranks.folder / "plan").read_text(), two_ranks.output


@pytest.mark.parametrize(("slow", "plan"), [(0, "(0, 16)"), (1, "(16, 0)")])
def test_a_rank_that_the_user_named_sits_out(two_ranks, slow, plan):
    found, output = paced_fit(two_ranks, lambda rank, _: (0.15 if rank == slow else 0.02, 0), 70)
    assert found == plan, output
    assert output.count(f"going on without rank {slow} (") == 1


def test_a_rank_comes_back_once_it_is_fast_again(two_ranks):
    found, output = paced_fit(two_ranks, lambda rank, step: (0.2 * (rank and step < 20), 0.005), 100, budget=1)
    assert "0)" not in found, output
    assert re.search(r"(?s)going on without rank 1 .*going on with rank 1 \(\S+ on \S+\) again", output)


def test_shares_pin_a_slow_rank_and_it_gets_one_warning(two_ranks):
    found, output = paced_fit(two_ranks, lambda rank, _: (0.05 * rank, 0), 30, split="equal")
    assert found == "(8, 8)"
    assert len(re.findall(r"would be faster without rank 1 .* because you have set `shares`", output)) == 1, output


@pytest.mark.parametrize(("epoch", "absent"), [(4, 1), (5000, 0)])
def test_on_a_slow_link_the_slower_rank_zero_leaves_only_if_epochs_are_long(two_ranks, epoch, absent):
    """Either rank could leave, but rank 0 would have to come back for each epoch's checkpoint."""
    finish = World.finish

    def slowly(world, wait):
        finish(world, lambda: (time.sleep(0.3), wait()))

    def scenario(rig):
        with mock.patch.object(selection, "_SHORTEST", 0.1), mock.patch.object(World, "finish", slowly):
            trainer = rig.trainer("measured", reviews=True, enable_checkpointing=True, max_epochs=1000)
            model = Paced(None if rig.reference else lambda rank, _: (0.01 if rank else 0.09, 0), 24)
            return fitted(trainer, model, rig.loader(samples(16 * epoch), 8))

    two_ranks.match_reference(scenario, 1e-3)
    assert set(re.findall(r"trying a few steps without rank (\d)", two_ranks.output)) == {str(absent)}
