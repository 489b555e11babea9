"""Who gets in, and what a bad frame does. The two ranks are threads, joined by real sockets."""

import json
import os
import pickle
import socket
import struct
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import pytest
import torch.distributed as dist
import zmq

from lightning_hetero.comm.bridge import algorithms, handshake, wire
from lightning_hetero.comm.errors import PeerLost, ProtocolError
from support.lan import can_make_namespaces
from support.processes import ROOT, run
from support.requirements import need


@pytest.fixture
def store():
    os.environ["HETERO_TOKEN"] = "a secret"
    return dist.HashStore()


@pytest.fixture
def join(store):
    with ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(2))

        def start(rank):
            future = threads.submit(handshake.connect_mesh, store, rank, 2, 10)
            stack.callback(lambda: future.exception() or future.result().close())
            return future

        yield start


def test_no_token_is_refused(store):
    del os.environ["HETERO_TOKEN"]
    with pytest.raises(ValueError, match="HETERO_TOKEN is not set"):
        handshake.connect_mesh(store, 0, 2, 10)


@pytest.mark.parametrize(
    ("note", "message"),
    [
        (json.dumps({"version": 1, "note": {}, "signature": "00"}), "does not hold this rank's secret"),
        (pickle.dumps(print), "does not hold this rank's secret"),
        ("[]", "does not hold this rank's secret"),
        (json.dumps({"version": 2}), "rank 1 speaks version 2"),
    ],
    ids=["forged", "a pickle", "other JSON", "newer"],
)
def test_a_bad_note_in_the_store(store, note, message):
    store.set("addresses/1", note)
    with pytest.raises(ProtocolError, match=message):
        handshake.connect_mesh(store, 0, 2, 10)


def test_a_rank_with_another_token_is_turned_away(store, join):
    first = join(0)
    store.wait(["addresses/0"])
    os.environ["HETERO_TOKEN"] = "another"
    for future in (join(1), first):
        assert "Set the same HETERO_TOKEN" in str(future.exception())


def test_strangers_at_the_port_are_not_heard_and_do_no_harm(join):
    first, second = (future.result() for future in [join(0), join(1)])
    endpoint = first._links[1].endpoint
    with zmq.Context() as context:
        for password in (None, b"a secret"):
            with context.socket(zmq.DEALER) as stranger:
                if password:
                    stranger.plain_username, stranger.plain_password = b"rank", password
                stranger.linger = stranger.sndtimeo = 0
                stranger.connect(endpoint)
                # If it has been turned away already, it has nowhere to send to.
                with suppress(zmq.Again):
                    stranger.send_multipart([wire.Header(wire.MessageKind.LAST, 1, 4, "test").encode(), b"evil"])
                assert not stranger.poll(300)
    with socket.create_connection(("127.0.0.1", int(endpoint.rpartition(":")[2]))) as raw:
        raw.sendall(b"GET / HTTP/1.0\r\n\r\n" * 10)
    assert first._links[1].receive() is None
    assert not first._links[1].is_disconnected()
    second.post("test", {0: np.frombuffer(b"good", np.uint8)}, {0: 4})
    assert algorithms.share(first, "test", b"own") == [b"own", b"good"]


def header(kind=0, number=1, total=4, version=wire.VERSION):
    return struct.pack("<4sHBQQ", b"HTRO", version, kind, number, total) + b"test"


BAD_FRAMES = {
    "no header": ([b"junk", b"1234"], "rank 1 sent a malformed frame"),
    "one frame": ([header()], "rank 1 sent a malformed frame"),
    "three frames": ([header(), b"12", b"34"], "rank 1 sent a malformed frame"),
    "unknown kind": ([header(kind=9), b"1234"], "its kind is 9"),
    "another round": ([header(number=7), b"1234"], "round 7"),
    "too short": ([header(), b"12"], "holds 2 bytes where 4 were due"),
    "cut off": ([header(total=1 << 60), bytes(wire.LARGEST_PAYLOAD)], "ends before"),
    "another version": ([header(version=2), b"1234"], "rank 1 speaks version 2"),
    "oversized": ([header(), bytes(wire.LARGEST_PAYLOAD + 1)], "rank 1 sent an oversized frame"),
    "far oversized": ([header(), bytes(8 * wire.LARGEST_PAYLOAD)], "rank 1 ended .* oversized frame"),
}


@pytest.mark.parametrize("name", BAD_FRAMES)
def test_a_bad_frame_is_named(join, name):
    frames, message = BAD_FRAMES[name]
    first, second = (future.result() for future in [join(0), join(1)])
    second._links[0].socket.send_multipart(frames)
    with pytest.raises((ProtocolError, PeerLost), match=message):
        algorithms.share(first, "test", b"")


def test_the_header_is_as_documented():
    assert wire.Header(wire.MessageKind.MORE, 2, 3, "test").encode() == header(1, 2, 3, version=1)


TWO_HOSTS = """
set -e
unshare --net sleep 200 & other=$!
trap 'kill $other' EXIT
while [ "$(readlink /proc/$other/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.05; done
ip link add first type veth peer name second netns $other
ip addr add 10.9.0.1/24 dev first; ip link set first up; ip link set lo up
nsenter -n -t $other sh -ec 'ip addr add 10.9.0.2/24 dev second; ip link set second up; ip link set lo up'
NODE_RANK=1 MASTER_ADDR=10.9.0.1 nsenter -n -t $other "$@" & second=$!
NODE_RANK=0 MASTER_ADDR=127.0.1.1 "$@"
wait $second
"""


def test_two_machines_train_over_an_encrypted_link(tmp_path):
    need(can_make_namespaces(), "the right to make network namespaces")
    environment = {"LOCAL_RANK": "0", "MASTER_PORT": "29511", "HETERO_TOKEN": "a secret"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tests"), *sys.path])
    script = ROOT / "tests/support/two_hosts.py"
    output = run("unshare", "--net", "sh", "-c", TWO_HOSTS, "sh", sys.executable, script, cwd=tmp_path, env=environment)
    assert "over bridge" in output
    assert output.count("matches the reference") == 2
    assert "readable by default: False, with HETERO_ENCRYPT=0: True" in output


@pytest.mark.parametrize("leaver", [0, 1])
def test_a_ranks_last_message_can_be_read_after_it_has_left(join, leaver):
    ranks = [future.result() for future in [join(0), join(1)]]
    ranks[leaver].post("test", {1 - leaver: np.frombuffer(b"last", np.uint8)})
    ranks[1 - leaver].post("test", {})
    ranks[leaver].collect("test")
    ranks[leaver].close()
    time.sleep(0.3)
    assert ranks[1 - leaver]._links[leaver].is_disconnected()
    assert ranks[1 - leaver]._links[leaver].socket.poll(100)
    assert ranks[1 - leaver].collect("test")[leaver].payload.tobytes() == b"last"
    with pytest.raises(PeerLost, match=f"connection to rank {leaver} ended"):
        algorithms.share(ranks[1 - leaver], "test", b"")
