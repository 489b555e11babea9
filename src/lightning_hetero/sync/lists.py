"""Keeping borrowed samples out of the lists in which a module collects its steps' outputs."""

from collections.abc import Iterator
from typing import Any


class OutputLists:
    """Takes back what a borrowed step appended to the module's lists, and to the lists in its dicts.

    A rank that has had no real sample yet keeps one step's entries as a placeholder, because
    ``torch.cat(self.outputs)`` fails on an empty list. It is masked as a whole while it does.
    """

    def __init__(self, module: object) -> None:
        self._module = module
        self._lengths: dict[int, int] = {}
        self._borrowed: list[tuple[list[Any], int, list[Any]]] = []

    @property
    def holds_placeholder(self) -> bool:
        return bool(self._borrowed)

    def start_step(self, borrowed: bool) -> None:
        self.take_back()
        if borrowed:
            self._lengths = {id(each): len(each) for each in self._lists()}

    def end_borrowed_step(self, keep: bool) -> None:
        starts = ((each, self._lengths.get(id(each), 0)) for each in self._lists() if self._collects(each))
        self._borrowed = [(each, start, each[start:]) for each, start in starts if len(each) > start]
        if not keep:
            self.take_back()

    def take_back(self) -> None:
        while self._borrowed:
            entries, start, added = self._borrowed.pop()
            # The module may have cleared the list since.
            present = entries[start : start + len(added)]
            if len(present) == len(added) and all(a is b for a, b in zip(present, added, strict=True)):
                del entries[start : start + len(added)]

    def _collects(self, entries: list[Any]) -> bool:
        # A list that the step assigned to an attribute is not a collection of outputs.
        return id(entries) in self._lengths or not any(entries is value for value in vars(self._module).values())

    def _lists(self) -> Iterator[list[Any]]:
        for value in vars(self._module).values():
            inner = value.values() if isinstance(value, dict) else [value]
            yield from (each for each in inner if type(each) is list)
