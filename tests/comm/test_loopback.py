import socket
from contextlib import ExitStack

import pytest
import torch

from lightning_hetero.base.errors import PeerTimeout
from lightning_hetero.comm.errors import PeerLost, ProtocolError
from support.threads import loopbacks


@pytest.fixture
def connect():
    with ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(loopbacks(*args, **kwargs))


def test_three_ranks_get_the_same_bits_where_the_order_of_a_sum_matters(connect):
    totals = [torch.tensor([value]) for value in (1e8, -1e8, 1.0)]
    for wait in [rank.start_sum(total) for rank, total in zip(connect(3), totals, strict=True)]:
        wait()
    assert [total.item() for total in totals] == [1, 1, 1]


def test_a_caller_without_the_secret_is_turned_away(connect):
    def preauth(cards):
        if cards[0]:
            with socket.create_connection(("127.0.0.1", cards[0].port)) as stranger:
                stranger.sendall(bytes(16) + (1).to_bytes(8, "little"))
        return cards

    placements = [rank.post(message) for rank, message in zip(connect(2, preauth), [b"a", b"b"], strict=True)]
    assert [collect() for collect in placements] == [[b"a", b"b"]] * 2


def test_ranks_in_containers_of_their_own_do_without(connect):
    assert connect(2, lambda cards: [cards[0], cards[1]._replace(network="another")]) == [None, None]


def test_a_rank_that_is_silent_or_gone_or_out_of_step_is_an_error(connect):
    first, _ = connect(2, seconds=0.1)
    with pytest.raises(PeerTimeout):
        first.post(b"")()
    first, second = connect(2)
    second.start_sum(torch.ones(2))
    with pytest.raises(ProtocolError, match=r"summing \[4, 8\] bytes"):
        first.start_sum(torch.ones(1))()
    second.close()
    with pytest.raises(PeerLost, match="rank 1"):
        first.post(b"")()
