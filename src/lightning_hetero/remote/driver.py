"""Lightning's launcher hook on a driver: it sends each call of the Trainer to workers, and takes back the result."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning_hetero import compat, precision
from lightning_hetero.accelerator import AnyDevice
from lightning_hetero.devices import choice, rng
from lightning_hetero.launch import start, versions
from lightning_hetero.launch.job import Role
from lightning_hetero.launcher import outside_of
from lightning_hetero.remote import ambient, mirror, parcel, session, sources
from lightning_hetero.remote.desk import Desk, KeptOptimizers
from lightning_hetero.remote.messages import Order, Outcome
from lightning_hetero.remote.serving import Serving

if TYPE_CHECKING:
    from lightning_hetero.strategy import Hooks

_COMPARED_AT_START = ("torch", "lightning", "pytorch_lightning", "torchmetrics", "numpy")


class Driver:
    is_interactive_compatible = True

    def __init__(self, strategy: "Hooks") -> None:
        self._strategy = strategy
        self._silenced: tuple[compat.Trainer, list[Any], Any] | None = None
        if strategy.cluster and (start.has_job() or ((outside := outside_of(strategy)) and outside.size != 1)):
            raise ValueError(
                "This process is one of several ranks, and each would start its own workers on the Ray cluster. "
                "Run the script once, with plain `python`, or leave `cluster` unset."
            )
        strategy.role = Role(0, 1 if strategy.cluster else strategy.num_processes, 0, 0)
        strategy.set_world_ranks()

    def launch(self, function: Callable[..., Any], *args: Any, trainer: compat.Trainer, **kwargs: Any) -> Any:
        """Run ``function`` on the workers. A failure there ends them, after rank 0's state has come back."""
        try:
            with Desk(trainer) as desk:
                return self._run(trainer, desk, function, args, kwargs)
        except BaseException:
            # The workers have called the exception hooks. Here they would save over the workers' checkpoint.
            self._silenced = (trainer, trainer.callbacks, trainer.datamodule)
            trainer.callbacks, trainer.datamodule = [], None
            raise

    def after_exception(self) -> None:
        if self._silenced:
            (trainer, callbacks, datamodule), self._silenced = self._silenced, None
            trainer.callbacks, trainer.datamodule = callbacks, datamodule

    def _run(self, trainer: compat.Trainer, desk: Desk, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        strategy = self._strategy
        datamodule = compat.attach(trainer, [*args, *kwargs.values()])
        precision.make_portable(trainer.precision_plugin)
        compat.save_cli_config(trainer)
        anchors = mirror.anchors_of(trainer, datamodule)
        order, packer = self._pack(trainer, desk, function, args, kwargs, anchors, datamodule)
        found = sources.collect()
        current = session.open_for(strategy.cluster, list(map(str, strategy.parallel_devices or [])), found)
        crew = current.crew
        try:
            strategy.role = Role(0, len(crew.ranks), 0, 0)
            strategy.settings.check_world(strategy.world_size)
            packages = sorted(packer.packages.difference(_COMPARED_AT_START, sys.stdlib_module_names))
            crew.send(crew.ranks, parcel.pack((current.new_sources(found), packages, current.replaced(datamodule))))
            crew.send(crew.ranks, order)
            self._remark(current, packages, current.gather())
            anchors += packer.copied
            del order, packer
            outcome, error = Serving(current, desk, anchors).until_done()
            if outcome:
                self._take(trainer, outcome, desk)
            if error:
                raise error
        except BaseException:
            session.close()
            raise
        assert outcome is not None
        current.datamodule = None if datamodule is None else (datamodule, dict(vars(datamodule)))
        return outcome.result

    def _pack(
        self, trainer: Any, desk: Desk, function: Any, args: Any, kwargs: Any, anchors: list[Any], datamodule: Any
    ) -> tuple[parcel.Parcel, parcel.Packer]:
        model, plugin = trainer.lightning_module, self._strategy.checkpoint_io
        keys: dict[int, Any] = {id(each): ("logger", desk.lend(each), type(each)) for each in trainer.loggers}
        keys[id(plugin)] = ("disk", desk.lend(plugin), type(plugin).__name__ == "TorchCheckpointIO")
        packer = parcel.Packer(lambda value: keys.get(id(value)))
        around = ambient.capture(same_machine=self._strategy.cluster is None)
        with compat.uncompiled(model) as compiler:
            order = Order(
                trainer, function, args, kwargs, anchors, datamodule, compiler, around, "ipykernel" in sys.modules
            )
            try:
                packer.pack(order)
                return packer.pack(list(packer.copied)), packer
            except Exception as error:
                given = {type(each).__name__: each for each in (model, *trainer.callbacks, datamodule)}
                given |= dict(zip(("loaders", "val_dataloaders"), args[1:], strict=False))
                known = {id(trainer): 0} | keys
                path = parcel.culprit(given, lambda value: known.get(id(value)))
                path = path or parcel.culprit({"trainer": trainer}, lambda value: keys.get(id(value)))
                raise TypeError(
                    f"{path or 'Part of this call'}, cannot be pickled, so it cannot go to the workers ({error}). "
                    "Make it in `setup()`, which runs there, or leave it out in `__getstate__`."
                ) from error

    def _remark(self, current: session.Session, packages: list[str], theirs: list[dict[str, str]]) -> None:
        strategy, posts = self._strategy, current.crew.ground.posts
        own = {name: str(getattr(sys.modules.get(name), "__version__", "")) for name in packages}
        machines = {"the driver": own} | {post.host: each for post, each in zip(posts, theirs, strict=True)}
        remarks = [f"{clause}." for clause in versions.differences(machines).values()]
        unchosen = isinstance(strategy.accelerator, AnyDevice) and strategy.parallel_devices == choice.present()
        if strategy.cluster and not unchosen:
            remarks.append(
                "on a Ray cluster, RayCluster(workers=...) picks the devices, and not the Trainer's `accelerator` or "
                "`devices`. Pass accelerator='hetero' alone."
            )
        for remark in remarks:
            if remark not in current.remarks:
                current.remarks.add(remark)
                print(f"hetero: {remark}", file=sys.stderr)

    def _take(self, trainer: compat.Trainer, outcome: Outcome, desk: Desk) -> None:
        mirror.apply(outcome.changes)
        for name, value in outcome.strategy.items():
            setattr(self._strategy, name, value)
        if outcome.precision:
            trainer.precision_plugin.load_state_dict(outcome.precision)
        if outcome.is_fit:
            self._strategy.fit_optimizers = KeptOptimizers(desk.optimizers)
        rng.restore(outcome.random)
        self._strategy.checkpoint_io.teardown()
        if outcome.changes.left:
            print(
                f"hetero: {', '.join(outcome.changes.left)} cannot be pickled, and stayed on the workers.",
                file=sys.stderr,
            )
