import os
from contextlib import closing, nullcontext
from unittest import mock

import pytest
import torch

from lightning_hetero.comm import nccl, world
from lightning_hetero.comm.backends import RankLocation, choose_backend, teams, trusted_networks
from lightning_hetero.control import network
from lightning_hetero.devices import KINDS
from support.models import Net, fitted, samples
from support.pool import Pool, Ranks


def places(*nodes):
    """Each node as "system device device ..."."""
    return [
        RankLocation(number, system, device, "NCCL 2.27" * (system == "Linux"))
        for number, (system, *devices) in enumerate(node.split() for node in nodes)
        for device in devices
    ]


@pytest.mark.parametrize(
    ("nodes", "backend"),
    [
        (["Linux cuda:0 cuda:1"], "nccl"),
        (["Linux cuda:0", "Linux cuda:0"], "bridge"),
        (["Linux cuda:0 cuda:0"], "gloo"),
        (["Linux cuda:0 cpu"], "gloo"),
        (["Darwin cpu cpu"], "gloo"),
        (["Darwin mps:0 cpu"], "bridge"),
        (["Linux xpu:0 cpu"], "bridge"),
        (["Linux cpu", "Darwin cpu"], "bridge"),
        (["Linux cuda:0", "Linux cpu"], "bridge"),
    ],
    ids=str,
)
def test_the_default(nodes, backend):
    assert choose_backend(None, places(*nodes)) == backend


@pytest.mark.parametrize(
    ("nodes", "backend", "why"),
    [
        (["Linux cuda:0 cpu"], "nccl", "rank 1 is on cpu"),
        (["Linux cuda:0 cuda:0"], "nccl", "ranks 0 and 1 share cuda:0"),
        (["Darwin cpu mps:0"], "gloo", "rank 1 is on mps:0"),
        (["Linux cpu", "Darwin cpu"], "gloo", "rank 0 runs Linux and rank 1 Darwin"),
    ],
)
def test_an_impossible_choice_is_refused(nodes, backend, why):
    with pytest.raises(ValueError, match=why):
        choose_backend(backend, places(*nodes))


@pytest.mark.parametrize(
    ("first", "second", "backend"),
    [
        ({"SLURM_JOB_ID": "7"}, {"SLURM_JOB_ID": "7", "HETERO_ENCRYPT": "0"}, "nccl"),
        ({"PBS_JOBID": "7.head"}, {"PBS_JOBID": "7.head"}, "nccl"),
        ({"HETERO_ENCRYPT": "0"}, {"HETERO_ENCRYPT": "0"}, "nccl"),
        ({"SLURM_JOB_ID": "7"}, {"SLURM_JOB_ID": "8"}, "bridge"),
        ({"SLURM_JOB_ID": "7"}, {}, "bridge"),
        ({"HETERO_ENCRYPT": "0"}, {"HETERO_ENCRYPT": "1"}, "bridge"),
    ],
    ids=str,
)
def test_nccl_crosses_only_a_network_that_every_rank_trusts(first, second, backend):
    def trusting(place, variables):
        with mock.patch.dict(os.environ, variables, clear=True):
            return place._replace(networks=trusted_networks())

    ranks = list(map(trusting, places("Linux cuda:0", "Linux cuda:0"), (first, second)))
    assert (choose_backend(None, ranks), choose_backend("nccl", ranks)) == (backend, "nccl")


@pytest.mark.parametrize(("version", "hip"), [((2, 26, 2), None), ((2, 27, 3), "6.4")], ids=["older", "AMD"])
def test_nccl_is_not_chosen_between_releases_or_makers(version, hip):
    def built(place, version, hip):
        with (
            mock.patch.object(torch.distributed, "is_nccl_available", return_value=True),
            mock.patch.object(torch.cuda.nccl, "version", return_value=version),
            mock.patch.object(torch.version, "hip", hip),
        ):
            return place._replace(nccl=nccl.release(), networks=("declared",))

    ranks = list(map(built, places("Linux cuda:0", "Linux cuda:0"), [(2, 27, 3), version], [None, hip]))
    assert choose_backend(None, ranks) == "bridge"
    with pytest.raises(ValueError, match=r"rank 0 has NCCL 2\.27\.3 and rank 1 (NCCL 2\.26\.2|RCCL 2\.27\.3)"):
        choose_backend("nccl", ranks)


def test_nccl_that_is_tied_to_loopback_is_refused_between_machines():
    os.environ.pop("NCCL_SOCKET_IFNAME", None)
    with mock.patch.object(network, "interfaces", return_value={"10.0.0.5": "eth0", "127.0.0.1": "lo"}):
        network.bind_nccl("127.0.0.1", spans_nodes=False)
        with pytest.raises(ValueError, match="selects only loopback"):
            network.bind_nccl("10.0.0.5", spans_nodes=True)


def test_the_gpus_of_each_node_make_a_team():
    ranks = places("Linux cuda:0 cpu cuda:1 cuda:1", "Darwin mps:0", "Linux cuda:0", "Linux cuda:0 cuda:1")
    assert teams("bridge", ranks) == [[0, 2], [6, 7]]
    assert teams("nccl", places("Linux cuda:0 cuda:1")) == []


def test_only_a_teams_leader_crosses_the_slow_hop(three_ranks):
    def scenario(rig):
        with (
            mock.patch.object(world, "teams", return_value=[[1, 2]]),
            mock.patch.object(KINDS[rig.accelerator], "team_backend", "bridge"),
            mock.patch.object(world.dist, "all_reduce", wraps=world.dist.all_reduce) as all_reduce,
        ):
            final = fitted(rig.trainer(), Net(), rig.loader(samples(41), 4))
        sizes = {call.kwargs["group"].size() for call in all_reduce.call_args_list if call.args[0].numel() > 1}
        assert rig.reference or sizes == (set() if rig.rank == 2 else {2})
        return final

    three_ranks.match_reference(scenario)
    assert "ranks 1, 2 sum among themselves first" in three_ranks.output


@pytest.mark.cuda
@pytest.mark.parametrize("gpus", [1, 2])
def test_a_team_over_real_nccl(tmp_path, gpus):
    """With one GPU a team is forced, which takes the path through NCCL and the streams but sums nothing."""
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} NVIDIA GPUs")

    def scenario(rig):
        def reduce(tensor, leader, group, **options):
            # A single element only opens the connection.
            used.update([(torch.distributed.get_backend(group), group.size())] * (tensor.numel() > 1))
            return stock(tensor, leader, group=group, **options)

        used, stock = set(), torch.distributed.reduce
        with (
            mock.patch.object(world, "teams", return_value=[[0]]) if gpus == 1 else nullcontext(),
            mock.patch.object(torch.distributed, "reduce", reduce),
        ):
            final = fitted(rig.trainer(), Net(torch.nn.Linear(8, 8)), rig.loader(samples(41), 4))
        assert used == ({("nccl", gpus)} if rig.rank < gpus and not rig.reference else set())
        return final

    with closing(Pool(gpus + 1, None, [*(f"cuda:{index}" for index in range(gpus)), "cpu"])) as pool:
        Ranks(pool, tmp_path).match_reference(scenario)


def test_a_later_trainer_may_choose_another_backend(two_ranks):
    def scenario(rig):
        used = []
        for backend in ("bridge", rig.backend):
            rig.trainer(hetero={"process_group_backend": backend}, max_steps=1).fit(Net(), rig.loader(samples(8), 4))
            used.append(torch.distributed.get_backend())
        assert used == ["bridge", rig.backend]

    two_ranks.run(scenario)
