"""Gives a joining rank the state of a live one, over the process group and without a file."""

from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset
from torchmetrics import Metric

from lightning_hetero.base import attributes, serialization
from lightning_hetero.base.attributes import Path
from lightning_hetero.base.fingerprint import leaves
from lightning_hetero.comm.payloads import send_payload
from lightning_hetero.elastic import encoding
from lightning_hetero.elastic.commit import CommitProtocol
from lightning_hetero.elastic.late_objects import LateObjects
from lightning_hetero.elastic.own_attributes import OwnAttributes
from lightning_hetero.elastic.per_rank import PerRankState
from lightning_hetero.elastic.sharding import OptimizerSharding
from lightning_hetero.elastic.variables import Variables
from lightning_hetero.engine.user_state import type_name
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.lightning.remote.proxies import Proxy
from lightning_hetero.lightning.resume.epoch import EpochState
from lightning_hetero.lightning.run.loading import LoaderManager
from lightning_hetero.parallel import replicas

_MAX_FUNCTION_SIZE = 1 << 20  # Bytes.
_SENT = ("changed", "settings")


class StateTransfer:
    """Sends a joining rank Lightning's checkpoint, the user's attributes, and the registered parts' state."""

    def __init__(
        self,
        trainer: Trainer,
        commits: CommitProtocol,
        per_rank: PerRankState,
        loading: LoaderManager,
        epoch: EpochState,
        sharding: OptimizerSharding,
        variables: Variables,
    ) -> None:
        self._trainer, self._per_rank, self._loading, self._epoch = trainer, per_rank, loading, epoch
        self._world, self._membership, self._state = commits.world, commits.membership, commits.state
        self._user, self._sharding = per_rank.user_state, sharding
        self.own = OwnAttributes(self._user)
        self._variables = variables
        self._late = LateObjects(variables, lambda: [trainer, trainer.strategy, *trainer.optimizers, *trainer.loggers])
        self._packed: dict[str, Any] | None = None
        self._extras: dict[str, Any] = {}

    def before_first_step(self) -> None:
        """Note what every new worker makes for itself. Later calls do nothing."""
        if not self._variables.is_watching:
            self._variables.start_watching()
            self._late.set_baseline()

    def before_leaving(self, is_first: bool) -> None:
        """Note what ranks that leave keep, where ``is_first`` says that none is absent yet. Blocks for all ranks."""
        self.own.find_own()
        self._variables.before_leaving()
        if is_first:
            self._late.set_baseline()

    def pack(self, **extras: Any) -> None:
        """Collect the state to send. All live ranks call this before the join, since checkpoint hooks may need all."""
        trainer, module = self._trainer, self._trainer.lightning_module
        self._state.synchronize()
        names = replicas.named_parameters(module, trainer.optimizers)
        changed, settings, removed, own = self._attributes()
        variables = self._variables.to_send()
        with self._sharding.omitting_state():
            dumped = patches.dump(trainer)
        self._packed = {
            "lightning": dumped,
            "groups": [[[names[p] for p in group["params"]] for group in o.param_groups] for o in trainer.optimizers],
            "learning": {name: parameter.requires_grad for parameter, name in names.items()},
            "changed": {path: self._encode(each) for path, each in changed.items()},
            "settings": {path: self._encode(each) for path, each in settings.items()},
            "variables": variables._replace(
                values={path: self._encode(each) for path, each in variables.values.items()}
            ),
            "objects": self._late.pack(own | self.own.paths, sends_lists=not self._membership.has_driver),
            "before loaders": self._epoch.values_before_loaders(),
            "removed": removed,
            "extras": extras,
            "kinds": self._kinds(),
            "layers": [path for path, each in self._user.new_objects().items() if isinstance(each, nn.Module)],
            "parts": self._state.transfer_state(),
        }

    def take_extras(self) -> dict[str, Any]:
        """On a new rank, return what rank 0 passed to `pack`."""
        extras, self._extras = self._extras, {}
        return extras

    def discard(self) -> None:
        self._packed = None

    def broadcast(self) -> None:
        """Send the packed state from rank 0 to the new ranks. All ranks call this, and it blocks those involved."""
        world, newcomers = self._world, self._membership.quorum.newcomers
        frozen = self._common_frozen_weights()
        names = {id(tensor): name for name, tensor in frozen.items()}
        if payload := send_payload(
            world, newcomers, lambda: serialization.pack(self._packed, lambda e: names.get(id(e)))
        ):
            state = serialization.unpacker(payload, frozen.get)()
            with world.channel.alone(), self.own.preserved():
                self._load(state)

    def broadcast_alone(self) -> None:
        """Do as `broadcast` does, for a fit that has failed, whose other parts will not adapt to the new ranks."""
        self.broadcast()
        self.discard()
        self._sharding.on_ranks_changed(self._membership.is_joining)

    def _common_frozen_weights(self) -> dict[str, Tensor]:
        """Return the frozen weights that the new ranks already have, and so are not sent. Blocks for all ranks."""
        world, newcomers = self._world, self._membership.quorum.newcomers
        own = {
            name: each.detach()
            for name, each in self._trainer.lightning_module.named_parameters()
            if not each.requires_grad
        }
        if world.rank == 0 and self._packed:
            packed = self._packed["lightning"]["unedited"]["state_dict"]
            own = {name: packed[name] for name in own if name in packed}
        elif world.rank not in newcomers:
            own = {}
        sums = {
            name: (each.shape, *sums)
            for (name, each), sums in zip(own.items(), replicas.checksums(own.values()), strict=True)
        }
        everyone = world.channel.exchange("comparing models", sums)
        return {
            name: own[name]
            for name in own
            if all(everyone[rank].get(name) == everyone[0].get(name) for rank in newcomers)
        }

    def _load(self, state: dict[str, Any]) -> None:
        """Load the received state on a joining rank. Raise `ValueError` if its model cannot be made to match."""
        trainer = self._trainer
        module = trainer.lightning_module
        self._late.load(state["objects"])
        named = {name: each for each, name in replicas.named_parameters(module, trainer.optimizers).items()}
        if mismatched := sorted(named.keys() ^ state["learning"].keys()):
            raise ValueError(f"The model has gained or lost {mismatched[0]} since the fit began.")
        for name, parameter in named.items():
            parameter.requires_grad_(state["learning"][name])
        for optimizer, groups in zip(trainer.optimizers, state["groups"], strict=True):
            # Fine-tuning adds groups as it goes. Their settings come with the optimizer's state.
            optimizer.param_groups[:] = [{"params": [named[name] for name in group]} for group in groups]
        changed, settings = (
            {path: self._decode(*each) for path, each in self.own.shared(state[key]).items()} for key in _SENT
        )
        # A rank that has sat out has its loaders, and knows which attributes are its own.
        is_new = self._membership.has_driver
        self._per_rank.adopt(changed, is_new, is_needed=is_new)
        self.own.remove(state["removed"])
        self._extras = state["extras"]
        self._user.set(settings)
        own = self._kinds()
        if missing := [path for path in state["layers"] if attributes.find(self._user.owners(), path) is None]:
            raise ValueError(
                f"The fit has made {'.'.join(map(str, missing[0][1:]))}, which cannot be sent to another rank."
            )
        for what, kind in state["kinds"].items():
            if own.get(what, kind) != kind:
                raise ValueError(f"The fit has replaced {what} by a {kind}, which cannot be sent to another rank.")
        self._sharding.close()  # A rank that has sat out gets its shards anew, as one that joins does.
        for name, buffer in module.named_buffers():
            sent = state["lightning"]["unedited"]["state_dict"].get(name, buffer)
            if sent.shape != buffer.shape:
                buffer.data = buffer.new_empty(sent.shape)
        patches.load(trainer, state["lightning"])
        self._user.set(self.own.shared(state["before loaders"]))
        self._state.load_transfer(state["parts"])
        if is_new:
            patches.set_up_loaders_on_join(trainer, self._loading.reusing)
        patches.set_sampler_epoch(trainer)
        # The loaders may have new datasets.
        self._user.set(changed | settings)
        values = {path: self._decode(*each) for path, each in state["variables"].values.items()}
        self._variables.receive(state["variables"]._replace(values=values))
        self._state.finish_transfer(state["parts"])

    def _attributes(self) -> tuple[dict[Path, Any], dict[Path, Any], set[Path], set[Path]]:
        """Return the changed, the other and the removed attributes of all ranks, and the per-rank paths. Blocks."""
        user = self._user
        owners, first_data_owner, values = user.owners(), len(user.model_and_callbacks()), user.values()
        changed = user.changed(values) | {path: each for path, each in values.items() if path in self.own.changed}

        def is_setting(path: Path, value: Any) -> bool:
            # A model's own number may have come from a broadcast, which a rank that starts alone has missed.
            is_number = len(path) == 2 and isinstance(value, int | float)
            return isinstance(value, np.ndarray) or (
                path[0] < first_data_owner and (is_number or isinstance(value, Tensor))
            )

        settings = {path: each for path, each in values.items() if path not in changed and is_setting(path, each)}
        own = user.differing(changed | settings) | self.own.changed_in_validation
        functions = {path: each for path, each in user.new_objects().items() if callable(each)}
        return (
            {path: each for path, each in changed.items() if path not in own},
            {path: each for path, each in functions.items() if _is_self_contained(each, owners)}
            | {path: each for path, each in settings.items() if path not in own},
            self.own.changed - values.keys() - user.new_objects().keys(),
            own,
        )

    def _encode(self, value: Any) -> tuple[Any, bool]:
        """Encode tensors as a checkpoint does, noting which belong on the device. Also return whether it encoded."""
        if any(isinstance(each, Tensor) for each in leaves(value)):
            with suppress(encoding.NotStorable):
                return encoding.encode(value, self._trainer.strategy.root_device), True
        return value, False

    def _decode(self, value: Any, is_encoded: bool) -> Any:
        return encoding.decode(value, self._trainer.strategy.root_device) if is_encoded else value

    def _kinds(self) -> dict[str, str]:
        """Return the type names of the layers, functions, optimizers and schedulers, whose state fits no other type."""
        found = attributes.walk(self._user.model_and_callbacks())
        named = {".".join(map(str, path[1:])): value for path, value, _ in found if callable(value) and not path[0]}
        named |= {f"scheduler {n}": each.scheduler for n, each in enumerate(self._trainer.lr_scheduler_configs)}
        named |= {f"optimizer {n}": each for n, each in enumerate(self._trainer.optimizers)}
        return {what: type_name(each) for what, each in named.items()}


def _is_self_contained(function: Any, owners: list[Any]) -> bool:
    """Return whether a loss function, a transform or the like is small and shares nothing, so that it can be sent."""
    held = set(map(id, owners)) - {id(None)}

    def is_shared(each: Any) -> bool:
        return id(each) in held or issubclass(type(each), nn.Parameter | Dataset | Metric | Proxy)

    try:
        return (
            not serialization.contains(function, is_shared) and serialization.pack(function).size < _MAX_FUNCTION_SIZE
        )
    except Exception:
        return False
