"""Collectives on bytes, built from a `Mesh`'s rounds. All ranks call each one, and it blocks for the others' data."""

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice

import numpy as np

from lightning_hetero.comm.bridge import wire
from lightning_hetero.comm.bridge.arithmetic import Reducer
from lightning_hetero.comm.bridge.mesh import COPIED_BELOW, Bytes, Mesh, Message
from lightning_hetero.comm.errors import ProtocolError

_ROUND_BYTES = 8 << 20  # A rank receives at most this much in a round.
_AHEAD_BYTES = 8 << 20  # This much is sent ahead of what has been reduced. As much again is on its way back.
_ALIGNMENT = 16  # This is the size of the widest dtype.


def all_reduce(mesh: Mesh, call: str, data: Bytes, reducer: Reducer) -> None:
    """Reduce ``data`` in place, to the same bits on every rank."""
    if len(data) < min(COPIED_BELOW, _chunk_bytes(mesh)):
        # Small data takes one round, in which every rank reduces all of it in the same order.
        mesh.post(call, dict.fromkeys(mesh.peers, data))
        parts = _payloads(mesh.collect(call), dict.fromkeys(mesh.peers, len(data))) | {mesh.rank: data.copy()}
        reducer([parts[rank] for rank in range(mesh.size)], data)
    elif mesh.peers:
        _all_reduce_in_segments(mesh, call, data, reducer)


def all_to_all(mesh: Mesh, call: str, outgoing: Mapping[int, Bytes], incoming: Mapping[int, Bytes]) -> None:
    """Send ``outgoing[rank]`` to each rank, and fill ``incoming[rank]`` from each."""
    for part, payloads in _rounds(mesh, call, outgoing, {rank: len(each) for rank, each in incoming.items()}):
        for rank, target in incoming.items():
            target[part] = payloads[rank]


def reduce_scatter(
    mesh: Mesh, call: str, outgoing: Mapping[int, Bytes], output: Bytes | None, reducer: Reducer
) -> None:
    """Send ``outgoing[rank]`` to each rank, and reduce what all send to this one into ``output``."""
    expected = {} if output is None else dict.fromkeys(range(mesh.size), len(output))
    for part, payloads in _rounds(mesh, call, outgoing, expected):
        if output is not None:
            reducer([payloads[rank] for rank in (mesh.rank, *mesh.peers)], output[part])


def share(mesh: Mesh, call: str, data: bytes) -> list[bytes]:
    """Return every rank's ``data``, which may differ in length."""
    own = np.frombuffer(data, np.uint8)
    rounds = [payloads for _, payloads in _rounds(mesh, call, dict.fromkeys(range(mesh.size), own), None)]
    return [b"".join(payloads[rank].data for payloads in rounds) for rank in range(mesh.size)]


def _rounds(
    mesh: Mesh, call: str, outgoing: Mapping[int, Bytes], expected: Mapping[int, int] | None
) -> Iterator[tuple[slice, dict[int, Bytes]]]:
    """Run the rounds of one collective, and yield each round's byte range with what every rank sent for that range."""
    chunk, start, more = _chunk_bytes(mesh), 0, True
    totals = {rank: len(each) for rank, each in outgoing.items()}
    longest = max(totals.values(), default=0)
    if expected is not None:
        _check_total(call, mesh.rank, totals.get(mesh.rank, 0), expected)
    while more:
        part = slice(start, start := start + chunk)
        sent = {rank: each[part] for rank, each in outgoing.items()}
        # After a payload that was not copied, one more round shows that it has arrived.
        more = longest - part.start >= min(COPIED_BELOW, chunk + 1)
        mesh.post(call, sent, totals, more)
        messages = mesh.collect(call)
        lengths = {}
        for peer, (header, _) in messages.items():
            if expected is not None:
                _check_total(call, peer, header.total, expected)
            lengths[peer] = max(0, min(chunk, header.total - part.start))
            more |= header.kind is wire.MessageKind.MORE
        if not more and (short := [peer for peer, each in messages.items() if each.header.total > start]):
            raise wire.malformed(short[0], "it ends before the length that it states")
        yield part, sent | _payloads(messages, lengths)


def _all_reduce_in_segments(mesh: Mesh, call: str, data: Bytes, reducer: Reducer) -> None:
    """Reduce-scatter and then all-gather each segment of ``data``, so that each rank sends less than twice its size."""
    count = -(-len(data) // (mesh.size * _chunk_bytes(mesh)))
    width = -(-len(data) // (mesh.size * count * _ALIGNMENT)) * _ALIGNMENT
    starts = range(0, count * mesh.size * width, mesh.size * width)
    segments = ([data[start + rank * width :][:width] for rank in range(mesh.size)] for start in starts)
    open_rounds: deque[tuple[list[Bytes], bool]] = deque()

    def scatter(how_many: int) -> None:
        for parts in islice(segments, how_many):
            mesh.post(call, dict(enumerate(parts)))
            open_rounds.append((parts, False))

    # Several segments are in flight, so that no rank's thread has to wake for the link to stay busy.
    scatter(max(2, _AHEAD_BYTES // (width * len(mesh.peers))))
    while open_rounds:
        parts, reduced = open_rounds.popleft()
        own = parts[mesh.rank]
        payloads = _payloads(mesh.collect(call), {peer: len(parts[peer] if reduced else own) for peer in mesh.peers})
        if reduced:
            for peer, payload in payloads.items():
                parts[peer][:] = payload
        else:
            reducer([own, *payloads.values()], own)
            mesh.post(call, dict.fromkeys(mesh.peers, own))
            open_rounds.append((parts, True))
            scatter(1)
    if width >= COPIED_BELOW:
        mesh.post(call, {})
        mesh.collect(call)


def _chunk_bytes(mesh: Mesh) -> int:
    return min(wire.LARGEST_PAYLOAD, _ROUND_BYTES // mesh.size // _ALIGNMENT * _ALIGNMENT)


def _payloads(messages: Mapping[int, Message], lengths: Mapping[int, int]) -> dict[int, Bytes]:
    """Return the payload of each message, and raise if one does not have the expected length."""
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
