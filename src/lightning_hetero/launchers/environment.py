"""Reads the environment variables that torchrun, MPI and SLURM give to the processes that they start."""

import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import psutil

from lightning_hetero.control import network

Environ = Mapping[str, str]

_SPECIAL_STEPS = 0xFFFFFFF0  # SLURM's numbers for the batch script and an interactive shell.
_GPU_MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")


class LaunchEnv(NamedTuple):
    """This process's part in a job that another launcher started."""

    launcher: str
    rank: int
    size: int | None
    """The world size, or ``None`` where only the ranks of this node and the number of nodes are known."""
    local_rank: int
    local_size: int | None
    node: int | None
    nodes: int | None
    hosts: tuple[str, ...]
    """The hosts on which rank 0 may be."""
    port: int
    view: str = ""
    """A key that is equal for those ranks of a node that mean the same GPUs by the same indices."""

    @property
    def one_machine(self) -> bool:
        return self.nodes == 1 or (self.size is not None and self.size == self.local_size)


def detect(environ: Environ, slurm: bool = True) -> LaunchEnv | None:
    """Return what the innermost launcher has set, if any. Launchers can nest, as in ``srun torchrun``."""
    found = _torchrun(environ) or _open_mpi(environ) or _pals(environ) or _mpich(environ)
    found = found or (_slurm(environ) if slurm else None) or _torch_variables(environ)
    # A lone task is free to start a rank for each of its devices.
    if found is None or (found.size == 1 and found.launcher != "torchrun"):
        return None
    hosts = (environ["MASTER_ADDR"],) if environ.get("MASTER_ADDR") else found.hosts
    view = ";".join([found.view, *(environ.get(name, "") for name in _GPU_MASKS)])
    return found._replace(hosts=hosts, port=_number(environ, "MASTER_PORT") or found.port, view=view)


def first_host(nodelist: str) -> str:
    """Return the first name in a SLURM node list such as ``gpu[03-05,9],cpu1``."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", nodelist).split(",")[0]


def _torchrun(environ: Environ) -> LaunchEnv | None:
    if not {"RANK", "WORLD_SIZE", "LOCAL_RANK"} <= environ.keys():
        return None
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE")
    return _read("torchrun", environ, names, (), "")


def _open_mpi(environ: Environ) -> LaunchEnv | None:
    if "OMPI_COMM_WORLD_RANK" not in environ:
        return None
    names = tuple(f"OMPI_COMM_WORLD_{each}" for each in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
    # These are the addresses of mpirun, whose machine has rank 0 unless the hosts are listed otherwise.
    starter = re.findall(r"\d+\.\d+\.\d+\.\d+", environ.get("OMPI_MCA_orte_hnp_uri", ""))
    return _read("Open MPI", environ, names, (*_first_allocated(environ), *starter), environ.get("PMIX_NAMESPACE", ""))


def _pals(environ: Environ) -> LaunchEnv | None:
    if "PALS_RANKID" not in environ:
        return None
    # PALS gives the size only through Cray's PMI.
    size = next((name for name in ("PMI_SIZE", "PALS_WORLD_SIZE", "WORLD_SIZE") if name in environ), "")
    names = ("PALS_RANKID", size, "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE", "PALS_NODEID")
    found = _read("PALS", environ, names, _first_allocated(environ), environ.get("PALS_APID", ""))
    return found if size else found._replace(nodes=len(_pbs_nodes(environ)) or None)


def _mpich(environ: Environ) -> LaunchEnv | None:
    # `srun --mpi=pmi2` also sets PMI_RANK.
    if not {"PMI_RANK", "MPI_LOCALRANKID"} <= environ.keys():
        return None
    names = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    return _read("MPICH", environ, names, _first_allocated(environ), "")


def _slurm(environ: Environ) -> LaunchEnv | None:
    step = _number(environ, "SLURM_STEP_ID")
    if step is None:
        shell = environ.get("ENVIRONMENT") == "BATCH" or environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
    else:
        shell = not 0 <= step < _SPECIAL_STEPS or ("SLURM_PTY_PORT" in environ and _task_is_shell(environ))
    if shell or not {"SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"} <= environ.keys():
        return None
    lists = ["SLURM_STEP_NODELIST", "SLURM_NODELIST", "SLURM_JOB_NODELIST"]
    lists = [*(name for name in lists if name in environ)][:1]
    lists += sorted(name for name in environ if name.startswith("SLURM_JOB_NODELIST_HET_GROUP_"))
    hosts = tuple(first_host(environ[name]) for name in lists)
    names = ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "", "SLURM_NODEID", "SLURM_NNODES")
    found = _read("SLURM", environ, names, hosts, str(step))
    return found._replace(view=str(found.local_rank)) if _has_own_gpus(environ) else found


def _has_own_gpus(environ: Environ) -> bool:
    """Return whether SLURM gives each task different GPUs. If it also confines tasks, every task's mask reads "0"."""
    gpu_bindings = re.findall(r"gres[/:]gpu:([^+]*)", environ.get("SLURM_TRES_BIND", ""))
    asked = " ".join([*gpu_bindings, environ.get("SLURM_GPU_BIND", "")])
    if binding := re.search(r"per_task|map|mask|single:\d+|none|closest", asked):
        return binding[0] in ("per_task", "map", "mask", "single:1")
    if tasks := _number(environ, "SLURM_NTASKS_PER_GPU") or _number(environ, "SLURM_NTASKS_PER_TRES"):
        return tasks == 1
    # A heterogeneous job renames the request's variables, and in SLURM 22.05 srun alone does not set them.
    is_confined = environ.get("CUDA_VISIBLE_DEVICES") == "0" and (_number(environ, "SLURM_GPUS_ON_NODE") or 0) > 1
    return is_confined or "SLURM_GPUS_PER_TASK" in environ or "gpu" in environ.get("SLURM_TRES_PER_TASK", "")


