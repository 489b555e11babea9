"""The outer optimizer of local steps, which turns the ranks' mean change into the next shared weights.

A parameter's *anchor* is its value after the latest outer step, and is the same on all ranks. A rank's *change* is its
own weights minus the anchor, which DiLoCo negates and calls the outer gradient.
Both the anchor and the momentum are kept in host memory, in float32 or wider.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_hetero.balance.rounds import FRAGMENTS
from lightning_hetero.parallel.sharding.state import Rows, all_rows, rows_of

DECAY, GAIN = 0.8, 0.14
"""An update is the mean change plus `GAIN` times the momentum, which decays by `DECAY` in each round.

This is quasi-hyperbolic momentum (Ma and Yarats, 2019). Nesterov's has both numbers equal, so it either forgets at once
or amplifies the noise of a single round. docs/performance.md has the measurements."""

OuterState = dict[str, dict[str, Tensor]]
"""Under "change" and "momentum", a tensor for each parameter's name."""


class Part(NamedTuple):
    """The rows of one parameter that belong to one fragment."""

    name: str
    parameter: Tensor
    rows: Rows
    fragment: int

    @property
    def weights(self) -> Tensor:
        return rows_of(self.parameter.data, self.rows)


def split_into_fragments(names: Mapping[Tensor, str]) -> list[Part]:
    """Divide the parameters, in order, into fragments of about equal size."""
    total, before, parts = sum(each.numel() for each in names), 0, []
    for parameter, name in names.items():
        if not (size := parameter.numel()):
            continue
        rows = all_rows(parameter)[1]
        ends = [round((total * (number + 1) / FRAGMENTS - before) * rows / size) for number in range(FRAGMENTS)]
        edges = [0, *(min(max(each, 0), rows) for each in ends)]
        parts += [
            Part(name, parameter, (edges[n], edges[n + 1]), n) for n in range(FRAGMENTS) if edges[n] < edges[n + 1]
        ]
        before += size
    return parts


class OuterOptimizer:
    """Holds the anchors and the momentum. It does not communicate.

    While all ranks have the same weights, it stores their change in place of the anchor. An edit by a hook, or a
    loaded checkpoint, then moves the anchor too, so momentum is not applied to it.
    """

    def __init__(self) -> None:
        self._anchors: dict[str, Tensor] = {}
        self._changes: dict[str, Tensor] = {}
        self._momentum: dict[str, Tensor] = {}
        self._parameters: dict[str, Tensor] = {}

    def anchor(self, names: Mapping[Tensor, str]) -> None:
        """Start to measure the changes of these parameters. Any other loses its state."""
        self._parameters = {name: each for each, name in names.items()}
        saved, self._momentum = self._momentum, {}
        for name, parameter in self._parameters.items():
            anchor = self._anchors[name] = _on_host(parameter.data)
            change, momentum = self._changes.pop(name, None), saved.pop(name, None)
            if change is not None and momentum is not None and change.shape == anchor.shape:
                anchor -= change
                self._momentum[name] = momentum.to("cpu", anchor.dtype, copy=True)
            else:
                self._momentum[name] = torch.zeros_like(anchor)
        self._changes = {}

    def release(self) -> None:
        """Note that all ranks now hold the same weights."""
        for name, parameter in self._parameters.items():
            self._changes[name] = _on_host(parameter.data).sub_(self._anchors.pop(name))
        self._parameters = {}

    def change(self, part: Part) -> Tensor:
        return _on_host(part.weights).sub_(rows_of(self._anchors[part.name], part.rows))

    def step(self, part: Part, mean: Tensor, own: Tensor, accelerates: bool) -> None:
        """Move the anchor by the ranks' ``mean`` change, and keep this rank's steps since it sent its ``own``."""
        momentum, update = rows_of(self._momentum[part.name], part.rows), mean
        if accelerates:
            # A fused multiply-add would round differently on different processors.
            update = (momentum.mul_(DECAY).add_(mean) * GAIN).add_(mean)
        else:
            momentum.zero_()
        rows_of(self._anchors[part.name], part.rows).add_(update)
        weights = part.weights
        weights.add_((update - own).to(weights.device, weights.dtype))

    def adopt(self, part: Part, mean: Tensor) -> None:
        """Set the weights to the ranks' average, without an outer step."""
        part.weights.copy_(rows_of(self._anchors[part.name], part.rows) + mean)

    def state_dict(self) -> OuterState:
        """Return the state, in tensors that later steps leave alone. All ranks must hold the same weights."""
        if not self._parameters:
            return {"change": dict(self._changes), "momentum": dict(self._momentum)}
        return {
            "change": {name: _on_host(each.data).sub_(self._anchors[name]) for name, each in self._parameters.items()},
            "momentum": {name: each.clone() for name, each in self._momentum.items()},
        }

    def load_state_dict(self, state: OuterState) -> None:
        self._anchors, self._parameters = {}, {}
        self._changes = {name: each.cpu() for name, each in state["change"].items()}
        self._momentum = dict(state["momentum"])


def flatten(tensors: Iterable[Tensor]) -> Tensor:
    """Return the real numbers of ``tensors`` as one flat tensor of the widest dtype among them."""
    return torch.cat([(torch.view_as_real(each) if each.is_complex() else each).reshape(-1) for each in tensors])


def unflatten(flat: Tensor, like: Iterable[Tensor]) -> list[Tensor]:
    shapes = list(like)
    pieces = flat.split([each.numel() * (1 + each.is_complex()) for each in shapes])
    return [
        (torch.complex(piece[::2], piece[1::2]) if each.is_complex() else piece).view(each.shape).to(each.dtype)
        for piece, each in zip(pieces, shapes, strict=True)
    ]


def _on_host(weights: Tensor) -> Tensor:
    return weights.to("cpu", torch.promote_types(weights.dtype, torch.float32), copy=True)
