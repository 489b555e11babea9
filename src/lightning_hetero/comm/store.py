"""The coordinator's key-value store, as a ``torch.distributed.Store``."""

from concurrent.futures import CancelledError
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from lightning_hetero.base.errors import PeerTimeout
from lightning_hetero.base.timeouts import timeouts
from lightning_hetero.comm.abort import GroupAborter
from lightning_hetero.comm.errors import PeerLost
from lightning_hetero.control.client import ControlClient
from lightning_hetero.control.wire import Frame, join, split


class CoordinatorStore(dist.Store):
    """Unlike torch's own store, it admits no stranger, outlives any rank, and stops waiting when groups are aborted.

    torch does not keep it alive, so its owner must, for as long as any group uses it.
    """

    def __init__(self, client: ControlClient, aborter: GroupAborter) -> None:
        super().__init__()
        self._client, self._aborter = client, aborter
        self.set_timeout(timedelta(seconds=timeouts().start_up))

    def set(self, key: str, value: str | bytes) -> None:
        self._client.send(Frame("set", {"key": key}, _as_bytes(value)))

    def get(self, key: str) -> bytes:
        return self.multi_get([key])[0]

    def multi_get(self, keys: list[str]) -> list[bytes]:
        return split(self._request("get", keys=keys).body)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._request("get", timeout=timeout, keys=keys)

    def check(self, keys: list[str]) -> bool:
        return all(self._request("check", keys=keys).fields["result"])

    def add(self, key: str, value: int) -> int:
        return int(self._request("add", key=key, amount=value).fields["result"])

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        return self._request("compare_set", join(map(_as_bytes, (expected_value, desired_value))), key=key).body

    def delete_key(self, key: str) -> bool:
        return bool(self._request("delete", key=key).fields["result"])

    def num_keys(self) -> int:
        return int(self._request("count").fields["result"])

    deleteKey, getNumKeys = delete_key, num_keys  # The names under which torch's C++ looks for them.

    def clone(self) -> "CoordinatorStore":
        return self

    def _request(self, op: str, body: bytes = b"", timeout: timedelta | None = None, **fields: Any) -> Frame:
        seconds = (timeout or self.timeout).total_seconds()  # type: ignore[attr-defined]
        # Gloo gives the store its own short timeout, which is not meant for a rank that is only late.
        seconds = max(seconds, timeouts().gloo_connect) if self._aborter.is_connecting else seconds
        try:
            return self._client.request(Frame(op, fields, body), seconds, self._aborter.aborted)
        except (CancelledError, ConnectionError):
            raise PeerLost("A rank was lost while the group was forming.") from None
        except TimeoutError:
            raise PeerTimeout(f"waited more than {seconds:.0f} s for the other ranks to join a group") from None


def _as_bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value
