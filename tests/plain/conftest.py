import pytest

from lightning_hetero.remote.driver import session
from support.processes import STARTUP


@pytest.fixture(scope="module", autouse=True)
def _shared_workers(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("plain"))
        patch.syspath_prepend(STARTUP)
        yield
        session.close()


@pytest.fixture(autouse=True)
def _all_workers():
    """A worker that an earlier test has lost, or that sat out, would come back only in the middle of this one."""
    if session._sessions and len(session._sessions[0].members) < session._sessions[0].starting_size:
        session.close()
