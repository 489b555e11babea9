"""The objects that a driver and its workers both hold, so that either can refer to one by its index."""

from collections.abc import Sequence
from typing import Any


class SharedObjects:
    """A list of objects whose order is the same on the driver and on each worker."""

    def __init__(self, objects: Sequence[Any] = ()) -> None:
        self.objects = list(objects)
        self._indices = {id(each): index for index, each in enumerate(objects)}

    def key(self, value: Any) -> Any:
        """Return the key that replaces ``value`` in a pickle, or ``None`` if it is not shared."""
        index = self._indices.get(id(value))
        return None if index is None else ("shared", index)

    def alias(self, value: Any, original: Any) -> None:
        """Give ``value`` the key of ``original``, which it replaces on this side."""
        self._indices[id(value)] = self._indices[id(original)]
