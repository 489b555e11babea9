"""This module runs a trial in a subprocess, and returns its result."""

import atexit
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import wraps
from pathlib import Path
from typing import Any, NoReturn

from hetero_cli.node_commands import exit_on_signal
from hetero_cli.placement import Placement
from hetero_cli.trials import overlay

_RESULT = "result.json"
_LAST_LINES = 25


class TrialFinished(BaseException):
    """Every rank raises this exception to end a fit. Its argument is the result."""


class TrialError(Exception):
    """This error means that a trial gave no result. Its message is the end of the trial's output."""


def save(result: dict[str, Any], folder: str) -> None:
    """Write the result atomically, so that any number of ranks may save it."""
    (own := Path(folder, f"{os.getpid()}.part")).write_text(json.dumps(result))
    own.replace(Path(folder, _RESULT))


def exit_after_trial(fit: Callable[..., None], folder: str) -> Callable[..., None]:
    """Wrap ``fit`` to save the trial's result and exit."""

    @wraps(fit)
    def fit_and_end(*args: Any, **kwargs: Any) -> None:
        try:
            return fit(*args, **kwargs)
        except TrialFinished as result:
            save(result.args[0], folder)
        exit_now()

    return fit_and_end


def exit_now() -> NoReturn:
    """End the process without the rest of the script, whose ``finally`` might overwrite a trained model."""
    atexit._run_exitfuncs()
    os._exit(0)


def run(placement: Placement, script: str, arguments: Sequence[str], trial: dict[str, Any] | None) -> dict[str, Any]:
    """Run a script as a ``trial``, whose "kind" is "timing" or "updates", and return its result.

    Without a ``trial`` the script must call `save` itself, and its last argument is the folder for that.
    """
    with tempfile.TemporaryDirectory(prefix="hetero-") as folder, tempfile.TemporaryFile("a+", errors="replace") as log:
        if trial:
            command = placement.command(
                script, arguments, trial=trial | {"folder": folder, "is_on_ray": bool(placement.address)}
            )
        else:
            command = placement.command(script, [*arguments, folder])
        signal.signal(signal.SIGTERM, exit_on_signal)
        with ExitStack() as stack:
            processes = []
            stack.callback(overlay.remove_new_files, folder)
            for variables in _environments(trial or {}):
                options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                processes.append(stack.enter_context(subprocess.Popen(command, env=os.environ | variables, **options)))
                stack.callback(processes[-1].terminate)
            code = processes[0].wait()
        if code or not (path := Path(folder, _RESULT)).exists():
            log.seek(0)
            ending = "\n".join(log.read().splitlines()[-_LAST_LINES:])
            raise TrialError(ending if code else f"{ending}\nThe script ended without training.")
        result: dict[str, Any] = json.loads(path.read_text())
        return result


def _environments(trial: dict[str, Any]) -> list[dict[str, str]]:
    """Return the variables of each process to start. Only "ddp" cannot start its own ranks under the trial."""
    seeds = {"PL_GLOBAL_SEED": "0", "PYTHONHASHSEED": "0"} if trial.get("kind") == "updates" else {}
    ranks = [{"LOCAL_RANK": str(rank), "OMP_NUM_THREADS": "1"} for rank in range(trial.get("ddp_ranks", 0))]
    return [seeds | each for each in ranks or [{}]]
