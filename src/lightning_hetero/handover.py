"""Giving a rank that joins the state of a live one. It travels from rank to rank, and through no file."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import Subset

from lightning_hetero import attributes, compat
from lightning_hetero.comm.slots import as_tensor
from lightning_hetero.devices import rng
from lightning_hetero.launch.membership import Membership
from lightning_hetero.remote import parcel
from lightning_hetero.sync import replicas

if TYPE_CHECKING:
    from lightning_hetero.run import Run


class Handover:
    def __init__(self, trainer: compat.Trainer, run: "Run", membership: Membership) -> None:
        self._trainer, self._run, self._membership = trainer, run, membership
        self._at_start: dict[attributes.Path, Any] = {}
        self._packed: dict[str, Any] | None = None

    def note_start(self) -> None:
        """What is set by now may be this machine's own, such as a path, and a new rank sets it for itself."""
        found = attributes.gather(self._owners())
        self._at_start = {path: value for path, value in found.items() if not isinstance(value, Tensor)}

    def pack(self) -> None:
        """Called on all ranks before the new ones join, since users' checkpoint hooks may involve all ranks."""
        trainer, run = self._trainer, self._run
        steps, module = run.loops["train"].steps, trainer.lightning_module
        assert steps is not None
        names = replicas.named_parameters(module, trainer.optimizers)
        self._packed = {
            "lightning": compat.dump(trainer),
            "groups": [[[names[p] for p in group["params"]] for group in o.param_groups] for o in trainer.optimizers],
            "learning": {name: parameter.requires_grad for parameter, name in names.items()},
            "attributes": self._attributes(saved={*map(id, names), *map(id, replicas.named_buffers(module))}),
            "progress": run.resume.progress.handover(steps),
            "plateau": run.resume.plateau.state_dict(),
            "global batch": run.loading.global_batch.state_dict(),
            "seeds": (run.randomness.shuffle_seed, run.randomness.seed, run.loading.drawn_from),
        }

    def discard(self) -> None:
        self._packed = None

    def pass_on(self) -> None:
        """From rank 0 to the ranks that have just joined. Called on all ranks."""
        world, newcomers = self._run.world, self._membership.lineup.newcomers
        with self._membership.connecting():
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
        trainer, run, lineup = self._trainer, self._run, self._membership.lineup
        module = trainer.lightning_module
        named = {name: each for each, name in replicas.named_parameters(module, trainer.optimizers).items()}
        if odd := sorted(named.keys() ^ state["learning"].keys()):
            raise ValueError(f"The model has gained or lost {odd[0]} since the fit began.")
        for name, parameter in named.items():
            parameter.requires_grad_(state["learning"][name])
        for optimizer, groups in zip(trainer.optimizers, state["groups"], strict=True):
            # Fine-tuning adds groups as it goes. Their settings come with the optimizer's state.
            optimizer.param_groups[:] = [{"params": [named[name] for name in group]} for group in groups]
        compat.load(trainer, state["lightning"])
        device = trainer.strategy.root_device
        attributes.scatter(self._owners(), state["attributes"], device)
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
        run.randomness.reseed(lineup.numbers[lineup.rank], trainer.global_step)

    def _attributes(self, saved: set[int]) -> dict[attributes.Path, Any]:
        computing = len(self._computing())

        def is_wanted(path: attributes.Path, value: Any) -> bool:
            if isinstance(value, Tensor):
                return path[0] < computing and id(value) not in saved
            # A model's own number may have come from a broadcast, which a rank that starts alone has missed.
            is_setting = path[0] < computing and len(path) == 2 and isinstance(value, int | float)
            return is_setting or path not in self._at_start or self._at_start[path] != value

        return {path: value for path, value in attributes.gather(self._owners()).items() if is_wanted(path, value)}

    def _computing(self) -> list[Any]:
        trainer = self._trainer
        return [trainer.lightning_module, *(each for each in trainer.callbacks if not compat.is_stock(each))]

    def _owners(self) -> list[Any]:
        """Hooks may also change the data, as in a curriculum."""
        return [*self._computing(), self._trainer.datamodule, *map(_dataset, self._run.loops["train"].loaders)]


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
