"""The page over HTTP: read-only, and only for the names by which this machine expects to be called."""

from __future__ import annotations

import errno
import ipaddress
import re
import socket
from collections.abc import Collection

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from speedtrap.core.errors import UserError
from speedtrap.dashboard.encoding import script
from speedtrap.dashboard.site_data import ASSETS
from speedtrap.dashboard.watching import WatchedSite
from speedtrap.store import Store

USUAL_PORT = 8787
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
_HOST = re.compile(r"(?:\[(?P<address>[\da-f:.]+)\]|(?P<name>[\w.-]+))(?::\d+)?")
_HEADERS = [
    # Data files are scripts, which any other site could otherwise load and read.
    ("Cross-Origin-Resource-Policy", "same-origin"),
    ("Content-Security-Policy", "frame-ancestors 'self'"),
    ("X-Content-Type-Options", "nosniff"),
    ("Cache-Control", "no-cache"),
]


class _Guard:
    """Refuses a foreign Host, which is how a web page reaches a loopback server by pointing its own name at it."""

    def __init__(self, app: ASGIApp, hosts: Collection[str]) -> None:
        self._app = app
        self._hosts = {host.lower() for host in (*_LOOPBACK_NAMES, *hosts)}

    def _is_expected(self, scope: Scope) -> bool:
        host = _HOST.fullmatch(Headers(scope=scope).get("host", "").lower())
        own_address, _ = scope["server"]
        return host is not None and (host["address"] or host["name"]) in {*self._hosts, own_address}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = PlainTextResponse("Unexpected Host header. To allow a name, start with --allow-host NAME.\n", 400)
        await (self._app if self._is_expected(scope) else refusal)(scope, receive, send)


def server(store: Store, hosts: Collection[str]) -> uvicorn.Server:
    """Analyses the store before it returns."""
    watched = WatchedSite(store)

    def data_file(request: Request) -> Response:
        name = request.path_params["name"]
        site = watched.newest() if name in ("site", "version") else watched.site
        # The page asks with the version that it holds, and needs only to learn that there is a newer one.
        is_outdated = name not in ("site", "version") and request.query_params.get("v", site.version) != site.version
        try:
            is_news = is_outdated or name == "version"
            content = script(site.version, {"problem": watched.problem}) if is_news else site.script(name)
            return Response(content, media_type="text/javascript")
        except (FileNotFoundError, UserError):
            return PlainTextResponse("Not Found", 404)

    app = Starlette(
        routes=[Route("/data/{name}.js", data_file), Mount("/", StaticFiles(directory=ASSETS, html=True))],
        middleware=[Middleware(_Guard, hosts=hosts), Middleware(GZipMiddleware, compresslevel=1)],
    )
    config = uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", proxy_headers=False, headers=_HEADERS)
    return uvicorn.Server(config)


def listen(host: str, port: int | None) -> socket.socket:
    """With no port given: the usual one, or any other if that is taken."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, USUAL_PORT if port is None else port), family=family)
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return listen(host, 0)
        raise UserError(f"cannot listen on {host}: {error.strerror}. Try another --host or --port.") from None
    # Connections inherit this. Without it, each small reply waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = socket.gethostname()
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/"
