"""The `ReplicaSync` for each value of the strategy's ``compression``, without and with ``local_steps``."""

from lightning_hetero.parallel.allreduce import AllReduce, Bf16AllReduce
from lightning_hetero.parallel.local.sync import Bf16LocalSteps, LocalSteps
from lightning_hetero.parallel.powersgd import PowerSgd
from lightning_hetero.parallel.protocol import ReplicaSync

SYNC_METHODS: dict[str | None, type[ReplicaSync]] = {None: AllReduce, "bf16": Bf16AllReduce, "powersgd": PowerSgd}
LOCAL_METHODS: dict[str | None, type[ReplicaSync]] = {None: LocalSteps, "bf16": Bf16LocalSteps}
