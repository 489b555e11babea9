import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_hetero import HeteroStrategy, RayCluster
from lightning_hetero.launchers.ray.inventory import node_of
from lightning_hetero.launchers.ray.placement import (
    ANY_GPU,
    Bundle,
    InsufficientResources,
    NodeResources,
    ResourceRequest,
    place,
)
from lightning_hetero.launchers.ray.visible_gpus import devices_of

BOX, MAC, SPARE = (
    NodeResources("1", "box", "cuda", 16, 2),
    NodeResources("2", "mac", "mps", 8, 1),
    NodeResources("3", "spare", "cpu", 4, 0),
)


def placed(workers=None, cpus=None, gpus=1, least=1):
    bundles = place([SPARE, MAC, BOX], ResourceRequest(workers, cpus, gpus, least))
    return " ".join(f"{each.node.host}/{each.kind}/{each.cpus:g}" for each in bundles)


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        ({}, "box/cuda/8 box/cuda/8 mac/mps/8 spare/cpu/4"),
        ({"cpus": 2}, "box/cuda/2 box/cuda/2 mac/mps/2 spare/cpu/2 spare/cpu/2"),
        ({"workers": {"mps": 1, "cpu": 2}}, "mac/mps/8 spare/cpu/2 spare/cpu/2"),
        ({"workers": 3}, "box/cuda/8 box/cuda/8 mac/mps/8"),
        ({"workers": {"cuda": 3}, "gpus": 0.5}, "box/cuda/5 box/cuda/5 box/cuda/5"),
        ({"workers": {"cuda": 1, "cpu": 2}, "cpus": 4}, "box/cuda/4 box/cpu/4 spare/cpu/4"),
        ({"workers": {ANY_GPU: 1, "cpu": 1}}, "box/cuda/16 spare/cpu/4"),
        ({"workers": {ANY_GPU: 9, "cpu": 0}}, "box/cuda/8 box/cuda/8 mac/mps/8"),
    ],
    ids=str,
)
def test_workers_come_from_what_the_nodes_have(request_, expected):
    assert placed(**request_) == expected


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"workers": {"mps": 2}}, "needed GPU=2, available GPU=1"),
        ({"workers": {"cuda": 3}}, "needed GPU=3, available GPU=2"),
        ({"workers": {"cuda": 2}, "cpus": 9}, "needed CPU=18, available CPU=16"),
        ({"workers": {"cpu": 29}}, "needed CPU=29, available CPU=28"),
        ({"workers": {"cpu": 1}, "cpus": 20}, "must be on one node"),
        ({"least": 5}, "room for 4 worker"),
    ],
    ids=str,
)
def test_a_shortfall_is_named(request_, message):
    with pytest.raises(InsufficientResources, match=message):
        placed(**request_)


@given(
    st.lists(st.tuples(st.sampled_from(["cuda", "mps", "cpu"]), st.integers(0, 9), st.integers(1, 3)), max_size=4),
    st.none()
    | st.integers(1, 6)
    | st.dictionaries(st.sampled_from(["cuda", "mps", "cpu"]), st.integers(1, 4), min_size=1),
    st.sampled_from([None, 0.5, 1, 2]),
    st.sampled_from([0.4, 1, 2]),
)
def test_what_is_placed_fits_and_is_what_was_asked_for(shapes, workers, cpus, gpus):
    nodes = [
        NodeResources(str(n), "", kind, cores, count * (kind != "cpu")) for n, (kind, cores, count) in enumerate(shapes)
    ]
    try:
        bundles = place(nodes, ResourceRequest(workers, cpus, gpus, 1))
    except InsufficientResources:
        return
    groups = [(node, list(own)) for node, own in itertools.groupby(bundles, lambda each: each.node)]
    assert len(groups) == len({each.node for each in bundles})
    for node, own in groups:
        assert sum(each.cpus for each in own) <= node.cpus
        assert sum(each.gpus for each in own) <= node.gpus + 1e-9
        assert all(each.kind in ("cpu", node.kind) and each.cpus + each.gpus > 0 for each in own)
    if isinstance(workers, dict):
        assert {kind: sum(each.kind == kind for each in bundles) for kind in workers} == workers
    assert not isinstance(workers, int) or len(bundles) == workers


@pytest.mark.parametrize(
    ("system", "resources", "kind"),
    [
        ("Darwin", {"GPU": 1, "accelerator_type:M4": 1}, "mps"),
        ("Linux", {"GPU": 1, "accelerator_type:M4": 1}, "cuda"),
        ("Linux", {"GPU": 1, "accelerator_type:Intel-GPU-Max-1550": 1}, "xpu"),
        ("Darwin", {"CPU": 4}, "cpu"),
    ],
)
def test_apples_gpus_are_told_apart(system, resources, kind):
    assert node_of({"NodeID": "1", "NodeManagerHostname": "a", "Resources": resources}, system).kind == kind


def test_a_nodes_workers_see_the_gpus_that_ray_gave_them_and_no_others():
    bundles = [Bundle(BOX, "cuda", 1, 1)] * 2 + [Bundle(BOX, "cpu", 1, 0), Bundle(MAC, "mps", 1, 1)]
    masks = [{"CUDA_VISIBLE_DEVICES": each} for each in ("3", "1", "0,1,2,3")] + [{}, {"CUDA_VISIBLE_DEVICES": "0"}]
    ours = {"CUDA_VISIBLE_DEVICES": "3,1"}
    assert devices_of([*bundles, Bundle(SPARE, "cpu", 1, 0)], masks) == [
        *[("cuda:0", ours), ("cuda:1", ours), ("cpu", ours)],
        *[("mps:0", {}), ("cpu", {"CUDA_VISIBLE_DEVICES": ""})],
    ]


@pytest.mark.parametrize(
    "arguments",
    [
        {"address": "somewhere"},
        {"address": "http://head:8265"},
        {"workers": {"gpu": 2}},
        {"workers": {"cpu": 0}},
        {"workers": True},
        {"cpus_per_worker": 1.5},
        {"gpus_per_worker": 0},
        {"min_workers": 3, "workers": 2},
        {"placement_timeout": -1},
        {"runtime_env": "pip"},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(arguments):
    with pytest.raises(ValueError, match=f"^{next(iter(arguments))} "):
        RayCluster(**arguments)


def test_an_address_is_not_a_cluster():
    with pytest.raises(ValueError, match=r"RayCluster\('auto'\)"):
        HeteroStrategy(cluster="auto")
