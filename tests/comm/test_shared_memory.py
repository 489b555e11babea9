import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_hetero.comm import shared_memory
from lightning_hetero.comm.errors import PeerLost, ProtocolError
from support.threads import loopbacks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere Gloo carries these sums.")

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.complex128])
COLLECTIVES = st.tuples(st.sampled_from(["sum", "reduce", "broadcast"]), st.integers(0, 3), st.integers(0, 70), DTYPES)


def on_each(sockets, function):
    with ThreadPoolExecutor(len(sockets)) as threads:
        return list(
            threads.map(lambda rank: function(rank, shared_memory.connect(rank, sockets[rank])), range(len(sockets)))
        )


@given(st.integers(2, 4), st.lists(COLLECTIVES, max_size=5), st.randoms(use_true_random=False))
def test_collectives_of_any_length_are_right_in_whatever_order_each_rank_waits(size, collectives, rng):
    def values(rank, length, dtype):
        return (torch.arange(length) % 13 * (rank + 1)).to(dtype)

    orders = [rng.sample(range(len(collectives)), len(collectives)) for _ in range(size)]

    def run(rank, memory):
        tensors, waits = [values(rank, length, dtype) for *_, length, dtype in collectives], []
        for tensor, (kind, root, *_) in zip(tensors, collectives, strict=True):
            waits.append(getattr(memory, f"start_{kind}")(tensor, *[root % size] * (kind != "sum")))
        for index in orders[rank]:
            waits[index]()
        return tensors

    with loopbacks(size) as sockets, mock.patch.object(shared_memory, "BUFFER_BYTES", 48):
        results = on_each(sockets, run)
    for rank, tensors in enumerate(results):
        for tensor, (kind, root, *shape) in zip(tensors, collectives, strict=True):
            is_summed = kind == "sum" or (kind, rank) == ("reduce", root % size)
            sources = range(size) if is_summed else [root % size if kind == "broadcast" else rank]
            assert torch.equal(tensor, sum(values(each, *shape) for each in sources))


def test_three_ranks_get_the_same_bits_where_the_order_of_a_sum_matters():
    def run(rank, memory):
        memory.start_sum(total := torch.full((3,), (1e8, -1e8, 1.0)[rank]))()
        return total.tolist()

    with loopbacks(3) as sockets:
        first, *others = on_each(sockets, run)
    assert others == [first, first]


def test_a_rank_that_is_out_of_step_or_gone_is_an_error():
    with loopbacks(2) as sockets, pytest.raises(ProtocolError, match=r"summing 1 elements .* and summing 2 elements"):
        on_each(sockets, lambda rank, memory: memory.start_sum(torch.ones(1 + rank))())
    with loopbacks(2) as sockets, pytest.raises(PeerLost):
        on_each(sockets, lambda rank, memory: sockets[1].close() if rank else memory.start_sum(torch.ones(9))())


def test_all_ranks_do_without_if_one_is_refused_the_memory():
    refusals = [OSError(), None]

    def resize(*args, stock=shared_memory.os.ftruncate):
        if refusal := refusals.pop():
            raise refusal
        stock(*args)

    with loopbacks(2) as sockets, mock.patch.object(shared_memory.os, "ftruncate", resize):
        assert on_each(sockets, lambda _, memory: memory) == [None] * 2


def test_all_ranks_do_without_if_one_finds_another_process_under_a_ranks_id():
    answers = iter(["/etc/hostname"])

    def read_link(path, stock=shared_memory.os.readlink):
        return next(answers, None) or stock(path)

    with loopbacks(3) as sockets, mock.patch.object(shared_memory.os, "readlink", read_link):
        assert on_each(sockets, lambda _, memory: memory) == [None] * 3
