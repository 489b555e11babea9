"""Giving a rank that joins the state of a live one. It travels from rank to rank, and through no file."""

import copy
import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import Dataset, Subset
from torchmetrics import Metric

from lightning_hetero import compat
from lightning_hetero.comm.slots import as_tensor
from lightning_hetero.devices import rng
from lightning_hetero.engine import attributes
from lightning_hetero.engine.attributes import Path
from lightning_hetero.recovery.tallies import Tallies
from lightning_hetero.remote import parcel
from lightning_hetero.remote.worker.proxies import Proxy
from lightning_hetero.sync import replicas

if TYPE_CHECKING:
    from lightning_hetero.run.parts import Run


_LARGEST_FUNCTION = 1 << 20  # Bytes.


class Handover:
    def __init__(self, trainer: compat.Trainer, run: "Run") -> None:
        self._trainer, self._run = trainer, run
        self.tallies = Tallies(run.world.channel, self._computing)
        self._at_start: dict[Path, Any] = {}
        self._before_loaders: dict[Path, Any] = {}
        self._packed: dict[str, Any] | None = None

    def note_start(self) -> None:
        """What is set by now may be this machine's own, such as a path, and a new rank sets it for itself."""
        found = attributes.walk(self._owners())
        self._at_start = self._plain() | {path: value for path, value, _ in found if callable(value)}

    def note_loaders(self) -> None:
        """Before the training loaders are asked for. A new rank asks again, and the hook may count its calls."""
        if self._trainer.reload_dataloaders_every_n_epochs:
            self._before_loaders = self._plain()

    def pack(self) -> None:
        """Called on all ranks before the new ones join, since users' checkpoint hooks may involve all ranks."""
        trainer, run = self._trainer, self._run
        steps, module = run.loops["train"].steps, trainer.lightning_module
        assert steps is not None
        names = replicas.named_parameters(module, trainer.optimizers)
        found = self._attributes(saved={*map(id, names), *map(id, replicas.named_buffers(module))})
        before = self._before_loaders
        self._packed = {
            "lightning": compat.dump(trainer),
            "groups": [[[names[p] for p in group["params"]] for group in o.param_groups] for o in trainer.optimizers],
            "learning": {name: parameter.requires_grad for parameter, name in names.items()},
            "attributes": found,
            "before loaders": self._changed(before) | {path: before[path] for path in before.keys() & found.keys()},
            "kinds": self._kinds(),
            "tallies": self.tallies.state_dict(),
            "progress": run.resume.progress.handover(steps),
            "plateau": run.resume.plateau.state_dict(),
            "global batch": run.loading.global_batch.state_dict(),
            "seeds": (run.randomness.shuffle_seed, run.randomness.seed, run.loading.drawn_from),
        }

    def discard(self) -> None:
        self._packed = None

    def pass_on(self) -> None:
        """From rank 0 to the ranks that have just joined. Called on all ranks."""
        world, newcomers = self._run.world, self._run.membership.lineup.newcomers
        with self._run.membership.connecting():
            group = world.among([0, *newcomers])
        if group is None:
            return
        if world.rank == 0:
            for piece in parcel.pack(self._packed).pieces():
                dist.broadcast(torch.tensor([len(piece)], device="cpu"), 0, group)
                dist.broadcast(as_tensor(piece), 0, group)
        else:
            state = parcel.unpacker(parcel.read(parcel.filler(_pieces(group))))()
        dist.barrier(group)
        dist.destroy_process_group(group)
        if world.rank:
            with world.channel.alone():
                self._take(state)

    def _take(self, state: dict[str, Any]) -> None:
        trainer, run = self._trainer, self._run
        module = trainer.lightning_module
        named = {name: each for each, name in replicas.named_parameters(module, trainer.optimizers).items()}
        if odd := sorted(named.keys() ^ state["learning"].keys()):
            raise ValueError(f"The model has gained or lost {odd[0]} since the fit began.")
        for name, parameter in named.items():
            parameter.requires_grad_(state["learning"][name])
        for optimizer, groups in zip(trainer.optimizers, state["groups"], strict=True):
            # Fine-tuning adds groups as it goes. Their settings come with the optimizer's state.
            optimizer.param_groups[:] = [{"params": [named[name] for name in group]} for group in groups]
        device = trainer.strategy.root_device
        attributes.scatter(self._owners(), state["attributes"], device)
        own = self._kinds()
        for what, kind in state["kinds"].items():
            if own.get(what, kind) != kind:
                raise ValueError(f"The fit has replaced {what} by a {kind}, which a new worker cannot take over.")
        compat.load(trainer, state["lightning"])
        attributes.scatter(self._owners(), state["before loaders"], device)
        run.loading.global_batch.load_state_dict(state["global batch"])
        run.randomness.shuffle_seed, run.randomness.seed, drawn_from = state["seeds"]
        rng.restore(drawn_from)
        compat.begin_epoch_again(trainer, run.loading.answering_with)
        # The loaders may have new datasets.
        attributes.scatter(self._owners(), state["attributes"], device)
        steps = run.loops["train"].steps
        assert steps is not None
        run.resume.progress.take_over(state["progress"], steps)
        run.resume.plateau.load_state_dict(state["plateau"])
        self.tallies.load_state_dict(state["tallies"])

    def _attributes(self, saved: set[int]) -> dict[Path, Any]:
        """What the ranks have in common, beyond a checkpoint. Blocks."""
        owners, computing = self._owners(), len(self._computing())
        tensors: dict[Path, Any] = {}
        functions = {}
        for path, value, _ in attributes.walk(owners):
            if isinstance(value, Tensor):
                tensors |= {path: value} if path[0] < computing and id(value) not in saved else {}
            elif callable(value) and self._at_start.get(path) is not value and _stands_alone(value, owners):
                functions[path] = value
        found = self._changed(self._plain()) | tensors
        own = self.tallies.own_to_a_rank(found, self._run.loops["train"].seen)
        if self._run.world.size == 1:
            self._run.display.copied(found.keys() & self.tallies.changed().keys() - own)
        return functions | {path: value for path, value in found.items() if path not in own}

    def _plain(self) -> dict[Path, Any]:
        found = attributes.walk(self._owners())
        return {path: copy.copy(value) for path, value, _ in found if attributes.is_plain(value)}

    def _changed(self, values: dict[Path, Any]) -> dict[Path, Any]:
        computing = len(self._computing())

        def is_wanted(path: Path, value: Any) -> bool:
            # A model's own number may have come from a broadcast, which a rank that starts alone has missed.
            is_setting = path[0] < computing and len(path) == 2 and isinstance(value, int | float)
            return is_setting or path not in self._at_start or repr(self._at_start[path]) != repr(value)

        return {
            path: value for path, value in values.items() if isinstance(value, np.ndarray) or is_wanted(path, value)
        }

    def _kinds(self) -> dict[str, str]:
        """Of the layers, functions and schedulers, whose state means nothing to another kind."""
        found = attributes.walk(self._computing())
        named = {".".join(map(str, path[1:])): value for path, value, _ in found if callable(value) and not path[0]}
        named |= {f"scheduler {n}": each.scheduler for n, each in enumerate(self._trainer.lr_scheduler_configs)}
        return {what: each.__name__ if inspect.isroutine(each) else type(each).__name__ for what, each in named.items()}

    def _computing(self) -> list[Any]:
        trainer = self._trainer
        return [trainer.lightning_module, *(each for each in trainer.callbacks if not compat.is_stock(each))]

    def _owners(self) -> list[Any]:
        """Hooks may also change the data, as in a curriculum."""
        return [*self._computing(), self._trainer.datamodule, *map(_dataset, self._run.loops["train"].loaders)]


def _stands_alone(function: Any, owners: list[Any]) -> bool:
    """Whether a loss function, a transform or the like can be sent whole."""
    held = set(map(id, owners)) - {id(None)}

    def is_shared(each: Any) -> bool:
        return id(each) in held or issubclass(type(each), nn.Parameter | Dataset | Metric | Proxy)

    try:
        return not parcel.holds(function, is_shared) and parcel.pack(function).size < _LARGEST_FUNCTION
    except Exception:
        return False


def _dataset(loader: Any) -> Any:
    dataset = getattr(loader, "dataset", None)
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset


def _pieces(group: dist.ProcessGroup) -> Iterator[bytes]:
    while True:
        dist.broadcast(length := torch.zeros(1, dtype=torch.int64, device="cpu"), 0, group)
        dist.broadcast(piece := torch.empty(int(length), dtype=torch.uint8, device="cpu"), 0, group)
        yield piece.numpy().tobytes()
