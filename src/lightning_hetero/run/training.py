"""A training step: weight the loss, run backward, sum the gradients, keep the replicas equal."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from lightning_hetero import compat
from lightning_hetero.comm.world import World
from lightning_hetero.data.steps import Step
from lightning_hetero.run.passes import Part, Passes
from lightning_hetero.sync import replicas
from lightning_hetero.sync.buffers import Buffers, Changes
from lightning_hetero.sync.collectives import Collectives
from lightning_hetero.sync.gradients import Reducer, Usage
from lightning_hetero.sync.powersgd import PowerSgd
from lightning_hetero.sync.weights import Stake, Weights, expected


class Outcome(NamedTuple):
    """What a rank tells the others after its backward."""

    stake: Stake
    usage: Usage | None
    buffers: Changes
    samples: int


class Training:
    """Every method is called on all ranks together, and may block for the others.

    Args:
        report: Swaps this rank's outcome for everyone's, given the stakes behind its logged values.
        on_gradients: Called once the ranks have summed the gradients for an automatic optimizer step.
        on_closure_again: Called before each further closure of such a step.
    """

    def __init__(
        self,
        trainer: compat.Trainer,
        world: World,
        collectives: Collectives,
        passes: Passes,
        report: Callable[[Outcome, Sequence[Stake]], list[Outcome]],
        *,
        on_gradients: Callable[[], None],
        on_closure_again: Callable[[], None],
        summed: bool,
        sync_batchnorm: bool,
        compression: str | None,
    ) -> None:
        self._trainer, self._world, self._collectives, self._report = trainer, world, collectives, report
        self._module = trainer.lightning_module
        self._passes, self._summed = passes, summed
        self._on_gradients, self._on_closure_again = on_gradients, on_closure_again
        self._compression, self._reducer = compression, Reducer(world, compression)
        self.powersgd = PowerSgd(world) if compression == "powersgd" else None
        self._matrices: dict[Tensor, str] = {}
        self._weights = Weights(summed)
        self.buffers = Buffers(world, self._module, sync_batchnorm)
        self._names: dict[Tensor, str] = {}
        passes.fingerprint = lambda: replicas.checksums([*self._names, *self.buffers.others()])
        self._reducing = True
        self._mid_window = False
        self._step: Step | None = None
        self._first: Part | None = None
        self._loss: float | None = None
        self._manual_factor = 0.0
        self._reported = False

    @property
    def in_step(self) -> bool:
        return self._step is not None

    @property
    def mid_window(self) -> bool:
        """Whether gradients are being accumulated for a later optimizer step."""
        return self._mid_window and self._module.automatic_optimization

    @property
    def loss(self) -> float | None:
        """The latest step's, over the global batch."""
        return self._loss

    @property
    def is_reduced(self) -> bool:
        return self._reducer.is_reduced

    def reduce_now(self) -> None:
        """Sum what has been accumulated so far, so that every rank has all of it."""
        self._reducer.reduce_now()

    def savepoint(self) -> Callable[[], None]:
        """Taken between steps, with the gradients reduced. The result drops all that has been computed since."""
        parameters = list(self._names or replicas.named_parameters(self._module, self._trainer.optimizers))
        carried = self.mid_window or not self._module.automatic_optimization
        gradients = {each: each.grad.clone() for each in parameters if carried and each.grad is not None}
        weights, mid_window = self._weights.state_dict(), self._mid_window
        take_remainders_back = self.powersgd.savepoint() if self.powersgd else lambda: None

        def take_back() -> None:
            for parameter in parameters:
                parameter.grad = gradients[parameter].clone() if parameter in gradients else None
            self._weights.load_state_dict(weights)
            take_remainders_back()
            self._mid_window, self._reducing, self._step, self._first = mid_window, True, None, None
            self.regroup()

        return take_back

    def regroup(self) -> None:
        """Start afresh with other ranks, between steps."""
        self._reducer.close()
        self._reducer, self._names = Reducer(self._world, self._compression), {}
        self._weights.forget_totals()
        self.buffers.regroup()

    def start(self, step: Step) -> None:
        self._step, self._first, self._loss = step, None, None
        self._reported = False
        self._track_parameters()
        self.buffers.mark()

    def training_step(self, batch: Any, run: Callable[[Any], Any]) -> Any:
        """Run the first micro-batch. The others follow in `backward`, once Lightning has zeroed the gradients."""
        step = self._step
        assert step is not None
        self._passes.begin(step, batch, run)
        if not self._module.automatic_optimization:
            return self._manual_step(step)
        if self._trainer.fit_loop.batch_idx % self._trainer.accumulate_grad_batches == 0:
            self._weights.open_window()
        self._collectives.record()
        self._first = self._passes.forward()
        assert self._first is not None
        # Lightning refuses None from one of several ranks, and would skip the collectives if it did not.
        return self._no_loss() if self._first.output is None else self._first.output

    def backward(self, loss: Tensor, run: Callable[[Tensor], None], unscaled: Tensor) -> None:
        """Run backward on ``loss`` at this rank's weight. Unless accumulating, gradients are then the global ones."""
        step = self._step
        assert step is not None
        if not self._module.automatic_optimization:
            weighted = loss * self._manual_factor
            self._reducer.backward(lambda: run(weighted), overlap=self._reducing, discard=not step.count)
            if self._reducing:
                self._reducer.reduce_now()
            return

        accumulation, stakes, part = self._trainer.accumulate_grad_batches, None, self._first
        assert part is not None
        if self._weights.needs_stakes(accumulation):
            own = expected(part.stake, part.samples, self._passes.samples_to_come)
            stakes = self._world.channel.exchange("weighting a training step", own)
        failures: list[tuple[range, Counter[Tensor]]] = []
        while part is not None:
            served: Counter[Tensor] = Counter()
            for span, reached in failures:
                served |= reached if part.span.start in span else Counter()
            factor = self._weights.factor(part.stake, stakes, step.total, accumulation)
            if not self._backward_part(part, factor, run, served, loss, unscaled):
                failures.append((part.span, self._reducer.reached))
            if (part := self._passes.forward()) is not None:
                loss = unscaled = self._no_loss() if part.output is None else _loss_of(part.output) / accumulation
                if (scaler := getattr(self._trainer.precision_plugin, "scaler", None)) is not None:
                    loss = scaler.scale(loss)

        planned = step.total if stakes is None else sum(stake.weight for stake in stakes)
        outcomes = self._exchange(reduce=self._reducing)
        if stakes and accumulation > 1 and any(map(_fell_short, (each.stake for each in outcomes), stakes)):
            raise ValueError(
                "training_step returned None for a later micro-batch, after the batch had been weighted for "
                "accumulation. Return {'loss': loss, 'loss_weight': n} instead, with n = 0 for one to skip."
            )
        self._mid_window = not self._reducing
        if self._reducing and self._weights.empty:
            self._reducer.clear()
        elif self._reducing:
            self._reducer.scale(self._weights.correction(planned if accumulation == 1 else None))
            self._sum_matrices()
        if self._reducing:
            self._on_gradients()

    def closure(self, closure: Callable[[], Any]) -> Any:
        """Run an optimizer's closure, and return the global loss, by which LBFGS steers."""
        if self._reported and self._module.automatic_optimization:
            if self.powersgd:
                _refuse_powersgd("the optimizer asks for several gradients a step, whose remainders would mix")
            self._on_closure_again()
        loss = closure()
        if self._world.size > 1:
            self._reducer.check_strays()
            self._reducer.reduce_now()
        if self._module.automatic_optimization:
            self._on_gradients()
        if not isinstance(loss, Tensor) or self._step is None:
            return loss
        if self._module.automatic_optimization:
            return self._global_loss(loss)
        own = loss.detach() * self._manual_factor if self._step.count else torch.zeros_like(loss)
        return torch.stack(self._world.channel.exchange("sharing a closure's loss", own)).sum(0).to(loss.device)

    def finish(self, outputs: Any) -> None:
        """End the step before any callback sees it, and put the global loss in its ``outputs``."""
        if not self._reported:
            self._exchange(reduce=False)
        if isinstance(outputs, dict) and self._passes.is_split:
            whole = self._passes.output(self._summed)
            outputs.update({key: whole[key] for key in whole if key != "loss"} if isinstance(whole, Mapping) else {})
        if isinstance(outputs, dict) and isinstance(outputs.get("loss"), Tensor):
            if (loss := self._global_loss(outputs["loss"])) is not None:
                outputs["loss"] = loss
            elif self._module.automatic_optimization:
                outputs.clear()
        self._step = self._first = None

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        before, self._reducing = self._reducing, False
        try:
            yield
        finally:
            self._reducing = before

    def window_state(self) -> dict[str, Any] | None:
        """The gradients of an accumulation window that is still open."""
        if not self.mid_window:
            return None
        self._reducer.reduce_now()
        names = replicas.named_parameters(self._module, self._trainer.optimizers)
        gradients = {name: each.grad.cpu().clone() for each, name in names.items() if each.grad is not None}
        return {"gradients": gradients, "weights": self._weights.state_dict()}

    def load_window_state(self, state: dict[str, Any]) -> None:
        self._track_parameters()
        for parameter, name in self._names.items():
            if name in state["gradients"]:
                parameter.grad = state["gradients"][name].to(parameter.device, copy=True)
        self._weights.load_state_dict(state["weights"])
        self._mid_window = True

    def close(self) -> None:
        self._reducer.close()

    def _backward_part(
        self, part: Part, factor: float, run: Callable[[Tensor], None], served: Counter[Tensor], *losses: Tensor
    ) -> bool:
        anchor = self._collectives.anchor()
        # Samples of no weight still pass other ranks' gradients on, through the statistics they joined.
        relay = not factor and anchor is not None and (part.samples > 0 or part.output is None)
        root = anchor if relay and anchor is not None else losses[0] * factor
        backward = partial(
            self._reducer.backward,
            partial(run, root),
            overlap=self._reducing and not self._passes.samples_to_come,
            discard=not factor and not (relay and part.samples),
            served=served,
        )
        return self._passes.backward(backward, root, *losses)

    def _no_loss(self) -> Tensor:
        return torch.zeros((), device=self._world.device, requires_grad=True)

    def _manual_step(self, step: Step) -> Any:
        total = sum(self._world.channel.exchange("weighting a training step", step.count))
        self._manual_factor = float(step.count > 0) if self._summed else step.count / max(total, 1)
        part = self._passes.forward()
        output = part and part.output
        if isinstance(output, Mapping) and "loss_weight" in output:
            raise ValueError(
                "loss_weight needs automatic optimization: under manual optimization it arrives after backward. "
                "Use HeteroStrategy(loss_reduction='sum') and divide the summed loss by a global count."
            )
        self._weights.open_window()
        return output

    def _exchange(self, reduce: bool) -> list[Outcome]:
        step = self._step
        assert step is not None
        usage = self._reducer.start() if reduce else None
        changes = self.buffers.start(step.count)
        stakes = self._passes.stakes(self._summed)
        outcomes = self._report(Outcome(stakes[0], usage, changes, step.count), stakes)
        self._reported = True
        if reduce:
            self._matrices = self._reducer.finish([each.usage for each in outcomes if each.usage], leave_matrices=True)
        self.buffers.finish([each.buffers for each in outcomes], [each.samples for each in outcomes])
        self._loss = self._weights.add([each.stake for each in outcomes])
        return outcomes

    def _sum_matrices(self) -> None:
        if self.powersgd:
            scaler = getattr(self._trainer.precision_plugin, "scaler", None)
            loss_scale = scaler.get_scale() if scaler is not None and scaler.is_enabled() else None
            groups = [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
            stepped = {parameter for group in groups for parameter in group["params"]}
            if self._world.size == 1:
                self.powersgd.flush(self._names, stepped, loss_scale)
            else:
                self.powersgd.sum(self._matrices, stepped, loss_scale)

    def _global_loss(self, like: Tensor) -> Tensor | None:
        if self._loss is None:
            return None
        accumulation = self._trainer.accumulate_grad_batches if self._module.automatic_optimization else 1
        return torch.full_like(like, self._loss / accumulation)

    def _track_parameters(self) -> None:
        names = replicas.named_parameters(self._module, self._trainer.optimizers)
        if names.keys() != self._names.keys():
            if self.powersgd and (obstacle := obstacle_to_powersgd(self._trainer)):
                _refuse_powersgd(obstacle)
            # Each rank has its own random numbers, so a layer made mid-run starts unequal.
            own = set(self._module.parameters()) if not self._names else self._names
            replicas.copy_from_first(self._world, {each: name for each, name in names.items() if each not in own})
            self._names = names
            self._reducer.track(names, replicas.sparse_parameters(self._module))


def obstacle_to_powersgd(trainer: compat.Trainer) -> str | None:
    if not trainer.lightning_module.automatic_optimization:
        return "under manual optimization a gradient may be thrown away, and its remainder would reach a later step"
    if any(isinstance(each, torch.optim.LBFGS) for each in trainer.optimizers):
        return "LBFGS needs the same gradient whenever it asks at the same weights"
    return None


def _refuse_powersgd(obstacle: str) -> NoReturn:
    raise ValueError(f"compression='powersgd' cannot be used, because {obstacle}. Pass 'bf16' instead.")


def _loss_of(output: Any) -> Tensor:
    loss: Tensor = output["loss"] if isinstance(output, Mapping) else output
    return loss


def _fell_short(real: Stake, announced: Stake) -> bool:
    return not real.explicit and real.weight != announced.weight
