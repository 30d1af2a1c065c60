"""Starts a server on a free loopback port, and sends it requests."""

import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.client import HTTPResponse

_WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def server(command: Sequence[object]) -> Iterator[str]:
    """The address of a server that takes --host and --port, once its /health answers."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words = list(map(str, [*command, "--host", "127.0.0.1", "--port", port]))
    address = f"http://127.0.0.1:{port}"
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + 120
            while not _is_healthy(address):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"This server did not start: {' '.join(words)}")
                time.sleep(0.2)
            yield address
        finally:
            process.terminate()


def request(url: str, body: object = None) -> HTTPResponse:
    data = None if body is None else json.dumps(body).encode()
    message = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    response: HTTPResponse = _WITHOUT_PROXY.open(message, timeout=600)
    return response


def _is_healthy(address: str) -> bool:
    try:
        request(f"{address}/health").close()
    except OSError:
        return False
    return True
