"""Tracking the position in the training data, so that a resumed run continues exactly where it stopped."""

import warnings
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from typing_extensions import override

from lightning_hetero.base.state import Rollback, Scope, Stateful
from lightning_hetero.comm.channel import Channel
from lightning_hetero.data import sampler_state
from lightning_hetero.data.step import Step
from lightning_hetero.data.steps import StepSequence


@dataclass
class Position:
    epoch: int = 0
    batches: int = 0
    samples: int = 0
    digest: int | None = 0
    """A checksum of the epoch's global batches so far, which tells whether a resumed run has the same order."""
    finished: bool = True
    """Whether the epoch has no more batches."""
    end_hooks_done: bool = True
    """Whether the epoch's end hooks have been called."""
    pending: str = ""
    """The next thing to do after the latest batch: "validation" if one is due, then "step end", then nothing."""
    shards: tuple[tuple[tuple[int, ...], int], ...] = ()
    """If each rank reads its own stream, the ranks' batch sizes so far, run-length encoded as (sizes, steps)."""

    @property
    def is_mid_epoch(self) -> bool:
        return not (self.finished and self.end_hooks_done)

    def advance(self, samples: int, digest: int, shards: tuple[int, ...] | None) -> None:
        if shards is not None:
            repeats = self.shards[-1][1] if self.shards and self.shards[-1][0] == shards else 0
            self.shards = (*self.shards[: len(self.shards) - bool(repeats)], (shards, repeats + 1))
        self.batches += 1
        self.samples += samples
        self.digest = zlib.crc32(str(digest).encode(), self.digest or 0)


class Progress(Stateful):
    """The position in the training data, and the state of the samplers' own generators.

    Args:
        steps: Returns the training steps, once the loaders are open.
        open_window: Returns the length of an open accumulation window whose gradients a checkpoint will lack, or
            else 1. Its argument says whether all ranks save together.
    """

    def __init__(
        self, channel: Channel, steps: Callable[[], StepSequence | None], open_window: Callable[[bool], int]
    ) -> None:
        self._channel, self._steps, self._open_window = channel, steps, open_window
        self.position = Position()
        self._saved_position: Position | None = None
        self._generators: list[torch.Generator] = []
        self._epoch_states: list[torch.Tensor] = []
        self._saved_states: list[torch.Tensor] | None = None
        self._epoch_start: tuple[int, sampler_state.State] | None = None
        """The latest epoch that has started, and the state of its samplers at that time."""
        self._is_restarting = False

    def after_start_hooks(self, epoch: int) -> None:
        self.position = Position(epoch, finished=False, end_hooks_done=False)
        self._epoch_states = [generator.get_state() for generator in self._generators]

    def start_epoch(self, epoch: int, steps: StepSequence, may_repeat: bool) -> bool:
        """Reset the position and restore saved sampler state. Return whether the epoch restarts with other ranks."""
        is_restart = self._is_restarting and self._epoch_start is not None and self._epoch_start[0] == epoch
        self._is_restarting = False
        if is_restart and self._epoch_start:
            sampler_state.restore(steps.samplers(), self._epoch_start[1])
            self._saved_position = self._saved_position or (self.position if self.position.epoch == epoch else None)
        generators = steps.generators()
        if self._saved_states is not None and len(self._saved_states) == len(generators):
            for generator, state in zip(generators, self._saved_states, strict=True):
                generator.set_state(state)
        self._generators, self._saved_states = generators, None
        self._epoch_states = [generator.get_state() for generator in generators]
        self.position = Position(epoch, finished=False, end_hooks_done=False)
        self._epoch_start = (epoch, sampler_state.capture(steps.samplers())) if may_repeat else None
        return is_restart

    @override
    def savepoint(self, scope: Scope) -> Rollback | None:
        if not scope.spans_steps:
            return None
        position, saved = replace(self.position), self._saved_position

        def rollback() -> None:
            self.position, self._saved_position = replace(position), saved

        return rollback

    @override
    def before_ranks_leave(self, is_leaving: bool) -> None:
        """If rank 0 leaves, give the others its samplers' state, since only its samplers have drawn the order."""
        own = self.transfer_state() if is_leaving and self._channel.rank == 0 else None
        if (state := self._channel.broadcast("handing the samplers over", own)) and self._channel.rank:
            self.finish_transfer(state)

    @override
    def on_ranks_changed(self, is_new: bool) -> None:
        """Note that the epoch is iterated from its start again, if it has not ended."""
        self._is_restarting = True

    @override
    def transfer_state(self) -> dict[str, Any]:
        steps = self._steps()
        assert steps is not None
        return {
            "position": self.position,
            "begun": self._epoch_start,
            "generators": self._epoch_states,
            "samplers": sampler_state.capture(steps.samplers()),
        }

    @override
    def finish_transfer(self, state: dict[str, Any]) -> None:
        steps = self._steps()
        assert steps is not None
        self.position, self._epoch_start = state["position"], state["begun"]
        sampler_state.restore(steps.samplers(), state["samplers"])
        self._generators, self._epoch_states = steps.generators(), state["generators"]

    def check_order(self) -> None:
        """Warn if the batches that a resumed run has just skipped differ from those that it had trained on."""
        saved, self._saved_position = self._saved_position, None
        if saved and not saved.finished and saved.digest not in (None, self.position.digest):
            warnings.warn(
                "hetero: this epoch's order differs from the one that it was begun in, so some of its "
                "samples will be repeated and others missed. For an exact resume, keep the data the same and make "
                "its order depend only on `set_epoch`, the global generators or a `generator` attribute.",
                stacklevel=1,
            )

    def finish_step(self, step: Step) -> None:
        self.position.advance(step.size, step.digest, step.shards)
        self.position.finished, self.position.pending = step.last, "validation"

    @override
    def checkpoint_state(self, together: bool) -> dict[str, Any]:
        """Return the position, and the generator states that lead to the right order from there.

        An open window whose gradients are not saved is set to run again.
        """
        position = self.position
        unsaved_batches = position.batches % self._open_window(together)
        if unsaved_batches and not position.finished:
            batches = position.batches - unsaved_batches
            samples = position.samples * batches // position.batches
            position = replace(position, batches=batches, samples=samples, digest=None, pending="", shards=())
        states = [generator.get_state() for generator in self._generators] if position.finished else self._epoch_states
        return {"position": asdict(position), "generators": self._saved_states or states}

    @override
    def load_checkpoint(self, state: dict[str, Any]) -> None:
        self.position, self._saved_position = Position(**state["position"]), Position(**state["position"])
        self._saved_states = state["generators"]
