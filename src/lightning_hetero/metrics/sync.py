"""torchmetrics across ranks that hold unequal amounts, or nothing but borrowed samples."""

import math
import re
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics import MeanMetric, Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum
from torchmetrics.utilities.distributed import gather_all_tensors
from typing_extensions import override

from lightning_hetero.base import attributes
from lightning_hetero.base.state import Rollback, Scope, Stateful
from lightning_hetero.comm.channel import Channel

State = dict[str, Any]

_CUMULATIVE = (dim_zero_sum, dim_zero_max, dim_zero_min, dim_zero_cat)
_PARTS = "_states_by_rank"


class MetricSync(Stateful):
    """Applies to every metric in the process, wherever the user keeps it.

    Args:
        fraction: Gives the part of the global batch that this rank is working on, or ``None`` outside a step.
        find: Gives the metrics of the model and the callbacks, by name.
    """

    def __init__(
        self, channel: Channel, fraction: Callable[[], float | None], find: Callable[[], dict[str, Metric]]
    ) -> None:
        self._channel, self._fraction, self.find = channel, fraction, find
        self._forwarding: set[int] = set()
        self._batch_states: list[dict[int, State]] = [{}]
        """For each micro-batch of the step."""
        self._unmasked: dict[int, tuple[Metric, State, int]] = {}
        self._masked = False
        self._saved: dict[Scope, dict[int, tuple[Metric, State]]] = {}
        """For each savepoint, how the metrics were before they first changed."""
        self._begun: WeakValueDictionary[int, Metric] = WeakValueDictionary()
        self._partial: WeakValueDictionary[int, Metric] = WeakValueDictionary()
        """Of the metrics that have been updated since their reset, those that lack a lost rank's samples."""
        self.on_partial: Callable[[Metric], None] = lambda _: None
        """Called as one of those is computed."""
        self.on_mean: Callable[[MeanMetric, Any, float], None] = lambda *_: None
        """Given a `MeanMetric`, the single number that a step has given it, and the weight that this has got."""

    @contextmanager
    def distributed(self, joining: bool) -> Iterator[None]:
        """Distribute the driver's metric state on entry, and merge it on exit, which blocks. Entered on all ranks."""
        for metric in self.find().values():
            self._deal_out(metric, joining)
        yield
        metrics = self.find()
        everyone = self._channel.exchange("finishing the metrics", _updated(metrics))
        for name, metric in metrics.items():
            if any(name in theirs for rank, theirs in enumerate(everyone) if rank != self._channel.rank):
                _pool(metric, [theirs[name] for theirs in everyone if name in theirs])
            if id(metric) in self._partial:
                self.on_partial(metric)

    @override
    def before_ranks_leave(self, is_leaving: bool) -> None:
        movable = {name: metric for name, metric in self.find().items() if _adds_up(metric)}
        everyone = self._channel.exchange("handing metrics over", _updated(movable) if is_leaving else None)
        if not (given := [theirs for theirs in everyone if theirs is not None]) or None not in everyone:
            return
        self._mark_partial(but=set(map(id, movable.values())))
        for name, metric in movable.items():
            if states := [theirs[name] for theirs in given if name in theirs]:
                if self._channel.rank == everyone.index(None):
                    _pool(metric, [*_updated({name: metric}).values(), *states])
                elif is_leaving:
                    metric.reset()

    def states(self, metrics: dict[str, Metric]) -> dict[str, State]:
        """Of those that have been updated, without what borrowed samples have added."""
        unmasked = {name: self._unmasked[id(each)][1:] for name, each in metrics.items() if id(each) in self._unmasked}
        now = {name: (_state(each, clone=True), each._update_count) for name, each in metrics.items()}
        return {name: state for name, (state, updates) in (now | unmasked).items() if updates}

    def restore(self, metric: Metric, states: Sequence[State | None], is_whole: bool) -> None:
        """Take this rank's of the ``states`` that some ranks have saved. Rank 0 also takes those left over."""
        rank, size = self._channel.rank, self._channel.size
        spare = [each for each in states[size:] if each]
        own = [each for each in (*states[rank : rank + 1], *(spare if not rank and _adds_up(metric) else ())) if each]
        metric.reset()
        if own:
            _pool(metric, own) if len(own) > 1 else _set_state(metric, own[0])
            metric._update_count = 1
        self._begun[id(metric)] = metric
        if not is_whole or (spare and not _adds_up(metric)):
            self._partial[id(metric)] = metric

    @override
    def on_rank_lost(self) -> None:
        self._mark_partial(but=())

    def _mark_partial(self, but: Container[int]) -> None:
        """Note that the metrics under way lack a rank's samples, except those whose ``id`` is in ``but``."""
        self._partial.update({key: metric for key, metric in self._begun.items() if key not in but})

    @override
    def on_ranks_changed(self, is_new: bool) -> None:
        """Have all ranks take part in each metric's next computation, a new rank with no samples."""
        metrics = self.find()
        for metric in metrics.values() if is_new else ():
            metric.reset()
        marks = (self._begun, self._partial)
        own = [[name for name, metric in metrics.items() if id(metric) in marked] for marked in marks]
        for marked, names in zip(marks, self._channel.broadcast("taking up the metrics", own), strict=True):
            marked.update({id(metrics[name]): metrics[name] for name in names if name in metrics})
        for metric in (*metrics.values(), *self._begun.values()):
            vars(metric)["_computed"] = None

    def _deal_out(self, metric: Metric, joining: bool) -> None:
        """Have each sample that an earlier call left in ``metric`` count on one rank."""
        rank, vars(metric)["_computed"] = self._channel.rank, None
        (updates, parts), updates_so_far = vars(metric).pop(_PARTS, (None, [])), metric._update_count
        if joining or updates != updates_so_far:
            parts = [] if joining else [_state(metric)]
        if len(parts) > self._channel.size:
            raise ValueError(f"A {type(metric).__name__} holds the states of more ranks than this call has. Reset it.")
        if rank < len(parts):
            _set_state(metric, parts[rank])
        elif metric._update_count:
            metric.reset()
        if parts and updates_so_far:
            self._begun[id(metric)] = metric

    def start_step(self, borrowed: bool) -> None:
        if self._masked:
            self.end_step()
        self._masked = borrowed

    @override
    def savepoint(self, scope: Scope) -> Rollback:
        """The result undoes what has happened to any metric since this call, even half-way through an update.

        It holds until the next of the same ``scope``, or the step's end.
        """
        if scope.spans_steps:
            return self._savepoint_over_steps()
        undo, count = self._note_changes(scope), len(self._batch_states)
        self._batch_states.append({})

        def rollback() -> None:
            del self._batch_states[count:]
            undo()
            self._saved.pop(scope, None)

        return rollback

    def _savepoint_over_steps(self) -> Rollback:
        undo, begun, lacking = self._note_changes(Scope.COUNTS), dict(self._begun), dict(self._partial)

        def rollback() -> None:
            self.end_step()
            undo()
            self._begun, self._partial = WeakValueDictionary(begun), WeakValueDictionary(lacking)

        return rollback

    @override
    def release_savepoint(self) -> None:
        self._saved.pop(Scope.COUNTS, None)

    def end_step(self) -> None:
        """Undo what borrowed samples did to any metric."""
        self._batch_states, self._masked = [{}], False
        self._saved = {scope: saved for scope, saved in self._saved.items() if scope is Scope.COUNTS}
        while self._unmasked:
            metric, state, updates = self._unmasked.popitem()[1]
            _set_state(metric, state)
            vars(metric).update(_update_count=updates, _computed=None)

    def _note_changes(self, scope: Scope) -> Rollback:
        saved = self._saved[scope] = {}

        def undo() -> None:
            while saved:
                _set_state(*saved.popitem()[1])

        return undo

    def batch_states(self, metric: Metric, whole_step: bool) -> list[State]:
        """What the latest call of ``metric`` built from its batch alone, in this micro-batch or in each."""
        states = [each[id(metric)] for each in self._batch_states if id(metric) in each]
        return states if whole_step else states[-1:]

    def correct_mean(self, metric: MeanMetric, given: float, weight: float, pooled: float) -> None:
        """Replace a slice's number by the whole batch's, which differs where it is a mean over tokens or a mask."""
        if metric._update_count and math.isfinite(pooled):
            self.keep(metric)
            # The metric has passed over the NaN of a slice that counted nothing.
            was_counted = not math.isnan(given)
            change = (pooled - (given if was_counted else 0.0)) * weight
            _set_state(metric, {"mean_value": metric.mean_value + change, "_computed": None})
            _set_state(metric, {} if was_counted else {"weight": metric.weight + weight})

    def weight_of_mean(self, metric: MeanMetric, value: Any) -> float | None:
        if (weight := self._fraction()) is not None:
            self.on_mean(metric, value, weight)
        return weight

    def on_forward(self, forward: Callable[..., Any], metric: Metric, *args: Any, **kwargs: Any) -> Any:
        self.keep(metric)
        self._forwarding.add(id(metric))
        try:
            return forward(metric, *args, **kwargs)
        finally:
            self._forwarding.discard(id(metric))

    def on_sync(self, sync: Callable[..., None], metric: Metric, *args: Any, **kwargs: Any) -> None:
        if id(metric) in self._forwarding and metric._defaults:
            self._batch_states[-1][id(metric)] = _state(metric)
        sync(metric, *args, **kwargs)

    def on_sync_dist(
        self,
        stock: Callable[..., None],
        metric: Metric,
        dist_sync_fn: Any = gather_all_tensors,
        process_group: Any = None,
    ) -> None:
        """Gather whole states at once. torchmetrics gathers tensor by tensor, which hangs on unequal lists."""
        if dist_sync_fn is not gather_all_tensors or process_group or metric.process_group:
            return stock(metric, dist_sync_fn, process_group=process_group)
        _, state, updates = self._unmasked.get(id(metric)) or (metric, _state(metric), metric._update_count)
        if self._masked and id(metric) in self._forwarding:
            updates = 0
        if type(metric)._sync_dist is not Metric._sync_dist:
            # Such a subclass gathers its lists of other objects itself.
            state = {name: value for name, value in state.items() if _holds_tensors(value)}
        for name, value in state.items():
            if (
                isinstance(value, list)
                and len(value) > 1
                and metric._reductions[name] is dim_zero_cat
                and _holds_tensors(value)
            ):
                state = {**state, name: [dim_zero_cat(value)]}
        everyone = self._channel.exchange(f"computing {type(metric).__name__}", (bool(updates), state))
        states = [state for updated, state in everyone if updated] or [everyone[0][1]]
        _set_state(metric, _merged(metric, states))
        if id(metric) in self._partial and id(metric) not in self._forwarding:
            self.on_partial(metric)
        return None

    def on_setattr(self, set_attribute: Callable[..., None], metric: Metric, name: str, value: Any) -> None:
        # `update` is wrapped on each instance, and this is the first thing that it does.
        if name == "_computed":
            self.keep(metric)
            if value is None and vars(metric).get("_defaults") and not hasattr(metric, "meta"):
                self._begun[id(metric)] = metric
        set_attribute(metric, name, value)

    def keep(self, metric: Metric) -> None:
        """Note a metric's state for the savepoints in force, before anything changes it."""
        # Lightning's logged values are metrics too, and hold global values.
        if hasattr(metric, "meta") or not vars(metric).get("_defaults"):
            return
        if self._masked and id(metric) not in self._unmasked:
            self._unmasked[id(metric)] = (metric, _state(metric, clone=True), metric._update_count)
        for saved in self._saved.values():
            if id(metric) not in saved:
                saved[id(metric)] = (metric, vars(metric) | _state(metric, clone=True))

    def on_reset(self, reset: Callable[[Metric], None], metric: Metric) -> None:
        self.keep(metric)
        reset(metric)
        if id(metric) not in self._forwarding:
            for marked in (self._unmasked, self._begun, self._partial):
                marked.pop(id(metric), None)


