"""The nodes are threads here, on loopback. `test_nodes.py` has them on machines."""

import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from lightning_hetero.control import network
from lightning_hetero.launchers import rendezvous, topology
from lightning_hetero.launchers.route_finder import NodeName, RouteFinder
from support.processes import Program


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


@pytest.fixture
def arrive(port):
    os.environ["HETERO_TOKEN"] = "a secret"
    commands, futures = [], []
    with ThreadPoolExecutor(4) as threads:

        def arrive(ranks, nodes, wait):
            commands.append(rendezvous.NodeRendezvous("localhost", port, nodes, wait))
            futures.append(future := threads.submit(commands[-1].meet, ranks))
            time.sleep(0.3)
            return future

        yield arrive
    for future in futures:
        if not future.exception():
            future.result().link.close()


def test_a_node_that_never_arrives_is_named_on_every_other(arrive):
    host = socket.gethostname()
    for future in [arrive(1, 3, wait=2), arrive(1, 3, wait=30)]:
        assert f"node 2 never arrived. Present: node 0 ({host}), node 1 ({host})" in str(future.exception(10))


def test_a_token_may_end_in_a_line_break_and_another_token_is_named_by_the_coordinator(arrive, capfd):
    first = arrive(1, 3, wait=4)
    os.environ["HETERO_TOKEN"] = "another"
    assert "has another HETERO_TOKEN" in str(arrive(1, 3, wait=30).exception(10))
    os.environ["HETERO_TOKEN"] = "a secret\r"
    arrive(1, 3, wait=30)
    host = socket.gethostname()
    assert f"node 1 ({host}). Run the same line, with the same secret" in str(first.exception(10))
    assert "from 127.0.0.1. If that machine is yours, paste the line" in capfd.readouterr().err


def test_a_coordinator_that_never_arrives_is_named(arrive, port):
    with mock.patch.object(network, "is_here", return_value=False):
        message = str(arrive(1, 2, wait=1).exception(10))
    assert "no answer within 1 s from the coordinator, node 0 at localhost" in message
    assert f"localhost:{port} = 127.0.0.1 (Connection refused)" in message


def test_nodes_that_give_up_disagree_or_come_late_are_not_counted(arrive):
    first = arrive(2, 3, wait=30)
    assert "never arrived" in str(arrive(7, 3, wait=0.5).exception(10))
    assert "--nodes is 2 here but 3" in str(arrive(7, 2, wait=30).exception(10))
    meetings = [each.result(10) for each in (first, arrive(1, 3, wait=30), arrive(4, 3, wait=30))]
    assert [(each.node, each.counts) for each in meetings] == [(node, [2, 1, 4]) for node in range(3)]
    assert "already has its 3 nodes" in str(arrive(1, 3, wait=30).exception(10))


def test_a_node_that_cannot_be_reached_is_relayed_and_for_gloo_named_with_each_address_tried():
    """The second node offers addresses at which another machine answers."""
    client = mock.Mock(**{"request.return_value.fields": {"result": ["127.0.0.1", 1, "a key"]}})
    nodes = {0: NodeName("a", "node 0 (a)"), 1: NodeName("b", "node 1 (b)")}
    with network.probe_server("not the word") as port:
        theirs = {
            "endpoints": [[["127.0.0.2", "127.0.0.3"], port, "the word"], {}, False],
            "probes": {"a": {"x": None}},
        }
        found = RouteFinder(client).find(lambda topic, own: [own, theirs[topic]], 0, nodes, "a", "127.0.0.1")
    tried = ", ".join(f"127.0.0.{n} (from node 0 (a): another machine answered)" for n in (2, 3))
    assert found.routes.direct == {}
    assert f"No address of node 1 (b) can be reached by all other nodes, as Gloo and NCCL need. Tried {tried}." in str(
        found.fault
    )


INTERFACES = {"10.0.0.5": "eth0", "10.1.0.5": "ib0", "172.17.0.1": "docker0", "127.0.0.1": "lo"}


@pytest.mark.parametrize(
    ("settings", "offered"),
    [
        ({}, ["10.0.0.5", "10.1.0.5", "172.17.0.1"]),
        ({"GLOO_SOCKET_IFNAME": "ib0"}, ["10.1.0.5"]),
        ({"NCCL_SOCKET_IFNAME": "ib"}, ["10.1.0.5"]),
        ({"NCCL_SOCKET_IFNAME": "^docker,eth"}, ["10.1.0.5"]),
        ({"HETERO_ADDRESS": "10.1.0.5", "NCCL_SOCKET_IFNAME": "=eth0"}, ["10.1.0.5"]),
    ],
)
def test_the_users_choice_of_interface_is_kept(settings, offered):
    os.environ.update(settings)
    with mock.patch.object(network, "interfaces", return_value=INTERFACES):
        assert network.candidates("127.0.1.1") == offered
        assert not network.settings_for(offered[0]).keys() & settings.keys()


def test_different_versions_are_named(capsys):
    same = {"lightning-hetero": "1", "torch": "2.13.0"}
    topology._compare({"a": same, "b": same | {"torch": "2.12.0"}, "c": same}, rank=0)
    assert "torch is 2.13.0 on a, c but 2.12.0 on b" in capsys.readouterr().err
    with pytest.raises(ValueError, match="lightning-hetero is 1 on a but 2 on b"):
        topology._compare({"a": same, "b": same | {"lightning-hetero": "2"}}, rank=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--coordinator", "somewhere", "--nodes", "2"], "is not HOST:PORT"),
        (["--coordinator", "a:1"], "--coordinator and --nodes together"),
        (["--coordinator", "a:1", "--nodes", "0"], "--nodes"),
    ],
)
def test_the_command_refuses_bad_options(tmp_path, options, message):
    (tmp_path / "train.py").touch()
    with Program(sys.executable, "-m", "hetero_cli", "launch", *options, "train.py", cwd=tmp_path) as program:
        assert program.finish(30) == 2
        assert message in program.output


def test_a_script_imports_torch_itself_and_is_told_if_it_makes_no_trainer(tmp_path):
    (tmp_path / "train.py").write_text("import sys\nprint('torch' in sys.modules, sys.argv[1:])\n")
    with Program(sys.executable, "-m", "hetero_cli", "launch", "train.py", "--help", "a b", cwd=tmp_path) as program:
        assert program.finish(30) == 1
        assert "False ['--help', 'a b']\nhetero: the script made no Lightning Trainer" in program.output
