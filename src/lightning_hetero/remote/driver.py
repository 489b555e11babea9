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
from lightning_hetero.remote.anchors import Anchors, candidates
from lightning_hetero.remote.desk import Desk, KeptOptimizers
from lightning_hetero.remote.messages import Order, Outcome, Preface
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
        order, anchors, packages = self._pack(trainer, desk, function, args, kwargs, datamodule)
        found = sources.collect(with_data=strategy.cluster is not None)
        current = session.open_for(strategy.cluster, list(map(str, strategy.parallel_devices or [])), found)
        crew, owners = current.crew, [trainer.lightning_module, datamodule]
        timeout = strategy.settings.timeout.total_seconds()
        try:
            strategy.role = Role(0, len(crew.ranks), 0, 0)
            strategy.settings.check_world(strategy.world_size)
            claim, lost = session.ledger.claim(owners, current.number)
            if lost:
                _say(
                    f"the workers that held {', '.join(lost)} have ended, so `setup` has to make that data again. "
                    "A random split comes out the same only if it has a seed of its own."
                )
            around = ambient.surroundings(same_machine=strategy.cluster is None)
            crew.send(crew.ranks, parcel.pack(Preface(current.new_sources(found), around, packages, claim)))
            crew.send(crew.ranks, order)
            self._remark(current, packages, current.gather(timeout))
            del order
            serving = Serving(current, desk, anchors)
            outcome, error = serving.until_done(timeout)
            if outcome:
                self._take(trainer, outcome, desk, serving.missing)
            session.ledger.record(owners, serving.kept, current.number)
            if error:
                raise error
        except BaseException:
            session.close()
            raise
        assert outcome is not None
        if serving.missing and parcel.holds(outcome.result, parcel.is_missing):
            raise serving.missing[0]
        return outcome.result

    def _pack(
        self, trainer: Any, desk: Desk, function: Any, args: Any, kwargs: Any, datamodule: Any
    ) -> tuple[parcel.Parcel, Anchors, list[str]]:
        """The order, its anchors, and the other packages that it uses."""
        model, plugin = trainer.lightning_module, self._strategy.checkpoint_io
        keys: dict[int, Any] = {id(each): ("logger", desk.lend(each), type(each)) for each in trainer.loggers}
        keys[id(plugin)] = ("disk", desk.lend(plugin), type(plugin).__name__ == "TorchCheckpointIO")
        packed: list[Any] = []

        def key(value: Any) -> Any:
            if id(value) in unseen:
                packed.append(unseen.pop(id(value)))
            return keys.get(id(value))

        packer = parcel.Packer(key)
        with compat.uncompiled(model) as compiler:
            unseen = candidates(trainer, datamodule)
            notebook = "ipykernel" in sys.modules
            try:
                packer.pack(Order(trainer, function, args, kwargs, datamodule, compiler, ambient.capture(), notebook))
            except Exception as error:
                raise _unpicklable(trainer, args, datamodule, keys, error) from error
            unseen.clear()
            copied = list(packer.copied)
            order = packer.pack(packed, copied)
        packages = sorted(packer.packages.difference(_COMPARED_AT_START, sys.stdlib_module_names))
        return order, Anchors([*packed, *copied]), packages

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
                _say(remark)

    def _take(self, trainer: compat.Trainer, outcome: Outcome, desk: Desk, missing: list[Exception]) -> None:
        left = mirror.apply(outcome.changes, incomplete=bool(missing))
        for name, value in outcome.strategy.items():
            setattr(self._strategy, name, value)
        if outcome.precision:
            trainer.precision_plugin.load_state_dict(outcome.precision)
        if outcome.is_fit:
            self._strategy.fit_optimizers = KeptOptimizers(desk.optimizers)
        rng.restore(outcome.random)
        self._strategy.checkpoint_io.teardown()
        if left:
            why = f"cannot be pickled or opened here ({missing[0]})" if missing else "cannot be pickled, or is data"
            _say(f"{', '.join(left)} {why}, and did not come back from the workers.")


def _unpicklable(trainer: Any, args: Any, datamodule: Any, keys: dict[int, Any], error: Exception) -> TypeError:
    given = {type(each).__name__: each for each in (trainer.lightning_module, *trainer.callbacks, datamodule)}
    given |= dict(zip(("loaders", "val_dataloaders"), args[1:], strict=False))
    path = parcel.culprit(given, lambda value: 0 if value is trainer else keys.get(id(value)))
    path = path or parcel.culprit({"trainer": trainer}, lambda value: keys.get(id(value)))
    return TypeError(
        f"{path or 'Part of this call'}, cannot be pickled, so it cannot go to the workers ({error}). "
        "Make it in `setup()`, which runs there, or leave it out in `__getstate__`."
    )


def _say(message: str) -> None:
    print(f"hetero: {message}", file=sys.stderr)