def _pool(metric: Metric, states: Sequence[State]) -> None:
    """Leave ``metric`` with all ``states``, such that it can be computed and can go on."""
    lists = [name for name, value in states[0].items() if isinstance(value, list)]
    joined = {name: [item for state in states for item in state[name]] for name in lists}
    _set_state(metric, _merged(metric, states) | joined)
    metric._update_count, metric._computed = max(metric._update_count, 1), None
    if not _adds_up(metric):
        # Such as a correlation, whose merged state is a stack that only `compute` understands.
        vars(metric)[_PARTS] = (metric._update_count, states)


def _adds_up(metric: Metric) -> bool:
    """Whether several ranks' states merge into one that can be updated further."""
    defaults = metric._defaults.items()
    return all(isinstance(default, list) or metric._reductions[name] in _CUMULATIVE for name, default in defaults)


def _updated(metrics: dict[str, Metric]) -> dict[str, State]:
    return {name: _state(metric) for name, metric in metrics.items() if metric._update_count}


def metrics_in(owners: Sequence[object]) -> dict[str, Metric]:
    """The metrics that ``owners`` hold as modules, as attributes, or in lists and dicts of those."""
    found: dict[int, tuple[str, Metric]] = {}
    for (number, *path), value, _ in attributes.walk(owners):
        for name, each in value.named_modules() if isinstance(value, Metric) else ():
            if isinstance(each, Metric):
                found.setdefault(id(each), (f"{number}/{'/'.join(map(str, path))}/{name}", each))
    return dict(found.values())


