"""Reads the strategy's state from a checkpoint, in any format that a release has written."""

from typing import Any

from lightning_hetero.elastic.checkpoints import KEY, VERSION
from lightning_hetero.lightning import patches


def read_strategy_state(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    """Return the strategy's state in the current format, or ``None`` if the checkpoint has none."""
    state: dict[str, Any] | None = checkpoint.get(KEY)
    if state is None or state["version"] == VERSION:
        return state
    # Version 1 has no metrics or attributes for an epoch's end hooks, so an epoch whose batches are done has ended.
    finished = state["position"]["finished"]
    is_due = not finished and "loops" in checkpoint and patches.was_saved_before_validation(checkpoint)
    position = state["position"] | {"end_hooks_done": finished, "pending": "validation" if is_due else ""}
    generators = {"generators": state["rng"][0]} if state["rng"] else None
    return state | {
        "version": VERSION,
        "position": position,
        "rng": generators,
        "rng_before_hooks": None,
        "user_state": None,
        "local_steps": None,
    }
