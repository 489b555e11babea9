"""Validate and hold the strategy's arguments."""

import difflib
import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import wraps
from numbers import Integral, Real
from typing import ParamSpec

from lightning_hetero.base.sizes import parse_bytes
from lightning_hetero.comm.backends import BACKENDS
from lightning_hetero.parallel.local.sync import refusal
from lightning_hetero.parallel.methods import LOCAL_METHODS, SYNC_METHODS

P = ParamSpec("P")

_LONGEST = timedelta(days=10)  # Twice as much must fit the 32 bits in which sockets count milliseconds.
_LEAST_MEMORY = 1000  # Bytes. A smaller number is meant in some other unit.


@dataclass(frozen=True)
class Settings:
    global_batch_size: int | None
    shares: tuple[float, ...] | None
    max_batch_size: int | tuple[int | None, ...] | None
    loss_reduction: str
    stream: str
    timeout: timedelta
    process_group_backend: str | None
    compression: str | None
    sharding: str
    max_memory: int | tuple[int | None, ...] | None
    local_steps: int | str

    @classmethod
    def of(
        cls,
        global_batch_size: int | None,
        shares: Sequence[float] | None,
        max_batch_size: int | Sequence[int | None] | None,
        loss_reduction: str,
        stream: str,
        timeout: timedelta | float,
        backend: str | None,
        compression: str | None,
        sharding: str,
        max_memory: float | str | Sequence[float | str | None] | None,
        local_steps: int | str = 1,
    ) -> "Settings":
        """Return the settings for a strategy's arguments, as the user has written them."""
        if sys.platform == "win32":
            raise RuntimeError(
                "strategy='hetero' does not run on Windows, whose torch lacks parts of torch.distributed. "
                "Run it in WSL 2, which can use an NVIDIA GPU."
            )
        return cls(
            global_batch_size,
            checked_shares(shares),
            tuple(max_batch_size) if isinstance(max_batch_size, Sequence) else max_batch_size,
            loss_reduction,
            stream,
            checked_timeout(timeout),
            backend,
            None if compression == "none" else compression,
            sharding,
            checked_memory(max_memory),
            local_steps,
        )

    def __post_init__(self) -> None:
        size = self.global_batch_size
        if not _is_size(size):
            raise ValueError(f"global_batch_size must be a whole number, 1 or more, but it is {size!r}.")
        if not all(map(_is_size, self.caps(1))):
            raise ValueError(
                "max_batch_size must be a whole number, 1 or more, or a list with one of those or None for each "
                f"rank, but it is {self.max_batch_size!r}."
            )
        _check_choice("loss_reduction", self.loss_reduction, ("mean", "sum"))
        _check_choice("stream", self.stream, ("shared", "sharded"))
        _check_choice("process_group_backend", self.process_group_backend, (None, *BACKENDS))
        _check_choice("compression", self.compression, tuple(SYNC_METHODS))
        _check_choice("sharding", self.sharding, ("auto", "optimizer", "none"))
        if self.local_steps != "auto" and (self.local_steps is None or not _is_size(self.local_steps)):
            raise ValueError(
                f"local_steps must be a whole number, 1 or more, or 'auto', but it is {self.local_steps!r}."
            )
        if self.has_local_steps and self.sharding == "optimizer":
            why = "sharding='optimizer' leaves no rank the whole state that it needs to step alone"
            raise ValueError(refusal(why, "Leave one of the two unset"))
        if self.has_local_steps and self.compression not in LOCAL_METHODS:
            why = f"compression={self.compression!r} works on gradients, and local steps send weights"
            raise ValueError(refusal(why, "Pass compression='bf16', or leave one of the two unset"))

    @property
    def has_local_steps(self) -> bool:
        """Whether the ranks may take local steps."""
        return self.local_steps != 1

    def caps(self, size: int) -> tuple[int | None, ...]:
        """Return the most samples that each of ``size`` ranks may hold at once."""
        return self.max_batch_size if isinstance(self.max_batch_size, tuple) else (self.max_batch_size,) * size

    def memory_limits(self, size: int) -> tuple[int | None, ...]:
        """Return the most bytes that each of ``size`` ranks may use."""
        return self.max_memory if isinstance(self.max_memory, tuple) else (self.max_memory,) * size

    @property
    def has_per_rank_values(self) -> bool:
        """Whether some setting has one value for each starting rank, and so has none for a rank that joins."""
        return any(isinstance(each, tuple) for each in (self.shares, self.max_batch_size, self.max_memory))

    def for_slots(self, slots: Sequence[int]) -> "Settings":
        """Return the settings for the ranks in these starting ``slots``. If none has a share, all get equal ones."""
        shares, caps = self.shares and tuple(self.shares[slot] for slot in slots), self.max_batch_size
        limits = self.max_memory
        return replace(
            self,
            shares=shares if shares is None or any(shares) else (1.0,) * len(slots),
            max_batch_size=tuple(caps[slot] for slot in slots) if isinstance(caps, tuple) else caps,
            max_memory=tuple(limits[slot] for slot in slots) if isinstance(limits, tuple) else limits,
        )

    def check_world(self, size: int) -> None:
        if len(caps := self.caps(size)) != size:
            raise ValueError(f"max_batch_size has {len(caps)} numbers for {size} rank(s). Pass one, or one a rank.")
        if len(limits := self.memory_limits(size)) != size:
            raise ValueError(f"max_memory has {len(limits)} values for {size} rank(s). Pass one, or one a rank.")
        if self.shares is not None and len(self.shares) != size:
            raise ValueError(
                f"There are {len(self.shares)} shares for {size} rank(s). Pass one share a rank, or leave "
                "shares unset to have them measured."
            )

    def check_agreement(self, everyone: Sequence["Settings"]) -> None:
        for rank, theirs in enumerate(everyone):
            for name, value in vars(theirs).items():
                if value != (first := getattr(everyone[0], name)):
                    raise ValueError(
                        f"{name} is {first!r} on rank 0 but {value!r} on rank {rank}. Pass the same on all."
                    )


