"""The watch and its pulse on four real ranks, without a Trainer."""

import os
import signal
import sys
import time

import pytest
import torch.distributed as dist

from lightning_hetero.launchers.failure_detector import FailureDetector
from support.processes import Program

RANKS = """
import ctypes, gc, importlib.util, os, signal, sys, time

# The package's __init__ imports Lightning, which would take longer than the rest of the test.
sys.modules["lightning_hetero"] = importlib.util.module_from_spec(importlib.util.find_spec("lightning_hetero"))
import psutil, torch.distributed as dist
from lightning_hetero.launch import network, pulse, store as stores, watch
from lightning_hetero.launch.children import Children
from lightning_hetero.launch.command import current_command

pulse._TICK, pulse._SILENCE, pulse._HEARTBEAT_MS, pulse._ANSWER_MS, watch._GRACE = 0.1, 1.5, 100, 300, 0.3
first, process, children = int(os.environ.get("FIRST", 0)), psutil.Process(), None
if first:
    store = dist.TCPStore(network.LOOPBACK, int(os.environ["PORT"]))
else:
    store, _, port, _ = stores.serve(encrypted=False)
    children = Children(current_command(), {rank: {"FIRST": str(rank), "PORT": str(port)} for rank in (1, 2, 3)})
threads, descriptors = process.num_threads(), process.num_fds()
own = watch.Watch(store, first, 4, children, False, network.LOOPBACK)

def present(topic):
    return [int(each) for each in own.swap(topic, str(first), 60)]

def regroup(staying, leaver):
    own.regroup(staying)
    if first == leaver:
        os._exit(0)

def until(condition):
    while not condition():
        time.sleep(0.02)

own.begin()
present("start")
if first == 1:
    ctypes.PyDLL(None).sleep(3)
    print("held the GIL")
    until(lambda: os.path.exists("continued"))
    time.sleep(1)
assert present("patience") == [0, 1, 2, 3]

if first == 0:
    until(children.exit_codes)
    time.sleep(2)
regroup([0, 2, 3], leaver=1)
assert present("patience") == [0, 2, 3]
if first == 2:
    time.sleep(0.3)
regroup([0, 2], leaver=2)
assert present("patience") == [0, 3]
own.end()

own.begin()
if first == 0:
    until(lambda: len(process.children()) == 1)
    assert children.running() and not children.exit_codes()
assert present("again") == [0, 3]
if first == 3:
    print("fault fired")
    os.kill(os.getpid(), signal.SIGSTOP)
until(lambda: own.failed)
print(own.cause)
until(lambda: not children.running())
print("exit codes", children.exit_codes())
own.close()
del own
gc.collect()
until(lambda: process.num_threads() <= threads and process.num_fds() <= descriptors)
"""


def test_only_a_frozen_rank_is_lost_and_not_one_that_is_busy_or_suspended_with_the_job_or_has_left(tmp_path):
    (script := tmp_path / "ranks.py").write_text(RANKS)
    with Program(sys.executable, script, cwd=tmp_path) as program:
        program.wait_for("held the GIL")
        os.killpg(program.process.pid, signal.SIGSTOP)
        time.sleep(2.5)
        os.killpg(program.process.pid, signal.SIGCONT)
        (tmp_path / "continued").touch()
        program.wait_for("fault fired", 30)
        assert program.finish(30) == 0, program.output
        assert "rank 1 stopped responding: it was frozen" in program.output
        assert "exit codes {1: -9}" in program.output


@pytest.mark.parametrize(
    ("outside", "staying", "phrase"),
    [(True, [0], "started them all"), *((False, each, "in order") for each in ([], [1], [1, 0], [0, 0], [0, 3]))],
)
def test_regrouping_is_refused(launch_env, staying, phrase):
    watch = FailureDetector(dist.HashStore(), 1, 3, None, launch_env, "127.0.0.1")
    try:
        with pytest.raises((RuntimeError, ValueError), match=phrase):
            watch.regroup(staying)
    finally:
        watch.close()
