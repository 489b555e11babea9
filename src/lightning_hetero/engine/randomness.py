"""The global random generators: alike on all ranks in hooks and optimizers, and different where samples are handled.

Ranks draw unequal amounts, so no stream stays alike by itself. The generators are seeded afresh at each change between
the two kinds of code, from the step's place in the run. A resumed or repeated step therefore draws what it drew before.
`docs/compatibility.md` says which code draws how.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from typing_extensions import override

from lightning_hetero.base.state import Stateful
from lightning_hetero.comm.world import World
from lightning_hetero.devices import Device, rng
from lightning_hetero.parallel.drift import RandomDraws

_CHOSEN_SEEDS = 1 << 32  # A seed that torch has picked by itself is larger.


class RngManager(Stateful):
    """Only `broadcast_state`, `start_pass` and `on_ranks_changed` block. Ranks must reseed equally often."""

    def __init__(self, world: World, device: Device) -> None:
        self._world, self._channel, self._device = world, world.channel, device
        # Without moving the generator, so that layers made in `setup` start as they do in one process.
        with torch.random.fork_rng(devices=[]):
            own = (rng.lightning_seed(), rng.derive_seed(_draw()), torch.initial_seed())
        everyone = self._channel.exchange("starting", own)
        self.shuffle_seed, self.seed, _ = everyone[0]
        self._is_seeded_by_rank = _are_chosen_apart([each[2] for each in everyone])
        """Whether the user has given the ranks different seeds. Hooks then draw differently, as under "ddp"."""
        self._training_seed: int | None = None
        self._step = (self.seed, -1)
        """The seed of the pass in progress, and the position of its latest step."""
        self._reseeds = 0
        self._is_alike, self._in_call, self._hook_set_seed = True, False, False
        self._before: list[torch.Tensor | None] = []
        self._draws = RandomDraws.NONE

    def broadcast_state(self) -> None:
        """Take rank 0's state, so that splits and synthetic data come out the same even when unseeded."""
        rng.restore(self._channel.broadcast("sharing random state", rng.capture()))

    @contextmanager
    def aligned(self) -> Iterator[None]:
        self.seed_shared()
        self.broadcast_state()
        yield
        self.keep_users_seeds()

    def keep_users_seeds(self) -> None:
        """After `broadcast_state`, part the ranks again if the user has seeded them apart."""
        if self._is_seeded_by_rank:
            self._seed(rng.derive_seed(_draw(), self._channel.rank))

    def start_epoch(self) -> None:
        self._training_seed = None

    def start_pass(self, trains: bool) -> int:
        """Returns the seed of a pass over the data. It is drawn, so that a seed which a hook has set takes effect."""
        self.seed_shared()
        kept = self._training_seed if trains else None
        everyone = self._channel.exchange("starting a pass", (_draw() if kept is None else kept, torch.initial_seed()))
        self._is_seeded_by_rank = _are_chosen_apart([seed for _, seed in everyone])
        self._training_seed = everyone[0][0] if trains else self._training_seed
        self._step, self._reseeds = (everyone[0][0], -1), 0
        self.leave_shared()
        return everyone[0][0]

    def start_step(self, seed: int, position: int) -> None:
        self.leave_shared()
        self._step, self._reseeds, self._hook_set_seed = (seed, position), 0, False
        self._device.seed(rng.derive_seed(*self._step, "transfer", self._channel.rank))

    def seed_transfer(self, batch: object) -> None:
        """Before the transfer hooks of a further micro-batch, which ``batch`` identifies."""
        if not self._hook_set_seed:
            self.leave_shared()
            self._seed(rng.derive_seed(*self._step, "transfer", batch))

    def seed_start_hooks(self) -> None:
        """Before start hooks that read their batch."""
        rng.seed_python(rng.derive_seed(*self._step, "start hooks"))

    @contextmanager
    def noticing_seeds(self) -> Iterator[None]:
        """If the start hooks set a seed, the step draws from that."""
        before = torch.initial_seed()
        yield
        self._hook_set_seed |= torch.initial_seed() != before

    @contextmanager
    def in_call(self, batch: object) -> Iterator[int]:
        """Around a call of the user's step. Gives a seed that all calls of this step share."""
        self.leave_shared()
        shared = rng.derive_seed(*self._step, "step", self._rank_offset)
        if not self._hook_set_seed:
            rng.seed_python(shared)
            self._seed_torch(rng.derive_seed(*self._step, "step", batch))
        self._in_call = True
        try:
            yield shared
        finally:
            self._in_call = False
            self.leave_shared()

    def seed_shared(self) -> None:
        if not self._is_alike:
            self._is_alike, self._reseeds = True, self._reseeds + 1
            seed = rng.derive_seed(*self._step, self._reseeds, self._rank_offset)
            (self._seed_torch if self._in_call else self._seed)(seed)
            self._before = self._states()

    def seed_per_rank(self) -> None:
        """Give torch a rank's own seed again, as a hook or an optimizer returns into the step."""
        if self._is_alike and self._in_call:
            self.leave_shared()
            self._seed_torch(rng.derive_seed(*self._step, self._reseeds, "step", self._channel.rank))

    @contextmanager
    def alike(self) -> Iterator[None]:
        """Around a hook or an optimizer's step, which a step that optimises manually calls itself."""
        was_alike = self._is_alike
        self.seed_shared()
        yield
        if not was_alike:
            self.seed_per_rank()

    def take_draws(self) -> RandomDraws:
        """What hooks and optimizers have drawn from torch since the last call, if ranks may disagree on it."""
        self._note_draws()
        draws, self._draws = self._draws, RandomDraws.NONE
        return draws

    @override
    def checkpoint_state(self, together: bool) -> dict[str, Any]:
        return {"shuffle_seed": self.shuffle_seed, "seed": self.seed, "rng": self.state_dict()}

    @override
    def load_checkpoint(self, state: dict[str, Any]) -> None:
        self.shuffle_seed, self.seed = state["shuffle_seed"], state["seed"]

    @override
    def finish_resume(self, state: dict[str, Any]) -> None:
        if state["rng"]:
            self.load_state_dict(state["rng"])

    @override
    def transfer_state(self) -> tuple[int, int]:
        return self.shuffle_seed, self.seed

    @override
    def load_transfer(self, state: tuple[int, int]) -> None:
        self.shuffle_seed, self.seed = state

    @override
    def on_ranks_changed(self, is_new: bool) -> None:
        """Give ranks that have joined the others' place in the run."""
        self.load_state_dict(self._channel.broadcast("sharing random state", self.state_dict()))

    def state_dict(self) -> dict[str, Any]:
        """No other rank takes part."""
        return {
            "training": self._training_seed,
            "step": (*self._step, self._reseeds),
            "is_alike": self._is_alike,
            "by_rank": self._is_seeded_by_rank,
            "generators": rng.capture(self._device),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = self.state_dict() | state
        seed, position, self._reseeds = state["step"]
        self._training_seed, self._step, self._is_alike = state["training"], (seed, position), state["is_alike"]
        self._is_seeded_by_rank = state["by_rank"]
        self.restore(state["generators"])

    def restore(self, generators: dict[str, Any]) -> None:
        rng.restore(generators, self._device)
        self.keep_users_seeds()
        self._before = self._states() if self._is_alike else []

    @property
    def _rank_offset(self) -> int:
        return self._channel.rank * self._is_seeded_by_rank

    def leave_shared(self) -> None:
        """Before code that handles samples. A rank that runs none calls it too, to reseed as often as the others."""
        if self._is_alike:
            self._note_draws()
            self._is_alike, self._before = False, []

    def _note_draws(self) -> None:
        if self._before and (now := self._states()):
            on_host, on_device = (
                old is not None and new is not None and not torch.equal(old, new)
                for old, new in zip(self._before, now, strict=True)
            )
            is_unlike = on_device or (on_host and self._is_seeded_by_rank)
            self._draws = max(self._draws, RandomDraws.UNLIKE if is_unlike else RandomDraws(on_host))
            self._before = now

    def _states(self) -> list[torch.Tensor | None]:
        """Of torch's generators, unless all ranks draw the same numbers from one seed, as CPUs do."""
        return [torch.get_rng_state(), self._device.rng_state()] if self.may_disagree else []

    @property
    def may_disagree(self) -> bool:
        return self._world.size > 1 and (self._is_seeded_by_rank or not self._world.has_only_cpus)

    def _seed(self, seed: int) -> None:
        rng.seed_python(seed)
        self._seed_torch(seed)

    def _seed_torch(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        self._device.seed(seed)


def _are_chosen_apart(seeds: list[int]) -> bool:
    return len(set(seeds)) > 1 and max(seeds) < _CHOSEN_SEEDS


def _draw() -> int:
    return int(torch.randint(1 << 62, (), device="cpu"))
