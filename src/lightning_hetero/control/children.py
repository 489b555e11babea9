"""The other ranks on this machine, as processes that its first rank started."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil

from lightning_hetero.control.command import Command

# Lightning sets this after CUDA is initialised, too late to affect this process. Children get the value from this
# process's start, so that all ranks number the GPUs alike.
_GPU_ORDER = "CUDA_DEVICE_ORDER"


class Children:
    """They share this process's terminal, so that Ctrl-C reaches all of them."""

    def __init__(self, command: Command, environments: Mapping[int, Mapping[str, str]]) -> None:
        self.command = command
        inherited = {name: value for name, value in os.environ.items() if name != _GPU_ORDER}
        inherited |= {name: value for name, value in psutil.Process().environ().items() if name == _GPU_ORDER}
        self._processes = {
            rank: subprocess.Popen(
                command.arguments,
                cwd=command.cwd,
                env={**inherited, **environment},
                stdin=subprocess.DEVNULL,
            )
            for rank, environment in environments.items()
        }
        self._leavers: list[subprocess.Popen[bytes]] = []

    def regroup(self, staying: Sequence[int]) -> None:
        """Number each rank by its position in ``staying``. The others no longer count, but are still reaped."""
        self._leavers += [process for rank, process in self._processes.items() if rank not in staying]
        self._processes = {staying.index(rank): each for rank, each in self._processes.items() if rank in staying}

    def exit_codes(self) -> dict[int, int]:
        """The exit code of each rank that has ended."""
        for process in self._leavers:
            process.poll()
        codes = {rank: process.poll() for rank, process in self._processes.items()}
        return {rank: code for rank, code in codes.items() if code is not None}

    def running(self) -> bool:
        return len(self.exit_codes()) < len(self._processes)

    def kill(self) -> None:
        for process in [*self._processes.values(), *self._leavers]:
            if process.poll() is None:
                kill_descendants(process.pid)
                process.kill()
                process.wait()


def kill_descendants(pid: int) -> None:
    """Kill what ``pid`` started. Loader workers would outlive a killed parent by seconds."""
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                process.kill()


def describe_exit(rank: int, code: int) -> str:
    if code == 0:
        return (
            f"rank {rank} exited with code 0 while the others were still in the Trainer. "
            "Make each call of the Trainer on every rank."
        )
    return f"rank {rank} {describe_ending(code)}"


def describe_ending(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}. Its own error, if it had one, is printed above."
    hint = " The system does that when it runs out of memory." if -code == signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-code).name}.{hint}"
