"""Replacing attributes for the length of a run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Make calls of ``owner.name(...)`` into ``wrapper(original, ...)``.

    ``owner`` is a class or a module, never an instance, so that trainers and models stay picklable.
    """
    original = getattr(owner, name)
    inherited = name not in vars(owner)

    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, call)
    try:
        yield
    finally:
        if inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
