"""Reads the run's shared secret, and the setting that turns encryption off."""

import os

TOKEN = "HETERO_TOKEN"
_ENCRYPT = "HETERO_ENCRYPT"


def token() -> bytes:
    """Return the run's secret, without the line ending that a paste or a file from Windows may have added."""
    if not (secret := os.environ.get(TOKEN, "").strip()):
        raise ValueError(
            f"Ranks admit only those that hold the run's secret, and {TOKEN} is not set. Set it to the same random "
            "text for every rank, such as the output of `openssl rand -hex 32`."
        )
    return secret.encode()


def is_encryption_disabled() -> bool:
    """Return whether the user has set HETERO_ENCRYPT=0, which lets tensors cross the network unencrypted."""
    return os.environ.get(_ENCRYPT) == "0"
