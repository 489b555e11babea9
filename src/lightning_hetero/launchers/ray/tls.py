"""Recognises a cluster that `hetero cluster` has started, and gives this process its TLS settings.

Ray reads its TLS variables in Python whenever it opens a channel, and in C++ once, and again as a driver connects.
It reaches each node by IP address, and both ends show a certificate.
"""

import os
import socket
import ssl
from contextlib import ExitStack, suppress
from typing import Any

import grpc  # type: ignore[import-untyped]
import psutil
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.exceptions import AuthenticationError
from ray.util.client.common import GRPC_OPTIONS

from lightning_hetero.base.log import logger
from lightning_hetero.base.timeouts import timeouts
from lightning_hetero.control import certificates, network
from lightning_hetero.launchers.ray import node

# A client may reach the head by any name, or through a forwarded port. Every node's certificate has this one.
_ANY_NAME: Any = ("grpc.ssl_target_name_override", "localhost")

ray_overrides = ExitStack()
"""Closing this stack restores the user's own Ray settings."""


def matching_token(host: str, port: int, tokens: list[str]) -> str | None:
    """Return the token of the cluster at that port, or ``None`` if it lacks our TLS. No token is sent.

    Raises:
        ConnectionError: The cluster has our TLS, but none of ``tokens``.
    """
    if (shown := _certificate_at(host, port)) is None or shown.issuer != _authority("").subject:
        return None
    for token in tokens:
        with suppress(InvalidSignature):
            shown.verify_directly_issued_by(_authority(token))
            return token
    raise ConnectionError(
        f"The cluster at {host}:{port} has another token than this machine. Run `hetero cluster up` on the head "
        f"again, and use the {node.TOKEN} that it prints."
    )


def use_if_ours(host: str, port: int, as_client: bool) -> dict[str, Any] | None:
    """Apply `ray_overrides` for a cluster of `hetero cluster`, and return its options for ``ray.init``.

    Any other Ray gets ``None``, and keeps the user's settings.
    """
    own, usual = node.running(), _usual_token()
    node_token = node.read_token() if own else None
    token = matching_token(host, port, [each for each in (node_token, usual) if each])
    if token is None:
        if "RAY_USE_TLS" not in os.environ:
            if own and _is_same(own.address, host, port):
                raise ConnectionError(f"The cluster at {host}:{port} answers without TLS. {node.UPGRADE}")
            if usual == node_token or usual.startswith(node.TOKEN_PREFIX):
                _check_plain_text(host, port)
        return None
    if as_client:
        _apply({node.TOKEN: token, "RAY_AUTH_MODE": "token"})
        GRPC_OPTIONS.append(_ANY_NAME)
        ray_overrides.callback(GRPC_OPTIONS.remove, _ANY_NAME)
        authority, certificate, key = (each.encode() for each in certificates.issue(token.encode()))
        return {"_credentials": grpc.ssl_channel_credentials(authority, key, certificate)}
    if token != node_token:
        raise ConnectionError(
            f"This machine is not a node of the Ray cluster at {host}:{port}. "
            f"From outside the cluster, use 'ray://{host}:10001'."
        )
    _apply({node.TOKEN: token} | node.variables())
    return {}


def _check_plain_text(host: str, port: int) -> None:
    """Refuse to send a cluster's token to a Ray without TLS, unless the user runs that Ray on this machine."""
    risk = (
        f"The Ray at {host}:{port} lacks the TLS of `hetero cluster`, and would get that cluster's token unencrypted."
    )
    if not network.is_here(host) and not _has_node_here(host, port):
        raise ConnectionError(
            f"{risk} {node.UPGRADE} If you started it yourself, set {node.TOKEN} to a token of its own, or accept "
            "this with RAY_USE_TLS=0."
        )
    logger.warning(f"{risk} Give it its own {node.TOKEN}, or accept this with RAY_USE_TLS=0.")


def _has_node_here(host: str, port: int) -> bool:
    """Look for a raylet of that head with one of our addresses, since a container may see other machines' raylets."""
    for process in psutil.process_iter(["cmdline"]):
        options = dict(word.partition("=")[::2] for word in process.info["cmdline"] or ())
        head, address = options.get("--gcs-address"), options.get("--node_ip_address")
        if head and address and network.is_here(address) and _is_same(head, host, port):
            return True
    return False


def _is_same(address: str, host: str, port: int) -> bool:
    other_host, _, other_port = address.rpartition(":")
    is_shared = bool(set(network.resolve(host)) & set(network.resolve(other_host)))
    return other_port == str(port) and (is_shared or (network.is_here(host) and network.is_here(other_host)))


def _certificate_at(host: str, port: int) -> x509.Certificate | None:
    """Fetch the certificate unverified. It only chooses the settings, with which Ray then verifies the server."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    with (
        suppress(OSError),
        socket.create_connection((host, port), timeouts().probe) as connection,
        context.wrap_socket(connection) as tls,
    ):
        return x509.load_der_x509_certificate(tls.getpeercert(binary_form=True) or b"")
    return None


def _authority(token: str) -> x509.Certificate:
    return x509.load_pem_x509_certificate(certificates.issue(token.encode()).authority.encode())


def _usual_token() -> str:
    """Return the token that Ray would send under the user's settings, which is empty if there is none."""
    (loader := AuthenticationTokenLoader.instance()).reset_cache()
    with suppress(AuthenticationError):
        return str(loader.get_raw_token()) if loader.has_token() else ""
    return ""


def _apply(variables: dict[str, str]) -> None:
    ray_overrides.callback(node.configure_ray, {name: os.environ.get(name) for name in variables})
    node.configure_ray(variables)
