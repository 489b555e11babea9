"""Records what a host of a `Lan` sends and receives on its cable. As a script, it is the recorder."""

import pickle
import signal
import socket
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

_EVERY_PROTOCOL, _SO_RCVBUFFORCE, _IPV4 = 3, 33, 0x800


class Capture(ExitStack):
    def __init__(self, host):
        super().__init__()
        self._host = host

    def __enter__(self):
        with ExitStack() as stack:
            self._file = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "traffic"
            self._recorder = stack.enter_context(self._host.python("-P", __file__, self._file))
            self._recorder.wait_for("recording")
            self.push(stack.pop_all())
        return self

    def finish(self):
        """Stop, and return the bytes of all packets for each pair of source and destination."""
        self._recorder.process.terminate()
        assert self._recorder.finish(30) == 0, self._recorder.output
        return pickle.loads(self._file.read_bytes())


def record(file):
    streams = defaultdict(bytearray)
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as tap:
        tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 1 << 27)
        tap.bind(("eth0", _EVERY_PROTOCOL))
        tap.settimeout(0.02)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        print("recording")
        while True:
            try:
                packet, (_, protocol, *_) = tap.recvfrom(1 << 17)
            except TimeoutError:
                if signal.SIGTERM in signal.sigpending():
                    break
            else:
                if protocol == _IPV4:
                    streams[socket.inet_ntoa(packet[12:16]), socket.inet_ntoa(packet[16:20])] += packet
    Path(file).write_bytes(pickle.dumps(dict(streams)))


if __name__ == "__main__":
    record(sys.argv[1])
