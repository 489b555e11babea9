"""Encoding the user's attributes and metrics for a checkpoint that ``torch.load(weights_only=True)`` accepts."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_hetero.base.attributes import Path, find
from lightning_hetero.base.generators import GeneratorState
from lightning_hetero.engine.user_state import FACTORIES

_TAG = "hetero"


class NotStorable(Exception):
    """Raised for a value whose type `encode` does not support."""


def encode(value: Any, device: torch.device) -> Any:
    """Encode ``value``, or raise `NotStorable`. Tensors are not copied, so one in a ``state_dict`` is saved once."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        return value.item()
    if isinstance(value, Tensor):
        return (_TAG, "tensor", value.detach(), value.device == device)
    if kind is GeneratorState:
        return (_TAG, "generator", encode(value.state, device), None)
    if kind is np.ndarray and value.dtype.kind in "biuf":
        return (_TAG, "array", torch.from_numpy(value.copy()), None)
    if kind in (list, tuple, set, deque):
        return (_TAG, kind.__name__, [encode(each, device) for each in value], getattr(value, "maxlen", None))
    if kind in (dict, Counter, defaultdict) and getattr(value, "default_factory", list) in FACTORIES.values():
        items = [[encode(each, device) for each in item] for item in value.items()]
        return (_TAG, kind.__name__, items, value.default_factory.__name__ if kind is defaultdict else None)
    raise NotStorable


def decode(stored: Any, device: torch.device, present: Any = None) -> Any:
    """Invert `encode`. ``present`` is the value being replaced, from which an ``Enum`` member gets its class."""
    if not isinstance(stored, tuple):
        return stored
    _, kind, content, detail = stored
    if kind == "tensor":
        return content.to(device if detail else "cpu", copy=True)
    if kind == "member":
        return type(present).__members__.get(content, present) if isinstance(present, Enum) else present
    if kind == "generator":
        return GeneratorState(decode(content, device))
    if kind == "array":
        return content.cpu().numpy().copy()
    if kind in ("dict", "Counter", "defaultdict"):
        items = {decode(key, device): decode(value, device) for key, value in content}
        return defaultdict(FACTORIES[detail], items) if detail else Counter(items) if kind == "Counter" else items
    entries = [decode(each, device) for each in content]
    return deque(entries, detail) if kind == "deque" else {"list": list, "tuple": tuple, "set": set}[kind](entries)


def names_of(owners: Sequence[Any]) -> list[str]:
    """Name each owner by its class and not by its position, since a resumed run may have other callbacks."""
    kinds = ["model", *(type(each).__name__ for each in owners[1:])]
    return [f"{kind} {kinds[:number].count(kind)}" for number, kind in enumerate(kinds)]


def encode_all(values: dict[Path, Any], names: list[str], device: torch.device) -> tuple[dict[Path, Any], list[Path]]:
    """Return the encoded ``values``, keyed by paths that start with ``names``, and the paths that cannot be stored."""
    stored, skipped = {}, []
    for (owner, *rest), value in values.items():
        try:
            is_member = isinstance(value, Enum)
            stored[names[owner], *rest] = (_TAG, "member", value.name, None) if is_member else encode(value, device)
        except NotStorable:
            skipped.append((names[owner], *rest))
    return stored, skipped


def decode_all(stored: dict[Path, Any], owners: Sequence[Any], device: torch.device) -> dict[Path, Any]:
    names = names_of(owners)
    values = {(names.index(path[0]), *path[1:]): each for path, each in stored.items() if path[0] in names}
    return {path: decode(each, device, find(owners, path)) for path, each in values.items()}
