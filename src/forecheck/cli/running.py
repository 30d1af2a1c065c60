"""`forecheck ps` and `forecheck stop`, which talk to a running server."""

import json
import os
import re
import sys
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

import rich_click as click

from forecheck import ForecheckError, OptionError
from forecheck.cli.flags import JSON, command, flag
from forecheck.cli.terminal import eprint, print_table, size_text

_HOST_HELP = "The server's host, HOST:PORT or URL. Default: $FORECHECK_HOST, or else 127.0.0.1."
_SERVER_FLAGS = [
    flag("--host", str, _HOST_HELP, envvar="FORECHECK_HOST"),
    flag("--port", click.IntRange(1, 65535), "The server's port. Default: that of --host, or else 8000."),
    flag("--api-key", str, "The server's key. Default: the first in $FORECHECK_API_KEY."),
]
_TIMEOUT_SECONDS = 60
_YEAR_MINUTES = 365 * 24 * 60


class _Server:
    def __init__(self, host: str | None, port: int | None, api_key: str | None) -> None:
        import httpx2  # The other commands start faster without it.

        host = (host or "127.0.0.1").strip()
        is_url, is_bare_ipv6 = "://" in host, host.count(":") > 1 and "[" not in host
        try:
            url = httpx2.URL(host if is_url else f"http://[{host}]" if is_bare_ipv6 else f"http://{host}")
        except httpx2.InvalidURL:
            raise OptionError(f"--host takes a host, HOST:PORT or a URL, not {host!r}.") from None
        # A server that listens on every address is reached on loopback.
        reachable = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(url.host, url.host)
        has_port = is_url or (not is_bare_ipv6 and re.search(r":\d+/?$", host))
        url = url.copy_with(host=reachable, port=port or (url.port if has_port else 8000))
        self.address = str(url).rstrip("/").removesuffix("/v1")
        key = api_key or next(iter(os.environ.get("FORECHECK_API_KEY", "").split()), None)
        if key and not re.fullmatch("[!-~]+", key):
            raise OptionError("An API key must be printable ASCII without spaces.")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    def running(self) -> list[dict[str, Any]]:
        models = self.request("/api/ps").get("models")
        if not isinstance(models, list) or not all(isinstance(each, dict) and "name" in each for each in models):
            raise ForecheckError(f"{self.address} does not list its models as a Forecheck server does.")
        return models

    def listed_name(self, name: str) -> str:
        """The name under which the server lists the model that a request would get by this one."""
        with suppress(ForecheckError):
            return str(self.request(f"/v1/models/{quote(name, safe='')}").get("id", name))
        return name

    def request(self, path: str, body: object = None) -> dict[str, Any]:
        import httpx2

        method, url = "GET" if body is None else "POST", self.address + path
        try:
            # A proxy that the environment names for downloads would get the key, and cannot reach loopback.
            with httpx2.Client(headers=self._headers, timeout=_TIMEOUT_SECONDS, trust_env=False) as client:
                reply = client.request(method, url, json=body)
        except httpx2.HTTPError as cause:
            raise ForecheckError(
                f"No server answers at {self.address} ({cause}). Start `forecheck serve`, or give --host and --port."
            ) from None
        if reply.status_code == 401:
            raise ForecheckError(f"{self.address} needs its API key. Give --api-key, or set FORECHECK_API_KEY.")
        with suppress(ValueError, RecursionError):
            if reply.is_success and isinstance(content := reply.json(), dict):
                return content
        raise ForecheckError(f"{url} answered HTTP {reply.status_code}: {reply.text!r:.300}")


@command(*_SERVER_FLAGS, JSON)
def ps(as_json: bool, **address: Any) -> None:
    """List the models that a running server has loaded."""
    models = _Server(**address).running()
    if as_json:
        print(json.dumps({"models": models}))
    else:
        print_table([["NAME", "SIZE", "PROCESSOR", "CONTEXT", "UNTIL"], *map(_row, models)])


@command(
    click.RichArgument(["name"], metavar="MODEL", help="A name that `ps` shows, or the end of one."), *_SERVER_FLAGS
)
def stop(name: str, **address: Any) -> None:
    """Unload a model from a running server."""
    server = _Server(**address)
    name = _loaded_name(server.listed_name(name), [str(each["name"]) for each in server.running()])
    server.request("/api/generate", {"model": name, "keep_alive": 0, "stream": False})
    if any(each["name"] == name for each in server.running()):
        eprint(f"{name} is still loaded. It is answering a request, or the server keeps it.")
        sys.exit(1)
    eprint(f"Unloaded {name}.")


def _loaded_name(given: str, loaded: list[str]) -> str:
    """The name is checked here, since a server with one model would take any name for it."""
    plain = {name: name.lower().removesuffix(":latest") for name in loaded}
    wanted = given.lower().removesuffix(":latest")
    matches = [given] if given in loaded else [name for name in loaded if plain[name] == wanted]
    if len(matches := matches or [name for name in loaded if plain[name].endswith(f"/{wanted}")]) != 1:
        problem = "may mean several models" if matches else "is not loaded"
        raise OptionError(f"{given} {problem}. The server has {', '.join(matches or loaded) or 'none'} loaded.")
    return matches[0]


def _row(model: dict[str, Any]) -> list[str]:
    size = size_text(model["size"]) if isinstance(model.get("size"), int) else "?"
    processor = "GPU" if model.get("size_vram") else "CPU"
    return [str(model["name"]), size, processor, str(model.get("context_length", "?")), _until(model.get("expires_at"))]


def _until(expiry: Any) -> str:
    try:
        minutes = (datetime.fromisoformat(expiry) - datetime.now(UTC)).total_seconds() / 60
    except (TypeError, ValueError):
        return "?"
    if minutes > _YEAR_MINUTES:
        return "forever"
    if minutes < 2:
        return f"{max(0, 60 * minutes):.0f} seconds from now"
    return f"{minutes:.0f} minutes from now" if minutes < 120 else f"{minutes / 60:.0f} hours from now"