def name_of(metric: Metric, found: dict[str, Metric]) -> str:
    """As its owner calls it, given what `metrics_in` found."""
    path = next((name.partition("/")[2] for name, each in found.items() if each is metric), "")
    return ".".join(re.findall(r"\w+", path)) or type(metric).__name__


def value_on(metric: Metric, states: Sequence[State]) -> Any:
    """What ``metric`` gives for the union of ``states``. Local, and leaves the metric as it was."""
    before = _state(metric)
    flags = {name: vars(metric)[name] for name in ("_computed", "_to_sync", "_update_count")}
    try:
        _set_state(metric, _merged(metric, states))
        vars(metric).update(_computed=None, _to_sync=False, _update_count=1)
        return metric.compute()
    finally:
        _set_state(metric, before)
        vars(metric).update(flags)


def _state(metric: Metric, clone: bool = False) -> State:
    values = {name: getattr(metric, name) for name in metric._defaults}
    return {
        name: list(value) if isinstance(value, list) else value.detach().clone() if clone else value.detach()
        for name, value in values.items()
    }


def _set_state(metric: Metric, state: State) -> None:
    vars(metric).update(state)


def _holds_tensors(value: Any) -> bool:
    return not isinstance(value, list) or all(isinstance(item, Tensor) for item in value)


def _merged(metric: Metric, states: Sequence[State]) -> State:
    merged = {}
    for name in set.intersection(*map(set, states)):
        reduction: Any = metric._reductions[name]
        values = [state[name] for state in states]
        device = "cpu" if metric.compute_on_cpu and isinstance(values[0], list) else metric.device
        values = apply_to_collection(values, Tensor, Tensor.to, device)
        if isinstance(values[0], list):
            items = [item for value in values for item in value]
            merged[name] = reduction(items) if reduction and items and _holds_tensors(items) else items
        elif reduction is dim_zero_cat:
            merged[name] = dim_zero_cat(values)
        else:
            stacked = torch.stack(torch.broadcast_tensors(*values))
            merged[name] = reduction(stacked) if reduction else stacked
    return merged
