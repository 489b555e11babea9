"""Seed the global generators alike on all ranks in hooks and optimizers, and differently where samples are handled.

Ranks draw unequal amounts, so their generators do not stay in step. They are therefore reseeded at each switch between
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

_USER_SEED_LIMIT = 1 << 32  # A user's seed is below this, and a seed that torch picks by itself is larger.


class RngManager(Stateful):
    """Switches one rank's generators between a seed that all ranks share and a seed of the rank's own.

    All ranks must reseed equally often. They all call the constructor, `broadcast_state`, `from_rank_zero_state`,
    `start_pass` and `on_ranks_changed`, which wait for the other ranks. No other method blocks.
    """

    def __init__(self, world: World, device: Device) -> None:
        self._world, self._channel, self._device = world, world.channel, device
        # The generator must not advance, so that layers made in `setup` start as they do in one process.
        with torch.random.fork_rng(devices=[]):
            own = (rng.lightning_seed(), rng.derive_seed(_draw()), torch.initial_seed())
        everyone = self._channel.exchange("starting", own)
        self.shuffle_seed, self.seed, _ = everyone[0]
        self._is_seeded_by_rank = _are_distinct_user_seeds([each[2] for each in everyone])
        """Whether the user has given the ranks different seeds. Hooks then draw differently, as under "ddp"."""
        self._training_seed: int | None = None
        self._step = (self.seed, -1)
        """This holds the seed of the current pass over the data, and the position of its latest step."""
        self._reseeds = 0
        self._is_shared, self._in_call, self._hook_set_seed = True, False, False
        self._last_states: list[torch.Tensor | None] = []
        self._draws = RandomDraws.NONE

    def broadcast_state(self) -> None:
        """Copy rank 0's generator states, so that data splits and synthetic data match even when unseeded."""
        rng.restore(self._channel.broadcast("sharing random state", rng.capture()))

    @contextmanager
    def from_rank_zero_state(self) -> Iterator[None]:
        """Run the body from rank 0's generator states on every rank."""
        self.seed_shared()
        self.broadcast_state()
        yield
        self.reseed_if_seeded_by_rank()

    def reseed_if_seeded_by_rank(self) -> None:
        """Reseed each rank differently after `broadcast_state`, if the user gave the ranks different seeds."""
        if self._is_seeded_by_rank:
            self._seed(rng.derive_seed(_draw(), self._channel.rank))

    def start_epoch(self) -> None:
        self._training_seed = None

    def start_pass(self, trains: bool) -> int:
        """Return the seed of a pass over the data. It is drawn, so that a seed which a hook has set takes effect."""
        self.seed_shared()
        kept = self._training_seed if trains else None
        everyone = self._channel.exchange("starting a pass", (_draw() if kept is None else kept, torch.initial_seed()))
        if len(everyone) > 1:
            self._is_seeded_by_rank = _are_distinct_user_seeds([seed for _, seed in everyone])
        self._training_seed = everyone[0][0] if trains else self._training_seed
        self._step, self._reseeds = (everyone[0][0], -1), 0
        self.leave_shared()
        return everyone[0][0]

    def start_step(self, seed: int, position: int) -> None:
        self.leave_shared()
        self._step, self._reseeds, self._hook_set_seed = (seed, position), 0, False
        self._device.seed(rng.derive_seed(*self._step, "transfer", self._channel.rank))

    def seed_transfer(self, batch: object) -> None:
        """Seed the generators for the transfer hooks of the further micro-batch that ``batch`` identifies."""
        if not self._hook_set_seed:
            self.leave_shared()
            self._seed(rng.derive_seed(*self._step, "transfer", batch))

    def seed_start_hooks(self) -> None:
        """Seed Python's and NumPy's generators for batch start hooks that read their batch."""
        rng.seed_python(rng.derive_seed(*self._step, "start hooks"))

    @contextmanager
    def detect_hook_seed(self) -> Iterator[None]:
        """Wrap the batch start hooks. If they set a seed, the step draws from that seed."""
        before = torch.initial_seed()
        yield
        self._hook_set_seed |= torch.initial_seed() != before

    @contextmanager
    def seeded_call(self, batch: object) -> Iterator[int]:
        """Seed one call of the user's step, and yield a seed that all calls of this step share."""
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
        """Switch to a new seed that all ranks share, unless the generators are on a shared seed already."""
        if not self._is_shared:
            self._is_shared, self._reseeds = True, self._reseeds + 1
            seed = rng.derive_seed(*self._step, self._reseeds, self._rank_offset)
            (self._seed_torch if self._in_call else self._seed)(seed)
            self._last_states = self._states()

    def seed_per_rank(self) -> None:
        """Switch torch back to this rank's own seed when a hook or an optimizer returns into the step."""
        if self._is_shared and self._in_call:
            self.leave_shared()
            self._seed_torch(rng.derive_seed(*self._step, self._reseeds, "step", self._channel.rank))

    @contextmanager
    def shared_seed(self) -> Iterator[None]:
        """Run a hook or an optimizer step on the shared seed, even inside a step that optimises manually."""
        was_shared = self._is_shared
        self.seed_shared()
        yield
        if not was_shared:
            self.seed_per_rank()

    @contextmanager
    def rank_seed(self) -> Iterator[None]:
        """Run an optimizer's closure on this rank's own seed, inside `shared_seed`."""
        self.seed_per_rank()
        yield
        self.seed_shared()

    def take_draws(self) -> RandomDraws:
        """Return what hooks and optimizers have drawn from torch since the last call, if ranks may disagree on it."""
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
        """Broadcast rank 0's seeds and step position, so that ranks that have joined draw like the others."""
        self.load_state_dict(self._channel.broadcast("sharing random state", self.state_dict()))

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's seeds and generator states, without communication."""
        return {
            "training": self._training_seed,
            "step": (*self._step, self._reseeds),
            "is_alike": self._is_shared,
            "by_rank": self._is_seeded_by_rank,
            "generators": rng.capture(self._device),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = self.state_dict() | state
        seed, position, self._reseeds = state["step"]
        self._training_seed, self._step, self._is_shared = state["training"], (seed, position), state["is_alike"]
        self._is_seeded_by_rank = state["by_rank"]
        self.restore(state["generators"])

    def restore(self, generators: dict[str, Any]) -> None:
        rng.restore(generators, self._device)
        self.reseed_if_seeded_by_rank()
        self._last_states = self._states() if self._is_shared else []

    @property
    def _rank_offset(self) -> int:
        return self._channel.rank * self._is_seeded_by_rank

    def leave_shared(self) -> None:
        """Leave the shared seed before handling samples. A rank with none calls this too, to reseed equally often."""
        if self._is_shared:
            self._note_draws()
            self._is_shared, self._last_states = False, []

    def _note_draws(self) -> None:
        if self._last_states and (now := self._states()):
            on_cpu, on_device = (
                old is not None and new is not None and not torch.equal(old, new)
                for old, new in zip(self._last_states, now, strict=True)
            )
            is_unlike = on_device or (on_cpu and self._is_seeded_by_rank)
            self._draws = max(self._draws, RandomDraws.PER_RANK if is_unlike else RandomDraws(on_cpu))
            self._last_states = now

    def _states(self) -> list[torch.Tensor | None]:
        """Return the states of torch's generators, or nothing if one seed gives all ranks the same numbers."""
        return [torch.get_rng_state(), self._device.rng_state()] if self.may_disagree else []

    @property
    def may_disagree(self) -> bool:
        """Whether ranks can draw different numbers in shared code, because of the user's seeds or a non-CPU device."""
        return self._world.size > 1 and (self._is_seeded_by_rank or not self._world.has_only_cpus)

    def _seed(self, seed: int) -> None:
        rng.seed_python(seed)
        self._seed_torch(seed)

    def _seed_torch(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        self._device.seed(seed)


def _are_distinct_user_seeds(seeds: list[int]) -> bool:
    return len(set(seeds)) > 1 and max(seeds) < _USER_SEED_LIMIT


def _draw() -> int:
    return int(torch.randint(1 << 62, (), device="cpu"))
