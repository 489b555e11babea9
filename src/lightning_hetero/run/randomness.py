"""The ranks' global random generators: alike while they build things, different while they compute."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightning_hetero.comm.channel import Channel
from lightning_hetero.devices import Device, rng


class Randomness:
    """Every method is called on all ranks together."""

    def __init__(self, channel: Channel, device: Device) -> None:
        self._channel, self._device = channel, device
        # Without moving the generator, so that layers made in `setup` start as they do in one process.
        with torch.random.fork_rng(devices=[]):
            own = (int(os.environ.get("PL_GLOBAL_SEED", 0)), rng.derive_seed(_draw()))
        self.shuffle_seed, self.seed = channel.broadcast("starting", own)

    def align(self) -> None:
        """Take rank 0's state, so that splits and synthetic data come out the same even when unseeded."""
        rng.restore(self._channel.broadcast("sharing random state", rng.capture()))

    @contextmanager
    def aligned(self) -> Iterator[None]:
        own = rng.capture()
        self.align()
        yield
        if self._channel.rank:
            rng.restore(own)

    def diverge(self) -> None:
        """Give each rank its own noise, derived from the state that they share."""
        seed = rng.derive_seed(_draw(), self._channel.rank)
        if self._channel.rank:
            rng.seed_host(seed)
            torch.manual_seed(seed)

    def reseed(self, number: int, step: int) -> None:
        """Give a rank that has joined noise of its own. No other rank takes part."""
        rng.seed_host(seed := rng.derive_seed(self.seed, "joined", number, step))
        torch.manual_seed(seed)

    def gather(self) -> list[dict[str, Any]]:
        return self._channel.exchange("saving a checkpoint", rng.capture(self._device))

    def load(self, states: list[dict[str, Any]]) -> None:
        """Take saved states. A rank that the checkpoint did not have derives its own from rank 0's."""
        rank = self._channel.rank
        if states:
            rng.restore(states[rank if rank < len(states) else 0], self._device)
            if rank >= len(states):
                self.diverge()


def _draw() -> int:
    return int(torch.randint(1 << 62, (), device="cpu"))
