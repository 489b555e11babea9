import os
from contextlib import ExitStack, closing
from functools import cache
from unittest import mock

import pytest
import torch
from hypothesis import settings

from support.home import Home
from support.lan import Lan, need_namespaces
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


@pytest.fixture
def home():
    need_namespaces()
    with Lan() as lan, Home(lan) as home:
        yield home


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


@pytest.fixture(scope="session")
def mixed_pools():
    with ExitStack() as stack:
        yield cache(lambda kind, backend: stack.enter_context(closing(Pool(2, backend, [kind, "cpu"]))))


@pytest.fixture(
    params=[
        pytest.param(("standin", "mps", None), marks=pytest.mark.standin, id="standin-as-mps"),
        pytest.param(("standin", "cuda", None), marks=pytest.mark.standin, id="standin-as-cuda"),
        pytest.param(("cuda", "cuda", None), marks=pytest.mark.cuda, id="cuda"),
        pytest.param(("cuda", "cuda", "bridge"), marks=pytest.mark.cuda, id="cuda-bridge"),
        pytest.param(("mps", "mps", None), marks=pytest.mark.mps, id="mps"),
    ]
)
def mixed(request, mixed_pools, tmp_path):
    """A GPU rank and then a CPU rank. Its ``flavour`` names the class that drives the GPU."""
    return _mixed(mixed_pools, tmp_path, *request.param)


@pytest.fixture(params=[pytest.param(each, marks=pytest.mark.standin) for each in ("mps", "cuda")], ids="as-{}".format)
def on_standin(request, mixed_pools, tmp_path):
    """The same as `mixed`, on the stand-in only."""
    return _mixed(mixed_pools, tmp_path, "standin", request.param, None)


def _mixed(pools, folder, kind, flavour, backend):
    ranks = Ranks(pools(kind, backend), folder)
    ranks.kind, ranks.flavour, ranks.backend = kind, flavour, backend or ("gloo" if kind == "cuda" else "bridge")
    if kind == "standin":
        from support import standin

        ranks.run(lambda _: standin.drive_as(flavour))
    return ranks
