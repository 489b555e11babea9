"""Traversal of nested objects. torch's pytree enters neither plain objects nor most subclasses of its containers."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

COLLECTIONS = (list, tuple, set, deque)
MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
_LARGEST_SORTED_SET = 1000


def children(value: Any) -> dict[Any, Any]:
    """Return what ``value`` holds: a mapping's items, a collection's by position, or an object's attributes."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, set) and len(value) <= _LARGEST_SORTED_SET:
        return dict(enumerate(sorted(value, key=repr)))
    return dict(enumerate(value)) if isinstance(value, COLLECTIONS) else attributes_of(value)


def attributes_of(value: Any) -> dict[str, Any]:
    """Return an object's attributes. A module's include its submodules, buffers and parameters."""
    own = {name: each for name, each in getattr(value, "__dict__", {}).items() if name not in MODULE_INTERNALS}
    if isinstance(value, nn.Module):
        return own | value._modules | value._buffers | value._parameters
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    return own | {name: getattr(value, name, None) for name in slots if not name.startswith("__")}


def labelled_children(value: Any) -> list[tuple[str, Any]]:
    """Return the `children`, each with the Python text that reaches it, such as ``[0]`` or ``.weight``."""
    form = "[{!r}]" if isinstance(value, (Mapping, *COLLECTIONS)) else ".{}"
    return [(form.format(key), each) for key, each in children(value).items()]


def leaves(value: Any, is_node: Callable[[Any], bool], depth: int = -1) -> Iterator[Any]:
    """Yield what ``value`` holds, entering at most ``depth`` levels of the objects that ``is_node`` accepts."""
    if depth and is_node(value):
        # A long list is not copied, since callers often stop early.
        for each in value if isinstance(value, list | tuple | deque) else children(value).values():
            yield from leaves(each, is_node, depth - 1)
    else:
        yield value
