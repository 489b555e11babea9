"""`hetero launch --share` and `hetero join`, on machines with real firewalls."""

import os
import signal

import pytest

from support.home import Home
from support.lan import Lan, need_namespaces

pytestmark = pytest.mark.external


@pytest.fixture
def home():
    need_namespaces()
    with Lan() as lan, Home(lan) as home:
        yield home


def signal_all(host, number, phrase=""):
    pids = [pid for pid, line in host.processes().items() if phrase in line]
    assert pids
    for pid in pids:
        os.kill(pid, number)


def test_a_machine_joins_with_one_line_leaves_politely_and_stays_for_later_fits(home):
    alpha, beta, gamma, _ = home.lan.hosts
    run = home.share(fits=2)
    home.wait_for_ranks(1)
    first, second = home.join(beta), home.join(gamma)
    home.wait_for_ranks(3)
    second.process.send_signal(signal.SIGINT)
    home.finish(second)
    home.wait_for_ranks(2)
    home.stop(0)
    run.wait_for("fit 0 has ended")
    home.wait_for_ranks(2)
    home.stop(1)
    home.finish(run, first)
    print(home.outputs)
    assert "will run code that the other machine sends" in first.output.splitlines()[0]
    assert "global batch of 12" in run.output
    for number in range(2):
        begun = [step for fit, step, *_ in home.steps(alpha) if fit == number]
        assert begun == list(range(len(begun))), "a step was run again"
        home.assert_same_as_one_process(number=number)
    assert {rank for _, _, rank, _ in home.steps(alpha)} == {0}
    assert {"written by rank 0", "lightning_logs"} <= set(os.listdir(alpha.files / "project"))
    assert os.listdir(beta.files / "lent") == []
    home.lan.wait_until_quiet()