def _task_is_shell(environ: Environ) -> bool:
    """Return whether the task is a shell, as after ``srun --pty bash``. Steps that it starts inherit its variables."""
    try:
        return all(each.startswith("-") for each in psutil.Process(int(environ["SLURM_TASK_PID"])).cmdline()[1:])
    except (KeyError, ValueError, psutil.Error):
        return False


def _torch_variables(environ: Environ) -> LaunchEnv | None:
    """Read torch's own variables, as Kubeflow sets them. The ranks learn their local ranks when they meet."""
    size, host = _number(environ, "WORLD_SIZE") or 1, environ.get("MASTER_ADDR")
    if size == 1 or not host or "LOCAL_RANK" in environ:
        return None
    if (rank := _number(environ, "RANK")) is not None:
        return LaunchEnv("RANK", rank, size, 0, None, None, None, (host,), 29500)
    if "NODE_RANK" in environ and not network.is_loopback(host):
        raise ValueError(
            "NODE_RANK and WORLD_SIZE are set, but not RANK, so this machine would train alone. "
            "Use `hetero launch --coordinator` or torchrun."
        )
    return None


def _read(launcher: str, environ: Environ, names: tuple[str, ...], hosts: tuple[str, ...], launch: str) -> LaunchEnv:
    """Read the variables ``names``, which give in order: rank, size, local rank, local size, node and nodes."""
    rank, size, local_rank, local_size, node, nodes = (_number(environ, name) for name in (*names, "", "")[:6])
    if rank is None or local_rank is None or (names[1] and size is None):
        raise ValueError(f"This process looks started by {launcher}, but not all of {', '.join(names[:3])} are set.")
    # Jobs that share a machine need ports of their own, below those that the system hands out.
    job = environ.get("SLURM_JOB_ID") or environ.get("PBS_JOBID", "")
    port = 15000 + zlib.crc32(f"{job}/{launch}".encode()) % 15000
    return LaunchEnv(launcher, rank, size, local_rank, local_size, node, nodes, tuple(dict.fromkeys(hosts)), port)


def _first_allocated(environ: Environ) -> tuple[str, ...]:
    """Return the first node of the scheduler's allocation, if there is one."""
    if "SLURM_JOB_NODELIST" in environ:
        return (first_host(environ["SLURM_JOB_NODELIST"]),)
    return _pbs_nodes(environ)[:1]


def _pbs_nodes(environ: Environ) -> tuple[str, ...]:
    path = Path(environ.get("PBS_NODEFILE", ""))
    return tuple(dict.fromkeys(path.read_text().split())) if path.is_file() else ()


def _number(environ: Environ, name: str) -> int | None:
    try:
        return int(environ[name]) if environ.get(name) else None
    except ValueError:
        raise ValueError(f"{name} must be a whole number, but it is {environ[name]!r}.") from None
