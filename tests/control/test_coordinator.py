"""The coordinator in this process, on a fake clock."""

from collections import defaultdict
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_hetero.base.timeouts import Timeouts
from lightning_hetero.control.coordinator import Coordinator
from lightning_hetero.control.processes import describe_exit
from lightning_hetero.control.quorum import QuorumRequest
from lightning_hetero.control.quorum_manager import request_frame
from lightning_hetero.control.wire import Frame, FrameReader, join, split

HOST = 100


class Cluster:
    """Each client has an agent of its own, with the same number."""

    def __init__(self):
        self.coordinator, self.inboxes = Coordinator(HOST, Timeouts()), defaultdict(list)
        self.silent, self.frozen = set(), set()

    def connect(self, client):
        self.coordinator.connect(client, self.inboxes[client].append)
        self.send(client, "attach")

    def send(self, sender, op, body=b"", to=(), **fields):
        self.coordinator.receive(sender, Frame(op, {"id": 0} | fields, body, sender, list(to)))

    def take(self, client, *ops):
        frames, self.inboxes[client][:] = list(self.inboxes[client]), []
        return [each for each in frames if each.op in ops]

    def wait(self, seconds):
        for _ in range(int(2 * seconds)):
            for client in self.inboxes.keys() - self.silent:
                self.coordinator.reset_silence(client)
                self.send(client, "heartbeat", frozen=[client] * (client in self.frozen))
            self.coordinator.tick(0.5)


class Job(Cluster):
    ranks = (HOST, 101, 102)

    def __init__(self, survives=False):
        super().__init__()
        for rank, client in enumerate(self.ranks):
            self.connect(client)
            self.send(client, "register", rank=rank, survives=survives, id=0)

    def everyone(self, op):
        for client in self.ranks:
            self.send(client, op)

    @property
    def cause(self):
        return self.coordinator.job.cause


@pytest.mark.parametrize("state", ["silent", "frozen"])
def test_a_rank_is_lost_after_15_s_in_a_run_and_may_sleep_between_runs(state):
    job = Job()
    job.everyone("begin")
    for _ in range(2):
        getattr(job, state).add(102)
        job.wait(14)
        getattr(job, state).clear()
        job.wait(1)
    job.everyone("end")
    getattr(job, state).add(102)
    job.wait(3600)
    job.send(HOST, "begin")
    job.wait(11)
    assert job.cause is None
    job.wait(5)
    assert job.cause.startswith("rank 2 stopped responding")
    assert [each.fields["cause"] for each in job.take(101, "failed")] == [job.cause]


@pytest.mark.parametrize(
    ("op", "fields", "phrase"),
    [
        ("leave", {"raised": False}, "ended without this call"),
        ("leave", {"raised": True}, "raised an error before this call"),
        ("exited", {"code": 0}, "exited with code 0 while the others"),
    ],
)
def test_a_rank_may_end_before_the_others_but_not_before_their_next_run(op, fields, phrase):
    job = Job()
    job.everyone("begin")
    job.send(101, "end")
    job.send(101, op, **fields)
    job.wait(60)
    job.send(HOST, "end")
    assert job.cause is None
    job.send(HOST, "begin")
    assert job.cause.startswith(f"rank 1 {phrase}")


def test_the_first_cause_is_everyones():
    job = Job()
    job.everyone("begin")
    job.send(102, "exited", code=-9)
    job.send(HOST, "fail", cause="an echo", id=2)
    assert job.take(HOST, "reply")[-1].fields["result"].startswith("rank 2 was killed by SIGKILL")


def test_the_survivors_of_a_launched_job_catch_up_and_form_a_group_and_the_lost_rank_is_ignored():
    def ask(client, **request):
        fields = {"group": [1, 0], "members": [0, 1, 2], "has_ended": False, "id": 0}
        frame = request_frame("regroup", QuorumRequest(is_training=True, fault="lost contact", **request), **fields)
        job.coordinator.receive(client, frame._replace(sender=client))
        return job.take(client, "reply")

    job = Job(survives=True)
    job.everyone("begin")
    job.frozen.add(101)
    job.wait(16)
    assert [each.op for each in job.take(101, "failed", "kill")] == ["failed", "kill"]
    assert [job.take(each, "lost")[0].fields["ranks"] for each in (HOST, 102)] == [[1], [1]]
    job.send(101, "fail", cause="it has woken up")
    assert not ask(HOST, completed=5, last=[b"x"])
    assert split(ask(102, completed=4)[0].body) == [b"x"]
    assert ask(102, completed=5)[0].fields["result"] == {"slots": [0, 2], "lost": [1]}
    assert job.cause is None
    job.send(HOST, "exited", code=None)
    assert job.cause.startswith("rank 0 has gone")


def test_a_rank_can_be_registered_once():
    job = Job()
    job.connect(103)
    job.send(103, "register", rank=1, id=0)
    assert [job.take(each, "reply")[0].fields["result"] for each in (101, 103)] == [True, False]


def test_the_store_answers_once_all_keys_are_set():
    job = Job()
    job.take(101)
    job.send(101, "get", keys=["a", "b"], id=1)
    job.send(102, "add", key="b", amount=7, id=1)
    assert not job.take(101, "reply")
    job.send(102, "compare_set", join([b"", b"first"]), key="a", id=2)
    job.send(102, "compare_set", join([b"", b"second"]), key="a", id=3)
    assert split(job.take(101, "reply")[0].body) == [b"first", b"7"]
    assert job.take(102, "reply")[-1].body == b"first"


