"""The agent, the coordinator and the failure detector on four real ranks, without a Trainer."""

import json
import os
import signal
import sys
import time

from support.processes import Program

RANKS = """
import ctypes, datetime, gc, importlib.util, os, signal, socket, sys, time

# The package's __init__ imports Lightning, which would take longer than the rest of the test.
sys.modules["lightning_hetero"] = importlib.util.module_from_spec(importlib.util.find_spec("lightning_hetero"))
import psutil
from lightning_hetero.launchers import start

socket.setdefaulttimeout(1)
process = psutil.Process()
threads, descriptors = process.num_threads(), process.num_fds()
job = start.current_job(["cpu"] * 2, None)
first, own = job.role.rank, job.detector

def present(topic):
    return own.all_gather(topic, first, 60)

def until(condition):
    while not condition():
        time.sleep(0.02)

job.meet(None, datetime.timedelta(minutes=1))
if first == 1:
    ctypes.PyDLL(None).sleep(3)
    print("held the GIL")
    until(lambda: os.path.exists("continued"))
    time.sleep(1)
assert present("patience") == [0, 1]
own.end()

own.begin()
assert present("again") == [0, 1]
if first == 1:
    print("fault fired")
    os.kill(os.getpid(), signal.SIGSTOP)
until(lambda: own.cause)
print(own.cause)
until(lambda: len(process.children(recursive=True)) == 1)
print("the frozen rank was killed")
job.close()
del own, job, start._jobs[:]
gc.collect()
until(lambda: process.num_threads() <= threads and process.num_fds() <= descriptors and not process.children())
"""


def test_only_a_frozen_rank_is_lost_and_not_one_that_is_busy_or_suspended_with_the_job(tmp_path):
    (script := tmp_path / "ranks.py").write_text(RANKS)
    limits = {"HETERO_TIMEOUTS": json.dumps({"silence": 1.5, "heartbeat": 0.1, "grace": 0.3})}
    with Program(sys.executable, script, cwd=tmp_path, env=limits) as program:
        program.wait_for("held the GIL")
        os.killpg(program.process.pid, signal.SIGSTOP)
        time.sleep(2.5)
        os.killpg(program.process.pid, signal.SIGCONT)
        (tmp_path / "continued").touch()
        program.wait_for("fault fired", 30)
        assert program.finish(30) == 0, program.output
        assert "rank 1 stopped responding: it was frozen" in program.output
        assert "the frozen rank was killed" in program.output
