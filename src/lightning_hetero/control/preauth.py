"""The first bytes on a connection to the coordinator's port, which show that the caller holds the run's secret.

They are a SOCKS5 request whose "host name" is signed, because ZeroMQ can send that by itself. A rank's link
therefore goes through the relay with no other process in between. Every message has a fixed size.

That *name* is a purpose, the protocol's number, a *ticket* and an HMAC. The ticket is a nonce, which the two ends of a
relayed link share.
"""

import hmac
import secrets
from enum import StrEnum

from lightning_hetero.control.wire import PROTOCOL

GREETING, GREETING_REPLY = b"\x05\x01\x00", b"\x05\x00"
TICKET_LENGTH = 32
"""A ticket is this many hexadecimal digits."""
_SIGNED_LENGTH = 3 + TICKET_LENGTH
_NAME_LENGTH = _SIGNED_LENGTH + 32
REQUEST_START = b"\x05\x01\x00\x03" + bytes([_NAME_LENGTH])
REQUEST_SIZE = len(REQUEST_START) + _NAME_LENGTH + 2
ANSWER_SIZE = len(GREETING_REPLY) + 10
"""The size of both of the coordinator's replies."""
_ADMITTED, _NOT_ALLOWED, _NOT_SUPPORTED = 0, 2, 7  # These are SOCKS5's own codes.
REFUSAL = bytes([5, _NOT_ALLOWED, 0, 1]) + bytes(6)


class Purpose(StrEnum):
    PROBE = "p"
    AGENT = "a"
    RELAY_LOWER = "l"
    RELAY_HIGHER = "h"
    """The relay joins the two connections, of the lower and the higher rank, that have the same ticket."""


class WrongSecret(ValueError):
    """The coordinator has a different secret."""


class ProtocolMismatch(ValueError):
    """The coordinator has this secret, but another release of this package."""


def signed_name(key: str, purpose: Purpose, ticket: str = "") -> str:
    """Return the name to ask for. The coordinator admits each name once, so the default ticket is random."""
    text = f"{purpose}{PROTOCOL:02x}{ticket or secrets.token_hex(TICKET_LENGTH // 2)}"
    return text + _sign(key, text.encode()).decode()


def request(name: str) -> bytes:
    return GREETING + REQUEST_START + name.encode() + b"\x00\x01"


def verified_name(key: str, received: bytes) -> str | None:
    """Return the name in a request of `REQUEST_SIZE` bytes, if its signature is right. Nothing is parsed before."""
    name = received[len(REQUEST_START) : -2]
    is_genuine = hmac.compare_digest(_sign(key, name[:_SIGNED_LENGTH]), name[_SIGNED_LENGTH:])
    return name.decode("ascii", "replace") if is_genuine else None


def purpose_of(name: str) -> Purpose | None:
    """Return the connection's purpose, or ``None`` if the caller speaks another protocol."""
    return next((each for each in Purpose if name.startswith(f"{each}{PROTOCOL:02x}")), None)


def ticket_of(name: str) -> str:
    return name[_SIGNED_LENGTH - TICKET_LENGTH : _SIGNED_LENGTH]


def reply(key: str, name: str) -> bytes:
    """Return the reply to a verified ``name``. In place of an address, it has the protocol and a proof of the key."""
    return bytes([5, _ADMITTED if purpose_of(name) else _NOT_SUPPORTED, 0, 1, PROTOCOL]) + _proof(key, name)


def check_answer(key: str, name: str, answer: bytes) -> None:
    """Raise `WrongSecret`, `ProtocolMismatch` or ``ConnectionError`` unless ``answer`` admits the caller."""
    given = answer.removeprefix(GREETING_REPLY)
    if given == REFUSAL:
        raise WrongSecret
    if len(answer) != ANSWER_SIZE or not hmac.compare_digest(given[5:], _proof(key, name)):
        raise ConnectionError("no coordinator of this release of lightning-hetero answers there")
    if given[1] != _ADMITTED:
        raise ProtocolMismatch(
            f"The coordinator speaks protocol {given[4]}, and this machine protocol {PROTOCOL}. Install the same "
            "release of lightning-hetero on both."
        )


def _sign(key: str, text: bytes) -> bytes:
    return hmac.digest(key.encode(), text, "sha256")[:16].hex().encode()


def _proof(key: str, name: str) -> bytes:
    return hmac.digest(key.encode(), f"reply {name}".encode(), "sha256")[:5]