def checked_shares(shares: Sequence[float] | None) -> tuple[float, ...] | None:
    if shares is None:
        return None
    is_list = hasattr(shares, "__len__") and not isinstance(shares, Mapping | Set | bytes)
    if not is_list or not all(isinstance(share, Real) and 0 <= share < math.inf for share in shares):
        raise ValueError(
            f"shares must be a list of numbers, one a rank and none negative, such as [3, 1], but it is {shares!r}."
        )
    if not any(shares):
        raise ValueError(f"shares is {shares!r}, which leaves no rank to train. Make at least one positive.")
    return tuple(map(float, shares))


def checked_memory(given: float | str | Sequence[float | str | None] | None) -> int | tuple[int | None, ...] | None:
    def in_bytes(amount: object) -> int | None:
        count = parse_bytes(amount) if isinstance(amount, str) else amount
        if amount is not None and not (isinstance(count, Real) and _LEAST_MEMORY <= float(count) < math.inf):
            raise ValueError(
                'max_memory must be an amount with a unit, such as "6GB" or "512MiB", or a list with one of those or '
                f"None (in YAML, null) for each rank, but it is {given!r}."
            )
        return int(float(count)) if isinstance(count, Real) else None

    return (
        tuple(map(in_bytes, given)) if isinstance(given, Sequence) and not isinstance(given, str) else in_bytes(given)
    )


def checked_timeout(timeout: timedelta | float) -> timedelta:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not seconds > 0:
        raise ValueError(
            f"timeout must be a positive timedelta or number of seconds, such as timedelta(minutes=5) or 300, but it "
            f"is {timeout!r}."
        )
    return timedelta(seconds=min(float(seconds), _LONGEST.total_seconds()))


def explain_unknown_arguments(init: Callable[P, None]) -> Callable[P, None]:
    """Make ``init`` explain unknown keywords, such as DDP's. Its signature is kept, since LightningCLI reads it."""
    known = inspect.signature(init).parameters

    @wraps(init)
    def checked(*args: P.args, **kwargs: P.kwargs) -> None:
        if unknown := [name for name in kwargs if name not in known]:
            close = difflib.get_close_matches(unknown[0], known, 1, cutoff=0.8)
            remedy = "Leave it out: no DistributedDataParallel is used, and unused parameters need no flag."
            raise TypeError(
                f"HeteroStrategy takes no {unknown[0]}. " + (f"Did you mean {close[0]}?" if close else remedy)
            )
        init(*args, **kwargs)

    return checked


def _is_size(value: object) -> bool:
    return value is None or (isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1)


def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but it is {value!r}.")
