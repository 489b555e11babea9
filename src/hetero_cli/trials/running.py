"""Running a trial in a process of its own, and getting its result back."""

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

from hetero_cli.node_commands import exit_in_order
from hetero_cli.placement import Placement

_RESULT = "result.json"
_LAST_LINES = 25


class TrialFinished(BaseException):
    """Raised on every rank to end a fit, with the result."""


class TrialError(Exception):
    """A trial gave no result. It holds the end of its output."""


def save(result: dict[str, Any], folder: str) -> None:
    """Any number of ranks may save the same result."""
    (own := Path(folder, f"{os.getpid()}.part")).write_text(json.dumps(result))
    own.replace(Path(folder, _RESULT))


def last_call(fit: Callable[..., None], folder: str) -> Callable[..., None]:
    """Once ``fit`` is measured, the process ends. The script's ``finally`` might save over a trained model."""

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
    """With ``timing``, the script's first fit is timed. Without, the script gets a folder to `save` its result in."""
    with tempfile.TemporaryDirectory(prefix="hetero-") as folder, tempfile.TemporaryFile("a+", errors="replace") as log:
        if timing:
            command = placement.command(
                script, arguments, trial=timing | {"folder": folder, "is_on_ray": bool(placement.address)}
            )
        else:
            command = placement.command(script, [*arguments, folder])
        signal.signal(signal.SIGTERM, exit_in_order)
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
