"""Joining what the ranks have collected in lists and dicts, before one rank's objects go back to the driver."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from lightning_hetero.base import attributes
from lightning_hetero.base.attributes import Path
from lightning_hetero.base.fingerprint import are_close, differing_paths, fingerprint
from lightning_hetero.base.serialization import dumps
from lightning_hetero.comm.channel import Channel
from lightning_hetero.engine.user_state import UserState


class OutputGatherer:
    """Made before a call's first hook. Lists that are equal on all ranks hold figures about the steps, and stay so.

    Args:
        say: Shows a message to the user, once.
    """

    def __init__(self, user_state: UserState, channel: Channel, say: Callable[[str], None]) -> None:
        self._user, self._channel, self._say = user_state, channel, say
        self._before = {path: each.copy() for path, each in self._collections().items()}
        self._numbers = {path: fingerprint(each) for path, each in self._others().items()}
        self._lengths: dict[Path, int] = {}
        self._evaluated: set[Path] = set()
        """The lists that evaluation steps have added to. Each rank has its own batches, even if they look alike."""

    def start_evaluation(self) -> None:
        self._lengths = {path: len(each) for path, each in self._collections().items()}

    def end_evaluation(self) -> None:
        lists = ((path, each) for path, each in self._collections().items() if isinstance(each, list))
        self._evaluated |= {path for path, each in lists if len(each) > self._lengths.get(path, 0)}

    def join(self) -> None:
        """Give every rank the entries of all, in the order of the ranks. Called on all of them, and blocks."""
        found = self._collections()
        added = {path: new for path, each in found.items() if (new := _added(each, self._before.get(path)))}
        others = {
            path: now
            for path, each in self._others().items()
            if not are_close(now := fingerprint(each), self._numbers.get(path))
        }
        own = {path: fingerprint(list(each) if isinstance(each, dict) else each) for path, each in added.items()}
        fingerprints, evaluated, numbers = zip(
            *self._channel.exchange("joining outputs", (own, self._evaluated, others)), strict=True
        )
        paths = differing_paths(fingerprints) | {
            path for each in evaluated for path in each if any(path in one for one in fingerprints)
        }
        sendable = {path: each for path, each in added.items() if path in paths and _can_travel(each)}
        everyone = self._channel.exchange("joining outputs", (sendable, (added.keys() & paths) - sendable.keys()))
        left = {path for _, unsent in everyone for path in unsent}
        for path in sorted(paths - left, key=len):
            self._extend(path, [each.get(path) for each, _ in everyone], added.get(path), path in found)
        left |= {
            path for path in differing_paths(numbers) if not any(path[:length] in paths for length in range(len(path)))
        }
        if names := sorted({".".join(map(str, path[1:])) for path in left}):
            self._say(
                f"the ranks hold different values of {', '.join(names)}, and only rank 0's come back. To count over "
                "all ranks, use a torchmetrics metric."
            )

    def _extend(self, path: Path, parts: Sequence[Any], own: Any, is_here: bool) -> None:
        holder, given = attributes.find(self._user.model_and_callbacks(), path), [each for each in parts if each]
        if isinstance(holder, list):
            # One that has just come with a dict's entry holds nothing but one rank's part.
            holder[len(holder) - len(own or ()) if is_here else 0 :] = [entry for each in given for entry in each]
        elif isinstance(holder, set):
            holder.update(*given)
        elif isinstance(holder, dict):
            holder.update({key: value for each in reversed(given) for key, value in each.items() if key not in holder})
        elif holder is None:
            self._user.set({path: given[0].copy()})
            if attributes.find(self._user.model_and_callbacks(), path) is not None:
                self._extend(path, parts, None, is_here=False)

    def _collections(self) -> dict[Path, Any]:
        return {path: each for path, each in self._walk() if isinstance(each, list | set | dict)}

    def _others(self) -> dict[Path, Any]:
        return {path: each for path, each in self._walk() if attributes.is_atom(each) or hasattr(each, "shape")}

    def _walk(self) -> list[tuple[Path, Any]]:
        """The plain attributes, without what lists hold."""
        owners, found = self._user.model_and_callbacks(), []
        inside: Path = ()
        skipped = set(map(id, chain(owners[0].parameters(), owners[0].buffers())))
        for path, value, _ in attributes.walk(owners):
            if not (
                (inside and path[: len(inside)] == inside)
                or id(value) in skipped
                or self._user.objects.is_framework_attribute(path[1])
            ):
                inside = path if isinstance(value, list | tuple) else inside
                found.append((path, value))
        return found


def _added(now: Any, before: Any) -> Any:
    if type(before) is not type(now):
        return now.copy()
    if isinstance(now, list):
        kept = next(
            (index for index, pair in enumerate(zip(now, before, strict=False)) if pair[0] is not pair[1]), None
        )
        return now[min(len(now), len(before)) if kept is None else kept :]
    return now - before if isinstance(now, set) else {key: each for key, each in now.items() if key not in before}


def _can_travel(value: Any) -> bool:
    try:
        dumps(value)
    except Exception:
        return False
    return True
