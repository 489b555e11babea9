"""A search of the user's compiled code for the use of an attribute."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from lightning_hetero.base.attributes import is_library, package_of


def mentions(objects: Sequence[object], attribute: str, is_skipped: Callable[[type], bool]) -> bool:
    """Return whether the methods of ``objects``, or the user's code that they refer to, mention ``attribute``.

    A library's function is searched if the user's code names it, but the functions that it calls are not.

    Args:
        is_skipped: Returns whether to leave out one of the objects' classes or base classes.
    """
    classes = [each for holder in objects for each in type(holder).__mro__ if not is_skipped(each)]
    packages = set(map(package_of, classes))
    held = [
        each if isinstance(each, FunctionType) else type(each) for holder in objects for each in vars(holder).values()
    ]
    pending: list[Any] = [*classes, *held]
    seen: set[int] = set()
    while pending:
        if id(each := pending.pop()) in seen or not isinstance(each, type | FunctionType):
            continue
        seen.add(id(each))
        is_own = package_of(each) in packages or not is_library(each)
        if isinstance(each, type):
            pending += map(_function_in, vars(each).values()) if is_own and not is_skipped(each) else ()
            continue
        names = set(_names(each.__code__))
        if attribute in names:
            return True
        pending += [vars(each).get("__wrapped__"), *(map(_function_in, _referents(each, names)) if is_own else ())]
    return False


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
        elif isinstance(constant, str):
            yield constant


def _referents(function: FunctionType, names: set[str]) -> Iterator[Any]:
    """Yield the function's closure, and whatever ``names`` lead to in its globals and the modules among them."""
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            yield cell.cell_contents
    scopes, seen = [function.__globals__], set()
    while scopes:
        scope = scopes.pop()
        for value in (scope[name] for name in names & scope.keys()):
            if isinstance(value, ModuleType) and value not in seen:
                seen.add(value)
                scopes.append(vars(value))
            yield value


def _function_in(value: Any) -> Any:
    if isinstance(value, property | partial):
        return value.fget if isinstance(value, property) else value.func
    return value.__func__ if isinstance(value, staticmethod | classmethod) or inspect.ismethod(value) else value
