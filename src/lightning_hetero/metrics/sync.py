"""Synchronisation of torchmetrics across ranks that hold unequal numbers of samples, or only borrowed ones."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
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
_STATES_BY_RANK = "_states_by_rank"


class MetricSync(Stateful):
    """Keeps borrowed samples out of metrics, rolls metrics back, and merges their states across ranks.

    Patches of `Metric` call the ``on_*`` methods that take the original function, so this applies to every metric in
    the process, wherever the user keeps it.

    Args:
        fraction: Returns the part of the global batch that this rank is working on, or ``None`` outside a step.
        find: Returns the metrics of the model and the callbacks, by name.
    """

    def __init__(
        self, channel: Channel, fraction: Callable[[], float | None], find: Callable[[], dict[str, Metric]]
    ) -> None:
        self._channel, self._fraction, self.find = channel, fraction, find
        self._forwarding: set[int] = set()
        self._batch_states: list[dict[int, State]] = [{}]
        """For each micro-batch of the step, the state that each metric's ``forward`` built from it, by ``id``."""
        self._unmasked: dict[int, tuple[Metric, State, int]] = {}
        """The state and update count that each metric had before borrowed samples changed it."""
        self._masked = False
        self._saved: dict[Scope, dict[int, tuple[Metric, State]]] = {}
        """For each savepoint, the state that each metric had before it first changed."""
        self._in_progress: WeakValueDictionary[int, Metric] = WeakValueDictionary()
        self._partial: WeakValueDictionary[int, Metric] = WeakValueDictionary()
        """The metrics that lack a lost rank's samples, among those in progress (updated since their reset)."""
        self._kept: WeakValueDictionary[int, Metric] = WeakValueDictionary()
        """The metrics that are partial only because the ranks that left have kept their part."""
        self.on_partial: Callable[[Metric], None] = lambda _: None
        """A callback for when a metric that lacks a lost rank's samples is computed."""
        self.on_mean: Callable[[MeanMetric, Any, float], None] = lambda *_: None
        """A callback that gets a `MeanMetric`, the single number that a step passed it, and that number's weight."""

    @contextmanager
    def distributed(self, joining: bool) -> Iterator[None]:
        """Distribute the driver's metric state on entry, and merge it on exit, where every rank waits for all."""
        for metric in self.find().values():
            self._distribute(metric, joining)
        yield
        metrics = self.find()
        everyone = self._channel.exchange("finishing the metrics", _updated_states(metrics))
        for name, metric in metrics.items():
            if any(name in theirs for rank, theirs in enumerate(everyone) if rank != self._channel.rank):
                _load_merged(metric, [theirs[name] for theirs in everyone if name in theirs])
            if id(metric) in self._partial:
                self.on_partial(metric)

    @override
    def before_ranks_leave(self, is_leaving: bool) -> None:
        """Merge the leaving ranks' additive metrics into the first rank that stays. All ranks call this and wait."""
        movable = {name: metric for name, metric in self.find().items() if _is_additive(metric)}
        everyone = self._channel.exchange("handing metrics over", _updated_states(movable) if is_leaving else None)
        if not (given := [theirs for theirs in everyone if theirs is not None]) or None not in everyone:
            return
        kept = {key: each for key, each in self._in_progress.items() if key not in map(id, movable.values())}
        self._kept.update({key: each for key, each in kept.items() if key not in self._partial})
        self._partial.update(kept)
        for name, metric in movable.items():
            if states := [theirs[name] for theirs in given if name in theirs]:
                if self._channel.rank == everyone.index(None):
                    _load_merged(metric, [*_updated_states({name: metric}).values(), *states])
                elif is_leaving:
                    metric.reset()

    def has_unmovable(self) -> bool:
        """Return whether a metric in progress could not be handed to another rank."""
        movable = {id(each) for each in self.find().values() if _is_additive(each)}
        return not movable.issuperset(self._in_progress)

    @override
    def on_ranks_returned(self) -> None:
        while self._kept:
            self._partial.pop(self._kept.popitem()[0], None)

    def states(self, metrics: dict[str, Metric]) -> dict[str, State]:
        """Return the states of the ``metrics`` that have been updated, without what borrowed samples have added."""
        unmasked = {name: self._unmasked[id(each)][1:] for name, each in metrics.items() if id(each) in self._unmasked}
        now = {name: (_state(each, clone=True), each._update_count) for name, each in metrics.items()}
        return {name: state for name, (state, updates) in (now | unmasked).items() if updates}

    def restore(self, metric: Metric, states: Sequence[State | None], is_whole: bool) -> None:
        """Load this rank's entry of ``states``, one for each rank that saved. Rank 0 also merges those left over."""
        rank, size = self._channel.rank, self._channel.size
        spare = [each for each in states[size:] if each]
        own = [
            each for each in (*states[rank : rank + 1], *(spare if not rank and _is_additive(metric) else ())) if each
        ]
        metric.reset()
        if own:
            _load_merged(metric, own) if len(own) > 1 else _set_state(metric, own[0])
            metric._update_count = 1
        self._in_progress[id(metric)] = metric
        if not is_whole or (spare and not _is_additive(metric)):
            self._partial[id(metric)] = metric

    @override
    def on_rank_lost(self) -> None:
        self._partial.update(self._in_progress)
        self._kept.clear()

    @override
    def on_ranks_changed(self, is_new: bool) -> None:
        """Have all ranks take part in each metric's next computation, a new rank with no samples.

        Every rank calls this, and waits for rank 0 to say which metrics are in progress or partial.
        """
        metrics = self.find()
        for metric in metrics.values() if is_new else ():
            if id(metric) not in self._kept:
                metric.reset()
        if is_new:
            self._kept.clear()  # A rank may have been lost while this one sat out.
        marks = (self._in_progress, self._partial, self._kept)
        own = [[name for name, metric in metrics.items() if id(metric) in marked] for marked in marks]
        for marked, names in zip(
            marks, self._channel.broadcast("synchronising metrics after a change of ranks", own), strict=True
        ):
            marked.update({id(metrics[name]): metrics[name] for name in names if name in metrics})
        for metric in (*metrics.values(), *self._in_progress.values()):
            vars(metric)["_computed"] = None

    def _distribute(self, metric: Metric, joining: bool) -> None:
        """Distribute the state that an earlier Trainer call left in ``metric``, so each sample counts on one rank."""
        rank, vars(metric)["_computed"] = self._channel.rank, None
        (updates, parts), updates_so_far = vars(metric).pop(_STATES_BY_RANK, (None, [])), metric._update_count
        if joining or updates != updates_so_far:
            parts = [] if joining else [_state(metric)]
        if len(parts) > self._channel.size:
            raise ValueError(f"A {type(metric).__name__} holds the states of more ranks than this call has. Reset it.")
        if rank < len(parts):
            _set_state(metric, parts[rank])
        elif metric._update_count:
            metric.reset()
        if parts and updates_so_far:
            self._in_progress[id(metric)] = metric

    def start_step(self, borrowed: bool) -> None:
        if self._masked:
            self.end_step()
        self._masked = borrowed

    @override
    def savepoint(self, scope: Scope) -> Rollback:
        """Return a function that undoes every change to any metric since this call, even half-way through an update.

        It is valid until the next savepoint of the same ``scope``. Unless that spans steps, it ends with the step.
        """
        if scope.spans_steps:
            return self._savepoint_over_steps()
        undo, count = self._track_changes(scope), len(self._batch_states)
        self._batch_states.append({})

        def rollback() -> None:
            del self._batch_states[count:]
            undo()
            self._saved.pop(scope, None)

        return rollback

    def _savepoint_over_steps(self) -> Rollback:
        undo, in_progress, partial = self._track_changes(Scope.COUNTS), dict(self._in_progress), dict(self._partial)

        def rollback() -> None:
            self.end_step()
            undo()
            self._in_progress, self._partial = WeakValueDictionary(in_progress), WeakValueDictionary(partial)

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

    def _track_changes(self, scope: Scope) -> Rollback:
        saved = self._saved[scope] = {}

        def undo() -> None:
            while saved:
                _set_state(*saved.popitem()[1])

        return undo

    def batch_states(self, metric: Metric, whole_step: bool) -> list[State]:
        """Return the batch states of ``metric``'s latest ``forward``, or of every micro-batch if ``whole_step``."""
        states = [each[id(metric)] for each in self._batch_states if id(metric) in each]
        return states if whole_step else states[-1:]

    def correct_mean(self, metric: MeanMetric, given: float, weight: float, pooled: float) -> None:
        """Replace a slice's number with the whole batch's, which differs if it is a mean over tokens or a mask."""
        if metric._update_count and math.isfinite(pooled):
            self.save_before_change(metric)
            # The metric has ignored the NaN of a slice that counted nothing.
            was_counted = not math.isnan(given)
            change = (pooled - (given if was_counted else 0.0)) * weight
            _set_state(metric, {"mean_value": metric.mean_value + change, "_computed": None})
            _set_state(metric, {} if was_counted else {"weight": metric.weight + weight})

    def weight_of_mean(self, metric: MeanMetric, value: Any) -> float | None:
        """Return the weight for a single number that is passed to ``metric``, or ``None`` outside a step."""
        if (weight := self._fraction()) is not None:
            self.on_mean(metric, value, weight)
        return weight

    def on_forward(self, forward: Callable[..., Any], metric: Metric, *args: Any, **kwargs: Any) -> Any:
        self.save_before_change(metric)
        self._forwarding.add(id(metric))
        try:
            return forward(metric, *args, **kwargs)
        finally:
            self._forwarding.discard(id(metric))

    def on_sync(self, sync: Callable[..., None], metric: Metric, *args: Any, **kwargs: Any) -> None:
        """Run ``Metric.sync``. Inside ``forward`` the state is that of the batch alone, so save it first."""
        if id(metric) in self._forwarding and metric._defaults:
            self._batch_states[-1][id(metric)] = _state(metric)
        sync(metric, *args, **kwargs)

    def on_sync_dist(
        self,
        original: Callable[..., None],
        metric: Metric,
        dist_sync_fn: Any = gather_all_tensors,
        process_group: Any = None,
    ) -> None:
        """Gather and merge all ranks' states of ``metric``. Every rank calls this, and waits for all others.

        Whole states are gathered at once. torchmetrics gathers tensor by tensor, which hangs on unequal lists.
        """
        if dist_sync_fn is not gather_all_tensors or process_group or metric.process_group:
            return original(metric, dist_sync_fn, process_group=process_group)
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
        # `update` is wrapped on each instance, so it is detected by its first action, which is to clear `_computed`.
        if name == "_computed":
            self.save_before_change(metric)
            if value is None and vars(metric).get("_defaults") and not hasattr(metric, "meta"):
                self._in_progress[id(metric)] = metric
        set_attribute(metric, name, value)

    def save_before_change(self, metric: Metric) -> None:
        """Save a metric's state for the active savepoints and for a borrowed step, before anything changes it."""
        # Lightning's logged values are metrics too, and hold global values.
        if hasattr(metric, "meta") or not vars(metric).get("_defaults"):
            return
        if self._masked and id(metric) not in self._unmasked:
            self._unmasked[id(metric)] = (metric, _state(metric, clone=True), metric._update_count)
        for saved in self._saved.values():
            if id(metric) not in saved:
                saved[id(metric)] = (metric, vars(metric) | _state(metric, clone=True))

    def on_reset(self, reset: Callable[[Metric], None], metric: Metric) -> None:
        self.save_before_change(metric)
        reset(metric)
        if id(metric) not in self._forwarding:
            for marked in (self._unmasked, self._in_progress, self._partial):
                marked.pop(id(metric), None)


