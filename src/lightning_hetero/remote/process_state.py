"""Copies the process-wide settings of a script, such as its environment and torch's flags, to a worker."""

import logging
import os
import sys
import warnings
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

import torch

from lightning_hetero.devices import rng

_FORWARDED = ("PL_", "CUBLAS_WORKSPACE_CONFIG", "HETERO_ENCRYPT")
_OWN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "NODE_RANK", "HETERO_TOKEN", "PYTHONPATH", "OMP_NUM_THREADS")
_BACKEND_FLAGS = (
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.allow_tf32",
    "mkldnn.enabled",
    "fp32_precision",
    "cuda.matmul.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
)


class ProcessEnvironment(NamedTuple):
    """The working folder, variables and arguments, which a module may read as it is imported."""

    folder: str
    variables: dict[str, str]
    arguments: list[str]


class GlobalSettings(NamedTuple):
    """The random state, and the global settings of torch, warnings and logging."""

    random: dict[str, Any]
    dtype: torch.dtype
    matmul: str | None
    deterministic: tuple[bool, bool]
    backend_flags: dict[str, Any]
    filters: list[Any]
    levels: dict[str, int]
    safe_globals: list[Any]


def capture_environment(same_machine: bool) -> ProcessEnvironment:
    """Return the driver's environment for a worker. A worker on another machine gets only a few variables."""
    variables = {k: v for k, v in os.environ.items() if k.startswith(_FORWARDED) or (same_machine and k not in _OWN)}
    return ProcessEnvironment(os.getcwd(), variables, list(sys.argv))


def apply_environment(new: ProcessEnvironment, last: ProcessEnvironment | None, keep_folder: bool) -> None:
    """Apply the driver's environment on a worker, and unset the variables that only the ``last`` call had."""
    if not keep_folder and os.path.isdir(new.folder):
        os.chdir(new.folder)
    for name in last.variables.keys() - new.variables.keys() if last else ():
        os.environ.pop(name, None)
    os.environ.update(new.variables)
    sys.argv = new.arguments


def capture() -> GlobalSettings:
    matmul = None
    # torch refuses to give the older settings once the newer have been used.
    with suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    return GlobalSettings(
        rng.capture(),
        torch.get_default_dtype(),
        matmul,
        (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        _backend_flags(),
        [each for each in warnings.filters if each[2].__module__.startswith(("builtins", "lightning", "torch"))],
        {name: each.level for name, each in loggers.items() if isinstance(each, logging.Logger) and each.level},
        [each for each in torch.serialization.get_safe_globals() if _is_the_users(each)],
    )


def apply(settings: GlobalSettings) -> None:
    torch.set_default_dtype(settings.dtype)
    if settings.matmul:
        torch.set_float32_matmul_precision(settings.matmul)
    torch.use_deterministic_algorithms(settings.deterministic[0], warn_only=settings.deterministic[1])
    for path, value in settings.backend_flags.items():
        if _backend_flags().get(path, value) != value:
            *owners, name = path.split(".")
            setattr(reduce(getattr, owners, torch.backends), name, value)
    warnings.resetwarnings()
    warnings.filters[:] = settings.filters  # type: ignore[index]
    for name, level in settings.levels.items():
        logging.getLogger(name).setLevel(level)
    if logging.root.level < logging.WARNING:
        logging.basicConfig()
    torch.serialization.add_safe_globals(settings.safe_globals)
    # The seed also reaches the generators of this machine's devices.
    torch.manual_seed(rng.derive_seed(settings.random["torch"].numpy().tobytes().hex()))
    rng.restore(settings.random)


def _backend_flags() -> dict[str, Any]:
    found = {}
    for path in _BACKEND_FLAGS:
        with suppress(AttributeError, RuntimeError):
            found[path] = reduce(getattr, path.split("."), torch.backends)
    return found


def _is_the_users(allowed: Any) -> bool:
    """Return whether the user added this safe global. torch adds its own classes as its modules are imported."""
    name = getattr(allowed[0] if isinstance(allowed, tuple) else allowed, "__module__", "")
    return name in sys.modules and not name.startswith("torch.")
