"""Collectives on bytes, as rounds. Every function is called on all ranks together, and blocks."""

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice

import numpy as np

from lightning_hetero.comm.bridge import wire
from lightning_hetero.comm.bridge.arithmetic import Fold
from lightning_hetero.comm.bridge.mesh import COPIED_BELOW, Bytes, Mesh, Message
from lightning_hetero.comm.errors import ProtocolError

_ROUND_BYTES = 8 << 20  # The most that a rank receives in a round.
_AHEAD_BYTES = 8 << 20  # Sent ahead of what has been reduced. As much again is on its way back.
_ALIGNMENT = 16  # The widest element.


def all_reduce(links: Mesh, call: str, data: Bytes, fold: Fold) -> None:
    """Reduce ``data`` in place, to the same bits on every rank."""
    if len(data) < min(COPIED_BELOW, _chunk(links)):
        # One hop: every rank reduces everything, in the same order.
        links.post(call, dict.fromkeys(links.peers, data))
        parts = _payloads(links.collect(call), dict.fromkeys(links.peers, len(data))) | {links.rank: data.copy()}
        fold([parts[rank] for rank in range(links.size)], data)
    elif links.peers:
        _reduce_by_owners(links, call, data, fold)


def deal(links: Mesh, call: str, outgoing: Mapping[int, Bytes], incoming: Mapping[int, Bytes]) -> None:
    """Send ``outgoing[rank]`` to each rank, and fill ``incoming[rank]`` from each."""
    for part, payloads in _rounds(links, call, outgoing, {rank: len(each) for rank, each in incoming.items()}):
        for rank, target in incoming.items():
            target[part] = payloads[rank]


def deal_and_reduce(links: Mesh, call: str, outgoing: Mapping[int, Bytes], output: Bytes | None, fold: Fold) -> None:
    """Send ``outgoing[rank]`` to each rank, and reduce what all send to this one into ``output``."""
    expected = {} if output is None else dict.fromkeys(range(links.size), len(output))
    for part, payloads in _rounds(links, call, outgoing, expected):
        if output is not None:
            fold([payloads[rank] for rank in (links.rank, *links.peers)], output[part])


def share(links: Mesh, call: str, data: bytes) -> list[bytes]:
    """Every rank's ``data``, whatever their lengths."""
    own = np.frombuffer(data, np.uint8)
    rounds = [payloads for _, payloads in _rounds(links, call, dict.fromkeys(range(links.size), own), None)]
    return [b"".join(payloads[rank].data for payloads in rounds) for rank in range(links.size)]


def _rounds(
    links: Mesh, call: str, outgoing: Mapping[int, Bytes], expected: Mapping[int, int] | None
) -> Iterator[tuple[slice, dict[int, Bytes]]]:
    """Each round's range of bytes, and that range of what every rank has for this one."""
    chunk, start, more = _chunk(links), 0, True
    totals = {rank: len(each) for rank, each in outgoing.items()}
    longest = max(totals.values(), default=0)
    if expected is not None:
        _check_total(call, links.rank, totals.get(links.rank, 0), expected)
    while more:
        part = slice(start, start := start + chunk)
        sent = {rank: each[part] for rank, each in outgoing.items()}
        # After a payload that was not copied, one more round shows that it has arrived.
        more = longest - part.start >= min(COPIED_BELOW, chunk + 1)
        links.post(call, sent, totals, more)
        messages = links.collect(call)
        lengths = {}
        for peer, (header, _) in messages.items():
            if expected is not None:
                _check_total(call, peer, header.total, expected)
            lengths[peer] = max(0, min(chunk, header.total - part.start))
            more |= header.kind is wire.MessageKind.MORE
        if not more and (short := [peer for peer, each in messages.items() if each.header.total > start]):
            raise wire.malformed(short[0], "it ends before the length that it states")
        yield part, sent | _payloads(messages, lengths)


def _reduce_by_owners(links: Mesh, call: str, data: Bytes, fold: Fold) -> None:
    """Each rank reduces one part of each segment and sends it back, so each sends under twice the data."""
    count = -(-len(data) // (links.size * _chunk(links)))
    width = -(-len(data) // (links.size * count * _ALIGNMENT)) * _ALIGNMENT
    starts = range(0, count * links.size * width, links.size * width)
    segments = ([data[start + rank * width :][:width] for rank in range(links.size)] for start in starts)
    open_rounds: deque[tuple[list[Bytes], bool]] = deque()

    def scatter(how_many: int) -> None:
        for parts in islice(segments, how_many):
            links.post(call, dict(enumerate(parts)))
            open_rounds.append((parts, False))

    # Several segments are under way, so that no rank's thread has to wake for the link to stay busy.
    scatter(max(2, _AHEAD_BYTES // (width * len(links.peers))))
    while open_rounds:
        parts, reduced = open_rounds.popleft()
        own = parts[links.rank]
        payloads = _payloads(links.collect(call), {peer: len(parts[peer] if reduced else own) for peer in links.peers})
        if reduced:
            for peer, payload in payloads.items():
                parts[peer][:] = payload
        else:
            fold([own, *payloads.values()], own)
            links.post(call, dict.fromkeys(links.peers, own))
            open_rounds.append((parts, True))
            scatter(1)
    if width >= COPIED_BELOW:
        links.post(call, {})
        links.collect(call)


def _chunk(links: Mesh) -> int:
    return min(wire.LARGEST_PAYLOAD, _ROUND_BYTES // links.size // _ALIGNMENT * _ALIGNMENT)


def _payloads(messages: Mapping[int, Message], lengths: Mapping[int, int]) -> dict[int, Bytes]:
    for peer, (_, payload) in messages.items():
        if len(payload) != lengths[peer]:
            raise wire.malformed(peer, f"it holds {len(payload)} bytes where {lengths[peer]} were due")
    return {peer: payload for peer, (_, payload) in messages.items()}


def _check_total(call: str, sender: int, total: int, expected: Mapping[int, int]) -> None:
    if total != expected.get(sender, 0):
        raise ProtocolError(
            f"In {call}, rank {sender} gave {total} bytes for a tensor of {expected.get(sender, 0)} bytes on this "
            "rank. Give matching shapes on every rank."
        )
