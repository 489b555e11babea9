"""Gathers what the ranks have collected in lists, sets and dicts, before one rank's objects go to the driver."""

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
    """Gathers the entries that each rank adds during a call. Create it before the call's first hook.

    A list that is equal on all ranks is taken to hold figures about the steps, and is left as it is.

    Args:
        say: Shows a message to the user, once.
    """

    def __init__(self, user_state: UserState, channel: Channel, say: Callable[[str], None]) -> None:
        self._user, self._channel, self._say = user_state, channel, say
        self._before = {path: each.copy() for path, each in self._collections().items()}
        self._numbers = {path: fingerprint(each) for path, each in self._scalars_and_arrays().items()}
        self._lengths: dict[Path, int] = {}
        self._evaluated: set[Path] = set()
        """The lists that evaluation steps have added to. Each rank has its own batches, even if they look alike."""

    def start_evaluation(self) -> None:
        self._lengths = {path: len(each) for path, each in self._collections().items()}

    def end_evaluation(self) -> None:
        lists = ((path, each) for path, each in self._collections().items() if isinstance(each, list))
        self._evaluated |= {path for path, each in lists if len(each) > self._lengths.get(path, 0)}

    def join(self) -> None:
        """Give every rank the entries of all, in rank order. Every rank must call it, and it waits for all of them."""
        found = self._collections()
        added = {path: new for path, each in found.items() if (new := _added(each, self._before.get(path)))}
        others = {
            path: now
            for path, each in self._scalars_and_arrays().items()
            if not are_close(now := fingerprint(each), self._numbers.get(path))
        }
        own = {path: fingerprint(list(each) if isinstance(each, dict) else each) for path, each in added.items()}
        fingerprints, evaluated, numbers = zip(
            *self._channel.exchange("joining outputs", (own, self._evaluated, others)), strict=True
        )
        paths = differing_paths(fingerprints) | {
            path for each in evaluated for path in each if any(path in one for one in fingerprints)
        }
        sendable = {path: each for path, each in added.items() if path in paths and _is_picklable(each)}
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
        """Merge the ranks' ``parts`` into the collection at ``path``, creating it if this rank has none."""
        holder, given = attributes.find(self._user.model_and_callbacks(), path), [each for each in parts if each]
        if isinstance(holder, list):
            # A list that has just arrived inside a dict's entry holds only one rank's part, so all of it is replaced.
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

    def _scalars_and_arrays(self) -> dict[Path, Any]:
        return {path: each for path, each in self._walk() if attributes.is_atom(each) or hasattr(each, "shape")}

    def _walk(self) -> list[tuple[Path, Any]]:
        """Return the user's attributes by path, without parameters, buffers and the items of lists and tuples."""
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
    """Return the entries of the collection ``now`` that are new since ``before``."""
    if type(before) is not type(now):
        return now.copy()
    if isinstance(now, list):
        kept = next(
            (index for index, pair in enumerate(zip(now, before, strict=False)) if pair[0] is not pair[1]), None
        )
        return now[min(len(now), len(before)) if kept is None else kept :]
    return now - before if isinstance(now, set) else {key: each for key, each in now.items() if key not in before}


def _is_picklable(value: Any) -> bool:
    try:
        dumps(value)
    except Exception:
        return False
    return True
