"""The objects that a driver and its workers both hold, so that either can refer to one by its index."""

from collections.abc import Sequence
from typing import Any


class SharedObjects:
    """The same list on both sides."""

    def __init__(self, objects: Sequence[Any] = ()) -> None:
        self.objects = list(objects)
        self._places = {id(each): place for place, each in enumerate(objects)}

    def key(self, value: Any) -> Any:
        place = self._places.get(id(value))
        return None if place is None else ("anchor", place)

    def stand_in(self, value: Any, original: Any) -> None:
        self._places[id(value)] = self._places[id(original)]
