"""Owns the port, and runs the application on it until it is told to stop."""

import asyncio
import errno
import gc
import signal
import socket

import uvicorn
from starlette.types import ASGIApp

from forecheck import OptionError
from forecheck.server import limits
from forecheck.server.errors import logger

_BACKLOG = 2048
# Longer than clients and proxies keep an idle connection, so that none sends on one just as it is closed.
_IDLE_SECONDS = 120


def listen(host: str, port: int) -> socket.socket:
    """Clients can connect from now on, and wait until the application runs."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host.strip("[]"), port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise OptionError(f"Port {port} is in use. Stop what listens there, or give another --port.") from None
        raise OptionError(f"Cannot listen on {host!r}, port {port}: {error}.") from None
    # Connections inherit these: a token leaves at once, and Linux drops a client that has stopped reading.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * limits.STALL_SECONDS))
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if requests := self.server_state.tasks:
            logger.warning("Finishing the requests in progress (%d). Ctrl-C stops them.", len(requests))
        await super().shutdown(sockets)
        # After a forced stop, they end as if their clients had left, rather than each with a traceback.
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        if requests:
            await asyncio.wait(requests)


def server_for(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        # Named, so that it behaves the same whatever else is installed.
        loop="asyncio",
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,  # A URL may hold a user's text.
        backlog=_BACKLOG,
        timeout_keep_alive=_IDLE_SECONDS,
    )
    return _Server(config)


def run(app: ASGIApp, listener: socket.socket) -> None:
    """On SIGTERM or Ctrl-C it takes no new request, and returns once those in progress are done."""
    server = server_for(app)
    # uvicorn raises the signal again once it has drained, which would otherwise kill the process.
    signal.signal(signal.SIGTERM, server.handle_exit)
    # A full collection over all that was imported would hold up a pass.
    gc.freeze()
    server.run([listener])
