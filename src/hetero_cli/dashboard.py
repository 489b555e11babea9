"""`hetero dashboard` serves a run's page, and keeps it up to date."""

import ipaddress
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from hetero_cli import page, record, runs
from hetero_cli.page.view import View, describe, view_of, waiting_view


@click.command()
@click.argument("logdir", type=click.Path(path_type=Path))
@click.option("--port", type=click.IntRange(0, 65535), default=8050, show_default=True, help="0 takes a free one.")
@click.option("--host", default="127.0.0.1", show_default=True, help="Whoever reaches it can see the run.")
def dashboard(logdir: Path, port: int, host: str) -> None:
    """Follow the runs in LOGDIR in a browser, until Ctrl-C. None need have started."""
    page.require("plotly", "starlette", "uvicorn")
    import uvicorn

    try:
        listener = socket.create_server((host, port))
    except OSError as error:
        raise click.ClickException(f"Port {port} of {host} cannot be used ({error}). Pass another.") from None
    address, port = listener.getsockname()
    # Without this list of host names, any web site could read the page through DNS rebinding.
    names = ["localhost", host, address] if ipaddress.ip_address(address).is_loopback else ["*"]
    server = uvicorn.Server(uvicorn.Config(_application(logdir, names), log_level="warning"))
    click.echo(f"Following {logdir}{'' if logdir.exists() else ', which does not exist yet,'} at http://{host}:{port}")
    with listener, suppress(KeyboardInterrupt):
        server.run([listener])


def _application(logdir: Path, names: list[str]) -> Any:
    from starlette.applications import Starlette
    from starlette.middleware import Middleware
    from starlette.middleware.trustedhost import TrustedHostMiddleware
    from starlette.responses import HTMLResponse, JSONResponse
    from starlette.routing import Route

    html = page.html(None)

    def view(request: Any) -> JSONResponse:
        return JSONResponse(_view(logdir, request.query_params.get("run", "")), headers={"Cache-Control": "no-store"})

    routes = [Route("/", lambda _: HTMLResponse(html)), Route("/view.json", view)]
    return Starlette(routes=routes, middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=names)])


def _view(logdir: Path, chosen: str) -> View:
    """Return the list of runs, and the view of the ``chosen`` one among them, by default the latest."""
    found: list[record.RunRecord] = []
    try:
        found = runs.find(logdir)
        if paths := [each.path for each in found if chosen in ("", str(each.path))]:
            view = view_of(record.read(paths[0]), is_live=True)
        else:
            view = waiting_view(f"{chosen} is not among the records in {logdir}. Pick another run.")
    except record.UnreadableRecord as error:
        view = waiting_view(str(error))
    return view | {"runs": [[str(each.path), describe(each)] for each in found]}
