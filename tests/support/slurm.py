"""A real SLURM cluster on the hosts of a `Lan`."""

import time
from contextlib import ExitStack, contextmanager

from support.requirements import need_program

CONFIG = """
ClusterName=test
SlurmctldHost=alpha(10.9.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=bf_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
StateSaveLocation={disk}/state
SlurmdSpoolDir={disk}/spool
SlurmctldPidFile={disk}/slurmctld.pid
SlurmdPidFile={disk}/slurmd.pid
PartitionName=all Nodes=ALL Default=YES State=UP
"""
NODES = """
NodeName=alpha NodeAddr=10.9.0.1 CPUs=2
NodeName=beta NodeAddr=10.9.0.2 CPUs=1
NodeName=gamma NodeAddr=10.9.0.3 CPUs=1
"""


@contextmanager
def running(lan, nodes=NODES):
    """The environment that its commands need."""
    need_program("slurmd")
    (path := lan.folder / "slurm.conf").write_text(nodes + CONFIG.format(disk=lan.disk))
    (lan.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    environment, first = {"SLURM_CONF": str(path)}, lan.hosts[0]
    with ExitStack() as stack:
        daemons = [stack.enter_context(first.start("slurmctld", "-D", env=environment))]
        daemons += [stack.enter_context(host.start("slurmd", "-D", env=environment)) for host in lan.hosts[:3]]
        deadline = time.monotonic() + 60
        while True:
            with first.start("sinfo", "--noheader", "--format=%D %t", env=environment) as status:
                if status.finish(60) == 0 and status.output.split() == ["3", "idle"]:
                    break
            assert time.monotonic() < deadline, "\n".join(each.output for each in daemons)
            time.sleep(0.3)
        yield environment
