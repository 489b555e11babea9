"""The frames that clients, agents and the coordinator send each other.

A frame is two lengths, a JSON header and a body of bytes. Neither an agent nor the coordinator unpickles anything.
"""

import json
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

PROTOCOL = 2
WINDOW = 8 << 20
"""The bytes of "data" frames that may be on their way to one client, unacknowledged."""
ACKNOWLEDGE_AFTER = 1 << 20
BULK = 1 << 14
"""A body of more bytes shows that a worker is busy with a call or a checkpoint, and not stuck."""

_LENGTHS, _LENGTH = "<IQ", "<Q"
_LARGEST_HEADER = 16 << 20


class Frame(NamedTuple):
    """One message. A *client* is a rank, a worker or a driver, and is identified by a number."""

    op: str
    """What kind of message this is. If it is for the coordinator, the handler of that name documents its ``fields``."""
    fields: Mapping[str, Any] = {}
    body: bytes = b""
    sender: int = -1
    """The client that sent it, or that it is about. A client's agent fills this in."""
    to: Sequence[int] = ()
    """The clients that it is for. If there are none, it is for the coordinator or an agent."""

    def encode(self) -> bytes:
        header = json.dumps([self.op, self.fields, self.sender, self.to]).encode()
        return b"".join([struct.pack(_LENGTHS, len(header), len(self.body)), header, self.body])

    def reply(self, result: Any = None, body: bytes = b"") -> "Frame":
        """Return the answer to this frame, which is a client's request."""
        return Frame("reply", {"id": self.fields["id"], "result": result}, body, to=[self.sender])


class FrameReader:
    """Turns a stream of bytes into frames."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Frame]:
        """Return the frames that ``data`` completes. Raises ``ValueError`` if the stream is not one of frames."""
        buffer, frames, start = self._buffer, [], struct.calcsize(_LENGTHS)
        buffer += data
        while len(buffer) >= start:
            header, body = struct.unpack_from(_LENGTHS, buffer)
            if header > _LARGEST_HEADER:
                raise ValueError(f"A frame's header cannot have {header} bytes.")
            if len(buffer) < (end := start + header + body):
                break
            match _parse(buffer[start : start + header]):
                case [str(op), dict(fields), int(sender), list(to)]:
                    frames.append(Frame(op, fields, bytes(memoryview(buffer)[start + header : end]), sender, to))
                case _:
                    raise ValueError("A frame's header has the wrong form.")
            del buffer[:end]
        return frames


def _parse(header: bytearray) -> Any:
    try:
        return json.loads(header)
    except RecursionError:
        return None


def join(parts: Iterable[bytes]) -> bytes:
    """Return several values as one body, for `split`."""
    return b"".join(each for part in parts for each in (struct.pack(_LENGTH, len(part)), part))


def split(body: bytes) -> list[bytes]:
    parts, end = [], 0
    while end < len(body):
        start = end + struct.calcsize(_LENGTH)
        end = start + struct.unpack_from(_LENGTH, body, end)[0]
        parts.append(body[start:end])
    return parts
