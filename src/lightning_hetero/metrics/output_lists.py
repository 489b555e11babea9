"""Removal of borrowed samples' outputs from the lists in which the user's code collects its step outputs."""

from collections.abc import Callable, Container, Sequence
from typing import Any

from lightning_hetero.base.tree import MODULE_INTERNALS

_MAX_NESTED_LISTS = 64  # A longer list of lists holds outputs, and not one list for each loader.


class OutputLists:
    """Rolls back what a step on borrowed samples appended to the owners' lists, and to the lists one level down.

    A rank that has had no real sample yet keeps one step's entries as a placeholder, because
    ``torch.cat(self.outputs)`` fails on an empty list. The rank's values are masked as a whole while it keeps them.
    """

    def __init__(self, owners: Callable[[], Sequence[object]]) -> None:
        self._owners = owners
        self.exempt: Callable[[], Container[int]] = set
        """A function that returns the ``id`` of each list whose entries do not come from the samples."""
        self._grown: Callable[[], list[tuple[list[Any], int]]] = list
        self._borrowed: list[tuple[list[Any], int, list[Any]]] = []

    @property
    def holds_placeholder(self) -> bool:
        return bool(self._borrowed)

    def start_step(self, borrowed: bool) -> None:
        """Remove any placeholder, and record the lists' lengths if this step runs ``borrowed`` samples."""
        self.rollback()
        if borrowed:
            self._grown = self._watch()

    def end_borrowed_step(self, keep: bool) -> None:
        """Remove what the step appended, or ``keep`` it as a placeholder until the next `rollback`."""
        grown, self._grown, exempt = self._grown(), list, self.exempt()
        self._borrowed = [(each, start, each[start:]) for each, start in grown if id(each) not in exempt]
        if not keep:
            self.rollback()

    def rollback(self) -> None:
        while self._borrowed:
            entries, start, added = self._borrowed.pop()
            # The owner may have cleared the list since.
            present = entries[start : start + len(added)]
            if len(present) == len(added) and all(a is b for a, b in zip(present, added, strict=True)):
                del entries[start : start + len(added)]

    def savepoint(self) -> Callable[[], None]:
        """Return a function that removes all that has been appended since this call."""
        grown = self._watch()

        def rollback() -> None:
            for entries, start in grown():
                del entries[start:]

        return rollback

    def _watch(self) -> Callable[[], list[tuple[list[Any], int]]]:
        """Return a function that finds the lists that have grown since this call, each with its earlier length."""
        before = [(each, len(each)) for each, _ in self._find_lists()]

        def grown() -> list[tuple[list[Any], int]]:
            # A new list collects outputs only as the value of a dict, such as a defaultdict.
            known = {id(each): start for each, start in before}
            starts = [
                (each, known.get(id(each), 0 if is_dict_value else len(each)))
                for each, is_dict_value in self._find_lists()
            ]
            return [(each, start) for each, start in starts if len(each) > start]

        return grown

    def _find_lists(self) -> list[tuple[list[Any], bool]]:
        found = []
        for owner in self._owners():
            held = getattr(owner, "__dict__", {})
            for name in held.keys() - MODULE_INTERNALS:
                if isinstance(value := held[name], dict):
                    found += [(each, True) for each in value.values() if type(each) is list]
                elif type(value) is list:
                    nested = value if len(value) <= _MAX_NESTED_LISTS else ()
                    found += [(each, False) for each in (value, *nested) if type(each) is list]
        return found
