"""Sends one call to this process's workers, and waits for its end."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from lightning_hetero.base import serialization
from lightning_hetero.base.log import logger
from lightning_hetero.control import versions
from lightning_hetero.devices import rng
from lightning_hetero.engine.settings import Settings
from lightning_hetero.launchers import shared_run
from lightning_hetero.launchers.ray.config import RayConfig
from lightning_hetero.remote import process_state, sources, state_diff
from lightning_hetero.remote.driver import session
from lightning_hetero.remote.driver.joining import JoiningWorkers
from lightning_hetero.remote.driver.loop import DriverLoop
from lightning_hetero.remote.driver.services import DriverServices
from lightning_hetero.remote.messages import CallResult, CallSetup, MembershipRules
from lightning_hetero.remote.shared_objects import SharedObjects
from lightning_hetero.remote.worker.call import WorkerCall

_FIXED_RANKS = (
    "other machines cannot join, because `shares`, or a list for `max_batch_size` or `max_memory`, has a value for "
    "each rank. Leave it unset, or pass one value for all ranks."
)
_COMPARED_AT_START = ("torch", "lightning", "torchmetrics", "numpy")


class PackedCall(NamedTuple):
    payload: serialization.Payload
    shared_objects: SharedObjects
    packages: list[str]
    """The packages that the call uses, and whose versions are unchecked."""


class WantedWorkers(NamedTuple):
    """The workers to run a call on: the ``cluster``'s, or else one for each of this machine's ``devices``."""

    cluster: RayConfig | None
    devices: Sequence[Any]
    extra_cpus: int = 0
    remark: str = ""
    """A warning to show once for each set of workers."""


class CallEnding(NamedTuple):
    outcome: CallResult | None
    error: BaseException | None
    missing: list[Exception]
    """Why parts of the outcome could not be unpickled."""
    has_trained: bool
    size: int
    """The number of workers that are left, without the optional ones."""

    def apply(self) -> None:
        """Apply the worker's changes to the driver's objects, and warn of the attributes that did not come back."""
        if self.outcome is None:
            return
        left, missing = state_diff.apply(self.outcome.changes, incomplete=bool(self.missing)), self.missing
        rng.restore(self.outcome.random)
        if left:
            why = (
                f"cannot be pickled, or cannot be unpickled on the driver ({missing[0]})"
                if missing
                else "cannot be pickled, or holds a Dataset or a DataLoader"
            )
            logger.warning(f"{', '.join(left)} {why}, and did not come back from the workers.")

    def result(self) -> Any:
        assert self.outcome is not None
        if self.missing and serialization.contains(self.outcome.result, serialization.is_missing):
            raise self.missing[0]
        return self.outcome.result


def register_proxies(services: DriverServices, loggers: Sequence[Any], checkpoint_io: Any) -> dict[int, Any]:
    """Return the keys that replace these objects in a pickled call, by id. Workers get proxies for them."""
    keys: dict[int, Any] = {id(each): ("logger", services.lend(each), type(each)) for each in loggers}
    is_stock = type(checkpoint_io).__name__ == "TorchCheckpointIO"
    return keys | {id(checkpoint_io): ("disk", services.lend(checkpoint_io), is_stock)}


def pack(call: WorkerCall, candidates: dict[int, Any], keys: dict[int, Any]) -> PackedCall:
    """Pickle ``call``, and replace the objects that stay on the driver by their ``keys``.

    Each of the ``candidates`` that is found in the pickle becomes one of the `SharedObjects`.
    """
    packed: list[Any] = []

    def key(value: Any) -> Any:
        if id(value) in candidates:
            packed.append(candidates.pop(id(value)))
        return keys.get(id(value))

    packer = serialization.Pickler(key)
    packer.pack((call, process_state.capture()))
    candidates.clear()
    copied = list(packer.copied)
    payload = packer.pack(packed, copied)
    packages = sorted(packer.packages.difference(_COMPARED_AT_START, sys.stdlib_module_names))
    return PackedCall(payload, SharedObjects([*packed, *copied]), packages)


@contextmanager
def running(
    call: PackedCall,
    services: DriverServices,
    wanted: WantedWorkers,
    settings: Settings,
    owners: Sequence[Any],
    if_lost: str,
) -> Iterator[CallEnding]:
    """Run the call on the workers, wait for it, and yield how it has ended.

    If it has failed, its error is raised when the ``with`` body ends, and the workers are stopped.

    Args:
        owners: The objects whose data the workers may keep for later calls.
        if_lost: The clause that tells the user what follows if that data has ended with its workers.
    """
    cluster, is_fixed = wanted.cluster, settings.has_per_rank_values
    found = sources.collect(with_data=bool(cluster or shared_run.runs))
    current = session.open_for(cluster, list(map(str, wanted.devices)), found, is_fixed)
    group = current.worker_group
    try:
        settings.check_world(current.starting_size)
        claim, lost = session.ledger.claim(owners, current.number)
        if lost:
            logger.warning(f"the workers that held {', '.join(lost)} have ended, {if_lost}")
        grows = cluster.workers is None if cluster else bool(shared_run.runs)
        for remark in filter(None, (_FIXED_RANKS * bool(shared_run.runs and is_fixed), wanted.remark)):
            _warn_once(current, remark)
        rules = MembershipRules(
            current.starting_size, wanted.extra_cpus, current.fewest, is_fixed and not shared_run.runs
        )
        environment = process_state.capture_environment(same_machine=False)
        setup, earlier = CallSetup(current.new_sources(found), environment, call.packages, claim, rules), group.workers
        local_environment = process_state.capture_environment(same_machine=True)

        def send_call(workers: list[int], setup: CallSetup = setup) -> None:
            local = [each for each in workers if group.provider.placements[each].is_local]
            group.send(local, serialization.pack(setup._replace(environment=local_environment)))
            group.send([each for each in workers if each not in local], serialization.pack(setup))
            group.send(workers, call.payload)

        def send_to_newcomer(worker: int, prepares: bool) -> None:
            if worker not in earlier and (held := session.ledger.claim(owners, None)[1]):
                logger.warning(f"a new worker lacks {', '.join(held)} from an earlier call, {if_lost}")
            send_call([worker], setup._replace(sources=found, rules=rules._replace(is_joining=True, prepares=prepares)))

        joining = JoiningWorkers(current, services.is_fit, grows and not is_fixed, send_to_newcomer)
        on_versions = partial(_compare_versions, current, call.packages)
        loop = DriverLoop(current, services, call.shared_objects, joining, send_call, on_versions)
        outcome, error = loop.run(settings.timeout.total_seconds())
        yield CallEnding(outcome, error, loop.missing, loop.has_trained, len(current.required))
        session.ledger.record(owners, loop.kept, current.number)
        if error:
            raise error
    except BaseException:
        session.close()
        raise


def _compare_versions(current: session.Session, packages: list[str], worker: int, theirs: dict[str, str]) -> None:
    own = {name: str(getattr(sys.modules.get(name), "__version__", "")) for name in packages}
    host = current.worker_group.provider.placements[worker].host
    for name, clause in versions.differences({"the driver": own, host: theirs}).items():
        command = versions.install_command(name)
        remark = f"{clause}." + (f" For the same results, run `{command}` there." if command else "")
        if _warn_once(current, remark):
            current.notify(worker, remark)


def _warn_once(current: session.Session, remark: str) -> bool:
    """Warn, and return True, unless this session already has."""
    if is_new := remark not in current.warnings_shown:
        current.warnings_shown.add(remark)
        logger.warning(remark)
    return is_new
