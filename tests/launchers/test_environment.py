import os
import subprocess

import pytest

from lightning_hetero.comm.backends import choose_backend, teams
from lightning_hetero.launchers.assignment import DeviceOffer, assign_devices, idle_gpus
from lightning_hetero.launchers.environment import detect, first_host
from lightning_hetero.launchers.topology import RankSite


def variables(text):
    return dict(each.split("=", 1) for each in text.split())


SRUN = "SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_PROCID=5 SLURM_NTASKS=7 SLURM_LOCALID=1 SLURM_NODEID=2 SLURM_NNODES=3 "
SRUN += "SLURM_STEP_NODELIST=gpu[04-05],cpu1 SLURM_JOB_NODELIST=gpu[03-05],cpu1 "
OPEN_MPI = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_LOCAL_SIZE=1 "


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SRUN, ("SLURM", 5, 7, 1, ("gpu04",))),
        (SRUN + "SLURM_JOB_NAME=interactive", ("SLURM", 5, 7, 1, ("gpu04",))),
        (SRUN + "PMI_RANK=5 PMI_SIZE=7 MASTER_ADDR=fast", ("SLURM", 5, 7, 1, ("fast",))),
        (SRUN + OPEN_MPI, ("Open MPI", 1, 4, 0, ("gpu03",))),
        (SRUN + "RANK=3 WORLD_SIZE=9 LOCAL_RANK=2 MASTER_ADDR=a", ("torchrun", 3, 9, 2, ("a",))),
        ("PALS_RANKID=3 PALS_LOCAL_RANKID=1 PMI_SIZE=6 MASTER_ADDR=a", ("PALS", 3, 6, 1, ("a",))),
        ("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_LOCALID=0 ENVIRONMENT=BATCH", None),
        ("SLURM_NTASKS=4 SLURM_JOB_ID=9", None),
        (SRUN + "SLURM_STEP_ID=4294967290", None),
        (SRUN + f"SLURM_PTY_PORT=1 SLURM_TASK_PID={os.getpid()}", ("SLURM", 5, 7, 1, ("gpu04",))),
        (SRUN + OPEN_MPI + "OMPI_COMM_WORLD_SIZE=1", None),
        ("RANK=1 NODE_RANK=1 WORLD_SIZE=2 MASTER_ADDR=a", ("RANK", 1, 2, 0, ("a",))),
        (SRUN + "SLURM_NTASKS=1 SLURM_PROCID=0", None),
        ("", None),
    ],
)
def test_the_innermost_launcher_counts_and_a_shell_is_none(text, expected):
    found = detect(variables(text))
    assert (found and (found.launcher, found.rank, found.size, found.local_rank, found.hosts)) == expected


def test_an_interactive_shell_is_no_task_of_a_job():
    with subprocess.Popen(["sh", "-s"], stdin=subprocess.PIPE) as shell:
        assert detect(variables(SRUN + f"SLURM_PTY_PORT=1 SLURM_TASK_PID={shell.pid}")) is None


def test_each_job_and_step_has_its_own_port():
    ports = [detect(variables(SRUN + more)).port for more in ("", "SLURM_JOB_ID=10", "SLURM_STEP_ID=1")]
    assert len(set(ports)) == 3
    assert detect(variables(SRUN + "SLURM_PROCID=0")).port == ports[0]
    assert detect(variables(SRUN + "MASTER_PORT=77")).port == 77


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SRUN + "MASTER_PORT=high", "MASTER_PORT must be a whole number"),
        ("OMPI_COMM_WORLD_RANK=1", "not all of OMPI"),
        ("NODE_RANK=0 WORLD_SIZE=2 MASTER_ADDR=a", "would train alone"),
    ],
)
def test_bad_variables_are_named(text, message):
    with pytest.raises(ValueError, match=message):
        detect(variables(text))


@pytest.mark.parametrize(
    ("nodelist", "first"), [("a", "a"), ("a,b[1-2]", "a"), ("n[007,009-12],m", "n007"), ("r[1-2]n[3,4].x", "r1n3.x")]
)
def test_the_first_host(nodelist, first):
    assert first_host(nodelist) == first


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        (SRUN, True),
        (SRUN + "SLURM_GPUS_PER_TASK=1", False),
        (SRUN + "SLURM_TRES_PER_TASK=cpu=4,gres/gpu=1", False),
        (SRUN + "SLURM_TRES_PER_TASK=cpu=4", True),
        (SRUN + "SLURM_GPU_BIND=closest", True),
        (SRUN + "SLURM_GPU_BIND=map_gpu:1,0", False),
        (SRUN + "SLURM_GPUS_PER_TASK=1 SLURM_GPU_BIND=none", True),
        (SRUN + "SLURM_TRES_BIND=gres/gpu:verbose,map:1,0", False),
        (SRUN + "SLURM_TRES_BIND=gres/nic:closest+gres/gpu:mask:0x1,0x2", False),
        (SRUN + "SLURM_TRES_BIND=gres/nic:per_task:1", True),
        (SRUN + "SLURM_NTASKS_PER_TRES=1", False),
        (SRUN + "SLURM_NTASKS_PER_GPU=2 SLURM_GPUS_ON_NODE=2 CUDA_VISIBLE_DEVICES=0", True),
        (SRUN + "SLURM_GPUS_ON_NODE=2 CUDA_VISIBLE_DEVICES=0", False),
        (SRUN + "SLURM_GPUS_ON_NODE=1 CUDA_VISIBLE_DEVICES=0", True),
        (SRUN + "SLURM_GPUS_ON_NODE=2 CUDA_VISIBLE_DEVICES=0,1", True),
        (SRUN + "SLURM_GPUS_PER_TASK=4 RANK=0 WORLD_SIZE=4 LOCAL_RANK=1", True),
    ],
)
def test_whether_the_ranks_of_a_node_see_the_same_gpus(text, shared):
    views = {detect(variables(f"{text} {more}")).view for more in ("", "SLURM_LOCALID=0 LOCAL_RANK=0")}
    assert (len(views) == 1) == shared


def test_ranks_that_each_see_their_own_gpu_as_the_first_use_nccl():
    sites = [RankSite(0, "a", "0", 0), RankSite(0, "a", "1", 0)]
    places = assign_devices(sites, [DeviceOffer("Linux", "NCCL 2", (), ["cuda:0"], False)] * 2)
    assert (choose_backend(None, places), teams("bridge", places)) == ("nccl", [[0, 1]])


def test_ranks_take_the_named_devices_in_order():
    sites = [RankSite(0, "a", "", 0), RankSite(0, "a", "", 1), RankSite(1, "b", "", 0)]
    offers = [
        DeviceOffer("Linux", "", (), named, True) for named in (["cuda:0"], ["cuda:0"], ["cuda:0", "cuda:1", "cpu"])
    ]
    assert [place.device for place in assign_devices(sites, offers)] == ["cuda:0", "cpu", "cuda:0"]
    assert idle_gpus(sites, offers) == ["cuda:1 on b"]
    with pytest.raises(ValueError, match=r"Node 0 \(a\) has 2 ranks, but its Trainer names only cuda:0"):
        assign_devices(sites, [offer._replace(takes_cpu=False) for offer in offers])
