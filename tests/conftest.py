import os
from unittest import mock

import pytest
import torch
from hypothesis import settings

from support.pool import Pool, Ranks

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("quick")
# The references are tiny, and a second thread would only spin while ranks need the core.
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption(
        "--accelerator",
        default="cpu",
        choices=["cpu", "cuda"],
        help="where the shared ranks and the reference compute; with cuda they all use the first GPU",
    )
    parser.addoption(
        "--backend",
        choices=["gloo", "bridge"],
        help="for all shared ranks; by default the pool of 2 is on Gloo and the pool of 3 on the bridge",
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("mps") and not torch.backends.mps.is_available():
        pytest.skip("needs an Apple GPU")
    if item.get_closest_marker("standin") and not hasattr(torch.utils.backend_registration, "_DummyBackendModule"):
        pytest.skip("needs a torch in which a device can be written in Python")


@pytest.fixture(autouse=True)
def _no_leaks():
    with mock.patch.dict(os.environ):
        yield
    assert not torch.distributed.is_initialized(), "a process group was left open"


@pytest.fixture(scope="session")
def pools(request):
    chosen = request.config.getoption("--backend")
    pools = {2: Pool(2, chosen or "gloo"), 3: Pool(3, chosen or "bridge")}
    yield pools
    try:
        pools[2].close()
    finally:
        pools[3].close()


@pytest.fixture(params=[2, 3], ids="{}-ranks".format)
def ranks(request, pools, tmp_path):
    return Ranks(pools[request.param], tmp_path, request.config.getoption("--accelerator"))


@pytest.fixture
def two_ranks(request, pools, tmp_path):
    return Ranks(pools[2], tmp_path, request.config.getoption("--accelerator"))


@pytest.fixture
def three_ranks(request, pools, tmp_path):
    return Ranks(pools[3], tmp_path, request.config.getoption("--accelerator"))


@pytest.fixture(
    scope="session",
    params=[
        pytest.param(("standin", None), marks=pytest.mark.standin),
        pytest.param(("cuda", None), marks=pytest.mark.cuda),
        pytest.param(("cuda", "bridge"), marks=pytest.mark.cuda),
        pytest.param(("mps", None), marks=pytest.mark.mps),
    ],
    ids=lambda param: "-".join(filter(None, param)),
)
def mixed_pool(request):
    kind, backend = request.param
    yield (pool := Pool(2, backend, [kind, "cpu"]))
    pool.close()


@pytest.fixture
def mixed(mixed_pool, tmp_path):
    """A GPU rank and then a CPU rank."""
    ranks = Ranks(mixed_pool, tmp_path)
    ranks.kind = mixed_pool.devices[0]
    ranks.backend = mixed_pool.backend or ("gloo" if ranks.kind == "cuda" else "bridge")
    return ranks
