"""A process that carries TCP connections over mutual TLS, to or from a port on loopback.

It is a process of its own so that it goes on while its rank holds the GIL, and until its rank has exited: NCCL's
threads use the store at both times. It is run by path, and so imports only the standard library.
"""

import asyncio
import json
import os
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import weakref
from contextlib import closing, suppress

_HANDSHAKE = 20.0
_POLL = 0.1
_REMEDY = "If that machine is yours, give it the same HETERO_TOKEN and the same release of lightning-hetero."


class Tunnel:
    """Forwards each connection of ``listener`` to ``target``, until this object is dropped or its process ends.

    Args:
        pem: The authority's certificate, and this machine's key with its certificate.
        serves: Whether the listener's side is the encrypted one.
    """

    def __init__(self, listener: socket.socket, target: tuple[str, int], pem: tuple[str, str], serves: bool) -> None:
        settings = json.dumps([os.getpid(), listener.fileno(), target, pem, serves])
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__], stdin=subprocess.PIPE, pass_fds=[listener.fileno()], process_group=0
        )
        assert process.stdin is not None
        with process.stdin:
            process.stdin.write(settings.encode())
        weakref.finalize(self, _stop, process).atexit = False


def tls_context(pem: tuple[str, str], serves: bool) -> ssl.SSLContext:
    """Make a TLS context that accepts any peer with a certificate from the same authority, and no other."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if serves else ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_REQUIRED
    tls.load_verify_locations(cadata=pem[0])
    with tempfile.NamedTemporaryFile("w") as file:
        print(pem[1], file=file, flush=True)
        tls.load_cert_chain(file.name)
    return tls


def _stop(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()


async def _run(parent: int, descriptor: int, target: tuple[str, int], pem: tuple[str, str], serves: bool) -> None:
    tls, refused = tls_context(pem, serves), set()

    async def forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError):
            try:
                if serves:
                    await writer.start_tls(tls, ssl_handshake_timeout=_HANDSHAKE)
            except ssl.SSLError:
                if (caller := writer.get_extra_info("peername")[0]) not in refused:
                    refused.add(caller)
                    print(f"hetero: refused a connection from {caller}. {_REMEDY}", file=sys.stderr)
                return
            far_reader, far_writer = await asyncio.open_connection(*target, ssl=None if serves else tls)
            await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))

    await asyncio.start_server(forward, sock=socket.socket(fileno=descriptor), backlog=socket.SOMAXCONN)
    while os.getppid() == parent:
        await asyncio.sleep(_POLL)
    # What the rank wrote last, such as the cause of its failure, may still be on its way.
    await asyncio.sleep(_POLL)
    os._exit(0)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


if __name__ == "__main__":
    # A scheduler signals every process of a job, and the ranks need the store to stop in order.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    asyncio.run(_run(*json.load(sys.stdin)))
