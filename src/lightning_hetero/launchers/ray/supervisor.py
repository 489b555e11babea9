"""Runs a Ray node, and starts it again when the head has dropped it:  python supervisor.py HOST:PORT COMMAND...

The head drops a node that has been silent for about a minute, as when a laptop sleeps, and the node's Ray then exits.
This is run by its path, so that it imports neither this package nor torch.
"""

import signal
import socket
import subprocess
import sys
import time

STOPPED = "hetero: this machine's node has stopped."
_PAUSE = 3.0  # Seconds.


def main() -> None:
    (host, _, port), command = sys.argv[1].rpartition(":"), sys.argv[2:]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    while True:
        with subprocess.Popen(command) as node:
            try:
                node.wait()
            finally:
                node.terminate()
        print(STOPPED, flush=True)
        if not _wait_for_head(host, int(port)):
            return


def _wait_for_head(host: str, port: int) -> bool:
    """Block until the head's machine answers, and return whether Ray still runs there."""
    while True:
        time.sleep(_PAUSE)
        try:
            socket.create_connection((host, port), _PAUSE).close()
        except ConnectionRefusedError:
            return False
        except OSError:
            continue
        return True


if __name__ == "__main__":
    main()
