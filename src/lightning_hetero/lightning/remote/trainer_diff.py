"""Says which of a Trainer's changes go back to the driver, and which stay on the worker as its data."""

import math
from collections.abc import Sequence
from typing import Any

from torch import nn
from typing_extensions import override

from lightning_hetero.base import serialization
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.remote.messages import AttributeChange
from lightning_hetero.remote.state_diff import IsData, StateDiff

_MAX_BYTES = 1 << 20  # Bytes of a data module's attribute. A larger one is taken for the data itself.


class TrainerDiff(StateDiff):
    def __init__(self, trainer: Trainer, owners: Sequence[Any], datamodule: Any, key: serialization.Key) -> None:
        self._trainer, self._datamodule = trainer, datamodule
        self._loops = set(map(id, patches.loop_parts(trainer)))
        super().__init__([each for each in owners if each is not trainer.strategy], key)

    @override
    def _is_kept(self, change: AttributeChange, obstacle: Exception | None) -> bool:
        if change.owner is self._datamodule:
            # Small attributes are kept too, since they may name this rank's shard.
            return self._key(change.value) is None
        is_data = isinstance(obstacle, IsData) and change.owner is self._trainer.lightning_module
        # A dataset that holds the model would go on with this call's copy of it.
        return is_data and not serialization.contains(
            change.value, lambda each: isinstance(each, nn.Module) and self._key(each)
        )

    @override
    def _is_users(self, owner: Any) -> bool:
        return super()._is_users(owner) and not patches.is_stock(owner)

    @override
    def _is_followed(self, owner: Any, name: str, value: Any) -> bool:
        if id(owner) in self._loops:
            return patches.is_progress(self._trainer, name, value)
        return not patches.is_progress_bar_state(owner, name, value)

    @override
    def _max_bytes(self, owner: Any) -> float:
        return _MAX_BYTES if owner is self._datamodule else math.inf
