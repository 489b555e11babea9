"""A search of the user's compiled code for the names that it uses."""

import dis
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from lightning_hetero.base.attributes import is_library, is_library_module, package_of, walk


class Variable(NamedTuple):
    """A place that holds a value: an entry of a dict, or else an attribute."""

    holder: Any
    name: str
    is_of_library: bool = False

    def get(self) -> Any:
        """Return the value, or ``None`` if there is none yet."""
        with suppress(KeyError, ValueError):
            return self.holder[self.name] if isinstance(self.holder, dict) else getattr(self.holder, self.name)
        return None

    def set(self, value: Any) -> None:
        if isinstance(self.holder, dict):
            self.holder[self.name] = value
        else:
            setattr(self.holder, self.name, value)


class CodeUse(NamedTuple):
    """What some code refers to."""

    names: set[str]
    """The names of attributes and globals, and the constant strings."""
    variables: dict[str, Variable]
    """The globals, closure variables and class attributes that the user's own functions name, by qualified name."""


def search(
    objects: Sequence[object], is_skipped: Callable[[type], bool], methods: Collection[str] | None = None
) -> CodeUse:
    """Search the methods of ``objects``, and the user's code that they refer to.

    A library's function is searched if the user's code names it, but the functions that it calls are not.

    Args:
        is_skipped: Returns whether to leave out one of the objects' classes or base classes.
        methods: The methods to start from. Another method is then searched only if searched code has its name.
    """
    classes = [each for holder in objects for each in type(holder).__mro__ if not is_skipped(each)]
    packages = set(map(package_of, classes))
    held = [(name, each) for holder in objects for name, each in vars(holder).items()]
    members = [(name, each) for name, each in held if isinstance(each, FunctionType)]
    pending: list[Any] = [*classes, *dict.fromkeys(type(each) for _, each, _ in walk(objects))]
    found, seen, own_classes = CodeUse(set(), {}), set[int](), list[type]()
    while pending or (pending := _take_named(members, None if methods is None else found.names.union(methods))):
        if id(each := pending.pop()) in seen or not isinstance(each, type | FunctionType):
            continue
        seen.add(id(each))
        is_own = package_of(each) in packages or not is_library(each)
        if isinstance(each, type):
            if is_own and not is_skipped(each):
                own_classes.append(each)
                members += vars(each).items()
            continue
        found.names.update(names := set(_names(each.__code__)))
        variables = dict(_variables(each, names, packages)) if is_own else {}
        for name, variable in variables.items():
            # The closures of one factory have the same names.
            while found.variables.setdefault(name, variable).holder is not variable.holder:
                name += "'"
        values = [variable.get() for variable in variables.values()]
        pending += [vars(each).get("__wrapped__"), *map(_function_in, values), *map(type, values)]
    for kind in own_classes:
        names = {name for name in found.names & vars(kind).keys() if not name.startswith("__")}
        data = sorted(name for name in names if not hasattr(type(vars(kind)[name]), "__get__"))
        found.variables.update({f"{kind.__qualname__}.{name}": Variable(kind, name) for name in data})
    return found


def _take_named(members: list[tuple[str, Any]], names: set[str] | None) -> list[Any]:
    """Remove and return the functions of the ``members`` that have one of ``names``, or with ``None`` of all."""
    taken = [_function_in(each) for name, each in members if names is None or name in names]
    members[:] = [(name, each) for name, each in members if names is not None and name not in names]
    return taken


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
        elif isinstance(constant, str):
            yield constant


def _variables(function: FunctionType, names: set[str], packages: set[str]) -> Iterator[tuple[str, Variable]]:
    """Yield the function's closure, and whatever ``names`` lead to in its globals and the modules among them."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield f"{function.__qualname__}.{name}", Variable(cell, "cell_contents")
    if dis.opmap["STORE_GLOBAL"] in function.__code__.co_code[::2]:
        for name in (each.argval for each in dis.get_instructions(function) if each.opname == "STORE_GLOBAL"):
            yield f"{function.__globals__.get('__name__')}.{name}", Variable(function.__globals__, name)
    scopes, seen = [function.__globals__], set()
    while scopes:
        scope = scopes.pop()
        for name in sorted(names & scope.keys()):
            if isinstance(value := scope[name], ModuleType) and value not in seen:
                seen.add(value)
                scopes.append(vars(value))
            module = str(scope.get("__name__"))
            yield (
                f"{module}.{name}",
                Variable(scope, name, is_library_module(module) and module.partition(".")[0] not in packages),
            )


def _function_in(value: Any) -> Any:
    if isinstance(value, property | partial):
        return value.fget if isinstance(value, property) else value.func
    return value.__func__ if isinstance(value, staticmethod | classmethod) or inspect.ismethod(value) else value
