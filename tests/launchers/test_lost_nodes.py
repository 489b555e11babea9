"""Ranks that each run the script under `hetero launch`, and go on when a machine is lost."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import torch

from support import models, slurm
from support.command import HETERO
from support.home import SCRIPT, signal_all

pytestmark = pytest.mark.external


def launch(home, devices, **options):
    """Start a node with so many ``devices`` on each of the first hosts."""
    line = ["--coordinator", "alpha:29400", "--nodes", len(devices), "--devices"]
    return [
        home.launch(host, *line, count, env={"HETERO_TOKEN": "a secret"}, **options)
        for host, count in zip(home.lan.hosts, devices, strict=False)
    ]


def test_a_killed_and_a_frozen_machine_are_dropped_and_later_fits_do_without_them(home):
    _, beta, gamma, laptop = home.lan.hosts
    first, killed, survivor, frozen = launch(home, [1, 2, 1, 1], fits=2, batch_size=4)
    home.wait_for_ranks(5)
    signal_all(beta, signal.SIGKILL)
    home.wait_for_ranks(3)
    signal_all(laptop, signal.SIGSTOP)
    home.wait_for_ranks(2)
    signal_all(laptop, signal.SIGCONT)
    home.finish(frozen, code=1)
    home.stop(0)
    first.wait_for("fit 0 has ended")
    home.wait_for_ranks(2)
    home.stop(1)
    home.finish(first, survivor)
    assert killed.finish() == -9
    assert "on laptop, rank 4 stopped responding" in first.output
    assert "2 of the job's 5 ranks are left" in first.output
    for number in range(2):
        home.assert_same_as_one_process(gamma, number, batch_size=20)
    home.lan.wait_until_quiet()


def test_a_machine_is_cut_off_from_a_sharded_run_that_has_only_one_port(home):
    alpha, beta, gamma, _ = home.lan.hosts
    for host in (alpha, beta, gamma):
        host.admit_only(*[29400] * (host is alpha))
    first, second, third = launch(home, [1, 1, 1], strategy={"sharding": "optimizer", "shares": [1, 2, 1]})
    home.wait_for_ranks(3)
    beta.sh("ip link set eth0 down")
    home.wait_for_ranks(2)
    home.stop()
    home.finish(first, third)
    home.finish(second, code=1)
    assert "through the coordinator's port" in first.output
    home.assert_same_as_one_process()


def test_local_steps_go_on_to_one_model_when_a_machine_is_killed(home):
    alpha, beta, gamma, _ = home.lan.hosts
    first, _, third = launch(home, [1, 1, 1], strategy={"local_steps": 4, "shares": [1, 2, 1]})
    home.wait_for_ranks(3)
    signal_all(beta, signal.SIGKILL)
    home.wait_for_ranks(2)
    home.stop()
    home.finish(first, third)
    results = [torch.load(each.files / "project/result0.pt") for each in (alpha, gamma)]
    torch.testing.assert_close(*results, rtol=0, atol=0)
    steps = [each[1] for each in home.steps(alpha)]
    assert steps == list(range(5 * results[0]["epochs"])), "no step is run again"
    assert "differed between ranks" not in first.output


def test_a_survivor_saves_a_checkpoint_when_the_coordinators_machine_dies(home):
    alpha, beta, *_ = home.lan.hosts
    _, second = launch(home, [1, 1], trainer={"enable_checkpointing": False})
    home.wait_for_ranks(2)
    assert ":14E9 " not in Path(f"/proc/{alpha.pid}/net/udp").read_text(), "only --share uses mDNS"
    (checkpoint := beta.files / "project/interrupted.ckpt").write_text("from a node that was cut off earlier")
    home.wait_for_ranks(2)
    signal_all(alpha, signal.SIGKILL)
    home.finish(second, code=1)
    assert "on beta, has saved a checkpoint" in second.output
    assert home.steps(beta)[-1][1] - torch.load(checkpoint, weights_only=False)["global_step"] in (-1, 0)


@pytest.mark.parametrize("lost", ["beta", "gamma"], ids=["one that trains", "the one that sits out"])
def test_a_loss_while_another_rank_sits_out(home, lost):
    hosts = {each.name: each for each in home.lan.hosts}
    programs = dict(zip(hosts, launch(home, [1, 1, 1], slow="gamma", samples=3600), strict=False))
    programs["alpha"].wait_for("going on without rank 2")
    signal_all(hosts[lost], signal.SIGKILL)
    del programs[lost]
    programs["alpha"].wait_for("The others go on.")
    home.stop()
    home.finish(*programs.values())
    for name in programs:
        home.assert_same_as_one_process(hosts[name])


def test_a_later_fit_is_refused_if_the_lost_rank_would_have_read_its_own_data(home):
    first, _ = launch(home, [1, 1], fits=2, own_data_until="stop1")
    home.wait_for_ranks(2)
    signal_all(home.lan.hosts[1], signal.SIGKILL)
    home.wait_for_ranks(1)
    home.stop()
    home.finish(first, code=1)
    assert "The ranks have changed, and the run cannot go on because" in first.output
    home.assert_same_as_one_process()


def test_a_slurm_job_goes_on_without_a_killed_node_and_succeeds(home):
    lan = home.lan
    shutil.copy(SCRIPT, lan.folder / "train.py")
    shutil.copy(models.__file__, lan.folder / "net.py")
    with slurm.running(lan) as environment:
        line = ["salloc", "--nodes=3", HETERO, "launch", lan.folder / "train.py", lan.folder, json.dumps({})]
        job = home.start(lan.hosts[0], *line, cwd="project", env=environment)
        home.wait_for_ranks(3)
        signal_all(lan.hosts[1], signal.SIGKILL, "python")
        home.wait_for_ranks(2)
        home.stop()
        home.finish(job)
    assert "has ended on gamma" in job.output
    home.assert_same_as_one_process()