def test_only_the_host_starts_processes_and_nobody_can_pass_for_it():
    job = Job()
    job.send(101, "start", client=5, agent=HOST)
    job.send(101, "failed", to=[102], cause="forged")
    job.coordinator.receive(101, Frame("attach", sender=HOST))
    job.coordinator.receive(101, Frame("start", {"client": 5, "agent": 102}, sender=HOST))
    assert [job.take(each, "start", "failed") for each in job.ranks] == [[], [], []]


class Workers(Cluster):
    def __init__(self, nodes="aba"):
        super().__init__()
        self.nodes = nodes
        self.connect(HOST)
        self.send(HOST, "begin_call", members=[0, 1, 2], fewest=1, timeout=60)
        for worker in range(len(nodes)):
            self.send(HOST, "start", client=worker, agent=worker)
            self.connect(worker)
            assert self.take(worker, "start")
        self.ask(0, 1, 2, is_planned=True)

    def ask(self, *workers, **request):
        for worker in workers:
            frame = request_frame(
                "quorum_request",
                QuorumRequest(**request),
                description={"node": self.nodes[worker], "prefers_zero": False},
            )
            self.coordinator.receive(worker, frame._replace(sender=worker))

    def members(self):
        return [each.fields["members"] for each in self.take(HOST, "quorum")]


@pytest.mark.parametrize(("state", "seconds", "phrase"), [("frozen", 4, "frozen for 4 s"), ("silent", 15, "for 15 s")])
def test_a_lost_worker_is_killed_and_ignored_and_the_others_form_a_group(state, seconds, phrase):
    workers = Workers()
    assert workers.members() == [[0, 2, 1]]
    getattr(workers, state).add(0)
    workers.wait(seconds - 1)
    assert not workers.take(HOST, "lost")
    workers.wait(2)
    assert phrase in workers.take(HOST, "lost")[0].fields["what"]
    assert (len(workers.take(0, "kill")), len(workers.take(1, "abort_group"))) == (1, 1)
    workers.ask(0, 1, completed=4, is_training=True, fault="lost contact")
    workers.ask(2, completed=5, last=[b"x", b""], is_training=True, fault="lost contact")
    assert split(workers.take(1, "replay")[0].body) == [b"x", b""]
    workers.ask(1, completed=5, is_training=True, fault="lost contact")
    assert workers.members() == [[2, 1]]


def test_a_worker_that_keeps_the_others_waiting_is_dropped_unless_its_data_is_moving():
    workers = Workers()
    workers.wait(600)
    workers.ask(0, 1, is_training=True, fault="lost contact")
    for _ in range(3):
        workers.wait(59)
        workers.send(2, "data", bytes(1 << 20), to=[HOST])
    assert not workers.take(HOST, "lost")
    workers.wait(61)
    assert "waiting for more than 60 s" in workers.take(HOST, "lost")[0].fields["what"]


def test_a_joining_workers_failure_drops_it_and_a_members_stops_the_call():
    workers = Workers("abac")
    workers.send(3, "call_failed", cause="no data", details="Traceback", summary="", is_joining=True, is_optional=False)
    assert [each.op for each in workers.take(HOST, "lost", "stop")] == ["lost"]
    workers.send(1, "call_failed", cause="a KeyError", details="", summary="", is_joining=False, is_optional=False)
    workers.coordinator.receive(1, request_frame("call_ended", QuorumRequest())._replace(sender=1))
    workers.ask(0, 2, fault="lost contact")
    assert [(each.op, each.fields["cause"]) for each in workers.take(0, "stop", "kill")] == [("stop", "a KeyError")]


def test_a_node_that_has_fallen_silent_does_not_count_towards_the_rendezvous():
    def arrive(client):
        cluster.connect(client)
        node = {"host": f"host{client}", "addresses": [], "ranks": 1, "nodes": 3, "job": 0}
        cluster.send(client, "join_nodes", node=node, wait=60, id=0)

    cluster = Cluster()
    arrive(HOST)
    arrive(101)
    cluster.silent.add(101)
    cluster.wait(4)
    arrive(103)
    assert not cluster.take(HOST, "reply")
    arrive(102)
    nodes, place = cluster.take(103, "reply")[0].fields["result"]
    assert ([each["host"] for each in nodes], place) == (["host100", "host102", "host103"], 2)


@given(st.lists(st.tuples(st.text(), st.binary())), st.integers(1, 50))
def test_frames_arrive_whatever_the_pieces(contents, piece):
    frames = [Frame(text, {"text": text}, body, 3, [1, 2]) for text, body in contents]
    stream, reader = b"".join(each.encode() for each in frames), FrameReader()
    assert [each for at in range(0, len(stream), piece) for each in reader.feed(stream[at : at + piece])] == frames


@given(st.integers(0, 40), st.binary(min_size=1, max_size=4))
def test_a_damaged_frame_is_refused_or_is_still_a_frame(place, noise):
    stream = bytearray(Frame("set", {"key": "a"}, b"value").encode())
    stream[place : place + len(noise)] = noise
    with suppress(ValueError):
        assert all(isinstance(each.op, str) and isinstance(each.fields, dict) for each in FrameReader().feed(stream))


def test_an_exit_by_a_signal_that_has_no_name_is_described():
    assert describe_exit(-40) == "was killed by signal 40."
    assert describe_exit(-15) == "was killed by SIGTERM."
