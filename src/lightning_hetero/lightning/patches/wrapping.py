"""These context managers replace an attribute, and restore it on exit."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Turn calls of ``owner.name(...)``, or reads of such a property, into ``wrapper(original, ...)``."""
    original = getattr(owner, name)
    function = original.fget if isinstance(original, property) else original

    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(function, *args, **kwargs)

    vars(call)["__wrapped__"] = function
    call.__module__ = getattr(function, "__module__", None) or __name__
    return replaced(owner, name, original.getter(call) if isinstance(original, property) else call)


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set ``owner.name``. Pass a class or a module, never an instance, so that trainers and models stay picklable."""
    inherited, original = name not in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
