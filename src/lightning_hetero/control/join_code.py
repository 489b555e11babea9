"""The code that `hetero launch --share` prints: the run's secret, its port and the addresses to try.

It is base32 of the secret, the port, each host and a checksum. A host is an IP address or a name, after a byte that
says which.
"""

import base64
import binascii
import ipaddress
import zlib
from contextlib import suppress
from typing import NamedTuple

SECRET_SIZE = 16
_IPV4, _IPV6 = 254, 255  # Any other byte is the length of a name, which is at most 253.
_SIZES = {_IPV4: 4, _IPV6: 16}
_CHECKSUM_SIZE = 4
_DAMAGED = "The code is incomplete or mistyped. Copy the whole line that `hetero launch --share` has printed."


class JoinCode(NamedTuple):
    secret: bytes
    port: int
    hosts: tuple[str, ...]

    def encode(self) -> str:
        data = self.secret + self.port.to_bytes(2) + b"".join(map(_encode_host, self.hosts))
        return base64.b32encode(data + _checksum(data)).decode().rstrip("=").lower()

    @classmethod
    def decode(cls, text: str) -> "JoinCode":
        """Read a code in any case, ignoring white space. Raises ``ValueError`` if it is damaged."""
        letters = "".join(text.split()).encode("ascii", "replace")
        try:
            whole = base64.b32decode(letters + b"=" * (-len(letters) % 8), casefold=True, map01="l")
        except binascii.Error:
            raise ValueError(_DAMAGED) from None
        data, start = whole[:-_CHECKSUM_SIZE], SECRET_SIZE + 2
        if len(data) < start or _checksum(data) != whole[-_CHECKSUM_SIZE:]:
            raise ValueError(_DAMAGED)
        hosts = []
        while start < len(data):
            kind = data[start]
            host = data[start + 1 : (start := start + 1 + _SIZES.get(kind, kind))]
            if start > len(data) or not (kind in _SIZES or host.isascii()):
                raise ValueError(_DAMAGED)
            hosts.append(str(ipaddress.ip_address(host)) if kind in _SIZES else host.decode())
        return cls(data[:SECRET_SIZE], int.from_bytes(data[SECRET_SIZE : SECRET_SIZE + 2]), tuple(hosts))


def _encode_host(host: str) -> bytes:
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return bytes([_IPV4 if address.version == 4 else _IPV6]) + address.packed
    name = host.encode("idna")
    return bytes([len(name)]) + name


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_SIZE)
