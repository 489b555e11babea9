"""The global random generators of Python, NumPy and torch, handled as one."""

import hashlib
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from lightning_hetero.devices.base import Device


def derive_seed(*parts: object) -> int:
    """Return a 32-bit seed that is the same on every rank and platform for the same ``parts``."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())


def capture(device: Device | None = None) -> dict[str, Any]:
    """Return the global generators' and ``device``'s states, in a form that ``weights_only=True`` can load."""
    name, keys, *rest = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (name, torch.from_numpy(np.asarray(keys, dtype=np.int64)), *rest),
        "torch": torch.get_rng_state(),
    }
    if device is not None and (own := device.rng_state()) is not None:
        state[device.kind] = own
    return state


def restore(state: dict[str, Any], device: Device | None = None) -> None:
    name, keys, *rest = state["numpy"]
    random.setstate(state["python"])
    np.random.set_state((name, keys.numpy().astype(np.uint32), *rest))
    torch.set_rng_state(state["torch"])
    if device is not None and device.kind in state:
        device.set_rng_state(state[device.kind])


def lightning_seed() -> int:
    """Return the seed that was passed to ``seed_everything``, or 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def seed_python(seed: int) -> None:
    """Seed Python's generator and NumPy's."""
    random.seed(seed)
    np.random.seed(seed)


def seed_host(seed: int) -> None:
    """Seed Python's generator, NumPy's and torch's CPU generator, but no GPU's."""
    seed_python(seed)
    torch.default_generator.manual_seed(seed)


class PrivateRandomness:
    """A separate stream of random numbers for code that uses the global generators."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._state: dict[str, Any] | None = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Swap this stream into the global CPU generators on entry, and restore their own states on exit."""
        outer = capture()
        if self._state is None:
            seed_host(self._seed)
        else:
            restore(self._state)
        try:
            yield
        finally:
            self._state = capture()
            restore(outer)
