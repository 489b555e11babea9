"""The bridge's wire format. A message is two ZeroMQ frames: a header, and raw little-endian elements."""

import struct
from enum import IntEnum
from typing import NamedTuple

from lightning_hetero.comm.errors import ProtocolError

VERSION = 1
LARGEST_PAYLOAD = 1 << 20
"""Larger tensors travel in pieces of this size, which bounds the memory that messages in flight take."""

_MAGIC = b"HTRO"
_FIXED = struct.Struct("<4sHBQQ")
_LONGEST_TEXT = 4096


class MessageKind(IntEnum):
    LAST = 0
    MORE = 1
    """The sender has more of this collective to send, to some rank."""
    FAILURE = 2


class Header(NamedTuple):
    kind: MessageKind
    round: int
    total: int
    """This is the number of bytes that the sender has for the receiver in this collective."""
    text: str
    """This describes the collective and its arguments, or the cause of a failure."""

    def encode(self) -> bytes:
        return _FIXED.pack(_MAGIC, VERSION, self.kind, self.round, self.total) + self.text.encode()[:_LONGEST_TEXT]


def decode(data: bytes, sender: int) -> Header:
    if not _FIXED.size <= len(data) <= _FIXED.size + _LONGEST_TEXT or not data.startswith(_MAGIC):
        raise malformed(sender, "it has no valid header")
    _, version, kind, number, total = _FIXED.unpack_from(data)
    check_version(version, sender)
    if kind > max(MessageKind):
        raise malformed(sender, f"its kind is {kind}")
    return Header(MessageKind(kind), number, total, data[_FIXED.size :].decode(errors="replace"))


def check_version(version: object, sender: int) -> None:
    if version != VERSION:
        raise ProtocolError(
            f"rank {sender} speaks version {version!r} of the bridge's protocol, and this rank version {VERSION}. "
            "Install the same release of lightning-hetero on every machine."
        )


def malformed(sender: int, why: str) -> ProtocolError:
    return ProtocolError(f"rank {sender} sent a malformed frame: {why}.")
