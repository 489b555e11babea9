"""A real agent and coordinator, with workers that are only Python."""

import os
import signal
import socket
import time
from contextlib import closing

import psutil
import pytest

from lightning_hetero.base.errors import RankFailure
from lightning_hetero.control import agent_process
from lightning_hetero.control.agent_process import AgentProcess
from lightning_hetero.control.client import ControlClient
from lightning_hetero.control.wire import Frame
from lightning_hetero.elastic.membership import RankInfo
from lightning_hetero.launchers.provider import LocalProvider
from lightning_hetero.remote.driver import worker_group
from lightning_hetero.remote.driver.worker_group import WorkerGroup


@pytest.fixture
def group():
    yield (group := WorkerGroup(LocalProvider(["cpu"])))
    agent = psutil.Process(group.provider._agent._process.pid)
    family = [agent, *agent.children()]
    group.provider.release()
    assert not any(each.is_running() for each in family)


def next_frame(group):
    deadline = time.monotonic() + 30
    while not (frame := group.receive(0.1)):
        assert time.monotonic() < deadline
    return frame


def test_an_agent_imports_neither_torch_nor_numpy(tmp_path, monkeypatch):
    report = f"open({str(tmp_path / 'modules')!r}, 'w').write(' '.join(sys.modules))"
    monkeypatch.setattr(agent_process, "_PROGRAM", agent_process._PROGRAM + report)
    AgentProcess().close()
    modules = set((tmp_path / "modules").read_text().split())
    assert "lightning_hetero.control.coordinator" in modules
    assert not modules & {"torch", "numpy", "lightning"}


def test_a_worker_that_holds_the_gil_is_alive_and_a_frozen_one_is_not(group, monkeypatch):
    monkeypatch.setattr(worker_group, "_PROGRAM", "import ctypes; ctypes.PyDLL(None).sleep(600)")
    monkeypatch.setenv("HETERO_TIMEOUTS", '{"frozen_worker": 2}')
    group.start(0, RankInfo(0, 1, 0, 0))
    assert not group.find_lost()
    (worker,) = psutil.Process(group.provider._agent._process.pid).children()
    worker.suspend()
    while worker.status() != psutil.STATUS_STOPPED:
        time.sleep(0.01)
    assert group.find_lost() == {0}


def test_a_worker_that_cannot_be_started_is_reported_at_once(group, monkeypatch, capsys):
    monkeypatch.setattr(os, "getcwd", lambda: "/no/such/folder")
    group.start(0, RankInfo(0, 1, 0, 0))
    assert next_frame(group).fields["has_exited"]
    assert "could not be started on" in capsys.readouterr().err


def test_a_workers_last_words_come_before_its_exit(group, monkeypatch, capsys):
    monkeypatch.setattr(worker_group, "_PROGRAM", "print('x' * 300_000, 'the end'); raise SystemExit(3)")
    group.start(0, RankInfo(0, 1, 0, 0))
    assert next_frame(group).fields["what"].startswith("exited with code 3")
    assert capsys.readouterr().out == "x" * 300_000 + " the end\n"


def test_a_driver_waits_for_a_quiet_coordinator_but_not_for_a_frozen_one(group, monkeypatch):
    monkeypatch.setenv("HETERO_TIMEOUTS", '{"no_route": 1.5}')
    monkeypatch.setattr(worker_group, "_QUIET", 0.1)
    assert not any(group.receive(0.1) for _ in range(40))
    os.kill(pid := group.provider._agent._process.pid, signal.SIGSTOP)
    try:
        with pytest.raises(RankFailure, match="coordinator's machine is frozen"):
            next_frame(group)
    finally:
        os.kill(pid, signal.SIGCONT)


def test_a_scripts_agent_starts_nothing_for_the_coordinator_and_outlives_garbage_at_its_port(tmp_path):
    port = (listener := socket.create_server(("127.0.0.1", 0))).getsockname()
    with closing(agent := AgentProcess(listener=listener)), socket.create_connection(port, 30) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert stranger.recv(1) == b""
        program = {"arguments": ["-c", "open('ran', 'w')"], "cwd": str(tmp_path), "inherits": True, "environment": {}}
        (client := ControlClient(agent.socket)).send(Frame("start", {"client": 1, "agent": agent.number, **program}))
        assert client.request(Frame("add", {"key": "a", "amount": 2}), 30).fields["result"] == 2
        client.request(Frame("wait_for_ranks"), 30)
        client.flush(30)
    assert not (tmp_path / "ran").exists()
