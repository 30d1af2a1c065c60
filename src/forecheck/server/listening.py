"""Owns the port, and runs the application on it until it is told to stop."""

import asyncio
import contextlib
import errno
import gc
import os
import resource
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from forecheck import OptionError
from forecheck.server import limits
from forecheck.server.errors import logger

_BACKLOG = 2048
# Longer than clients and proxies keep an idle connection, so that none sends on one just as it is closed.
_IDLE_SECONDS = 120
# Each connection is an open file. This is the most that macOS allows.
_OPEN_FILES = 10240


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


class _Connection(H11Protocol):
    """uvicorn times only the silence after a reply, so a client that never ends its headers would stay for ever.

    It has no setting or hook for that, and the application sees nothing of such a client, so this uses its internals.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._time_silence()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._time_silence()

    def _time_silence(self) -> None:
        if not self.timeout_keep_alive_task and (not self.cycle or self.cycle.response_complete):
            self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.transport.close)


def server_for(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        # Named, so that it behaves the same whatever else is installed.
        loop="asyncio",
        http=_Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",  # It would warn of each request of Java's client, which offers HTTP/2.
        access_log=False,  # A URL may hold a user's text.
        backlog=_BACKLOG,
        timeout_keep_alive=_IDLE_SECONDS,
    )
    return uvicorn.Server(config)


def run(app: ASGIApp, listener: socket.socket) -> None:
    """On SIGTERM or Ctrl-C it takes no new request, and returns once those in progress are done."""
    server, signals = server_for(app), []

    def stop(number: int, frame: object) -> None:
        signals.append(number)
        if len(signals) == 1:
            server.should_exit = True
            logger.warning("Finishing the requests in progress, if any. Ctrl-C stops them.")
        elif number == signal.SIGINT:
            os._exit(130)  # Any gentler way waits for the requests' threads.

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    _allow_open_files()
    # A full collection over all that was imported would hold up a pass.
    gc.freeze()
    # Off the main thread, uvicorn leaves the signals to us.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(server.run, [listener]).result()
    if signal.SIGINT in signals:
        raise KeyboardInterrupt


def _allow_open_files() -> None:
    """The usual limit, 256 or 1,024, would shut out every new client before the queue was full."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
