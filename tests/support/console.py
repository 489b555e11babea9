"""A driver that stays up and runs whatever a test sends it:  console.py SOCKET"""

import sys
import traceback
import uuid
import warnings
from multiprocessing.connection import Client, Listener, wait
from pathlib import Path

import cloudpickle

TESTS = Path(__file__).resolve().parents[1]


class Console:
    """The test's end. The script is copied to the host's own disk, as a user's would be there."""

    def __init__(self, stack, lan, host, env=None, runner=(sys.executable,)):
        (host.files / "project").mkdir(exist_ok=True)
        source = Path(__file__).read_text().replace("Path(__file__).resolve().parents[1]", f"Path({str(TESTS)!r})", 1)
        (host.files / "project/console.py").write_text(source)
        listener = stack.enter_context(Listener(str(lan.folder / f"{uuid.uuid4().hex[:8]}.socket")))
        listener._listener._socket.settimeout(60)
        self.folder = host.files / "project"
        self.program = stack.enter_context(host.start(*runner, "console.py", listener.address, cwd="project", env=env))
        self._connection = stack.enter_context(listener.accept())

    def run(self, function, timeout=200):
        before = len(self.program.output)
        self._connection.send_bytes(cloudpickle.dumps(function))
        answered = wait([self._connection], timeout)
        self.output = self.program.output[before:]
        assert answered, f"the driver hung\n{self.output}"
        result, error = cloudpickle.loads(self._connection.recv_bytes())
        assert error is None, self.output + error
        return result

    def end(self):
        self._connection.send_bytes(b"")
        assert self.program.finish(60) == 0, self.program.output[-3000:]


if __name__ == "__main__":
    sys.path += [str(TESTS), str(TESTS.parent)]
    warnings.simplefilter("ignore")
    with Client(sys.argv[1]) as test:
        while task := test.recv_bytes():
            try:
                reply = (cloudpickle.loads(task)(), None)
            except BaseException:
                reply = (None, traceback.format_exc())
            test.send_bytes(cloudpickle.dumps(reply))
