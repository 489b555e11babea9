"""This module runs a trial in a subprocess, and returns its result."""

import atexit
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

from hetero_cli.node_commands import exit_on_signal
from hetero_cli.placement import Placement

_RESULT = "result.json"
_LAST_LINES = 25


class TrialFinished(BaseException):
    """Every rank raises this exception to end a timed fit. Its argument is the result."""


class TrialError(Exception):
    """This error means that a trial gave no result. Its message is the end of the trial's output."""


def save(result: dict[str, Any], folder: str) -> None:
    """Write the result atomically, so that any number of ranks may save it."""
    (own := Path(folder, f"{os.getpid()}.part")).write_text(json.dumps(result))
    own.replace(Path(folder, _RESULT))


def exit_after_trial(fit: Callable[..., None], folder: str) -> Callable[..., None]:
    """Wrap ``fit`` to exit once it has been timed, since the script's ``finally`` might overwrite a trained model."""

    @wraps(fit)
    def fit_and_end(*args: Any, **kwargs: Any) -> None:
        try:
            return fit(*args, **kwargs)
        except TrialFinished as result:
            save(result.args[0], folder)
        atexit._run_exitfuncs()
        os._exit(0)

    return fit_and_end


def run(placement: Placement, script: str, arguments: Sequence[str], timing: dict[str, Any] | None) -> dict[str, Any]:
    """Run a script and return its result. ``timing`` times its first fit; without it, the script must call `save`.

    The folder for `save` is the script's last argument.
    """
    with tempfile.TemporaryDirectory(prefix="hetero-") as folder, tempfile.TemporaryFile("a+", errors="replace") as log:
        if timing:
            command = placement.command(
                script, arguments, trial=timing | {"folder": folder, "is_on_ray": bool(placement.address)}
            )
        else:
            command = placement.command(script, [*arguments, folder])
        signal.signal(signal.SIGTERM, exit_on_signal)
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process:
            try:
                process.wait()
            finally:
                process.terminate()
        if process.returncode or not (path := Path(folder, _RESULT)).exists():
            log.seek(0)
            ending = "\n".join(log.read().splitlines()[-_LAST_LINES:])
            raise TrialError(ending if process.returncode else f"{ending}\nThe script ended without a call of `fit`.")
        result: dict[str, Any] = json.loads(path.read_text())
        return result