def _load_merged(metric: Metric, states: Sequence[State]) -> None:
    """Set ``metric`` to the merge of ``states``, so that it can be computed and updated further."""
    lists = [name for name, value in states[0].items() if isinstance(value, list)]
    joined = {name: [item for state in states for item in state[name]] for name in lists}
    _set_state(metric, _merged(metric, states) | joined)
    metric._update_count, metric._computed = max(metric._update_count, 1), None
    if not _is_additive(metric):
        # The merged state of a metric such as a correlation is a stack that only `compute` understands.
        vars(metric)[_STATES_BY_RANK] = (metric._update_count, states)


def _is_additive(metric: Metric) -> bool:
    """Return whether several ranks' states of ``metric`` merge into one that can be updated further."""
    defaults = metric._defaults.items()
    return all(isinstance(default, list) or metric._reductions[name] in _CUMULATIVE for name, default in defaults)


def _updated_states(metrics: dict[str, Metric]) -> dict[str, State]:
    return {name: _state(metric) for name, metric in metrics.items() if metric._update_count}


def metrics_in(owners: Sequence[object]) -> dict[str, Metric]:
    """Return, by path, the metrics that ``owners`` hold as modules, as attributes, or in lists and dicts of those."""
    found: dict[int, tuple[str, Metric]] = {}
    for (number, *path), value, _ in attributes.walk(owners):
        for name, each in value.named_modules() if isinstance(value, Metric) else ():
            if isinstance(each, Metric):
                found.setdefault(id(each), (f"{number}/{'/'.join(map(str, path))}/{name}", each))
    return dict(found.values())


def name_of(metric: Metric, found: dict[str, Metric]) -> str:
    """Return the attribute path of ``metric`` in the result of `metrics_in`, or else its class name."""
    path = next((name.partition("/")[2] for name, each in found.items() if each is metric), "")
    return ".".join(re.findall(r"\w+", path)) or type(metric).__name__


def compute_on_states(metric: Metric, states: Sequence[State]) -> Any:
    """Compute ``metric`` on the merge of ``states``, without communicating and without changing the metric."""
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
