"""Access control: API keys, and for a server without a key, checks of `Origin` and `Host`."""

import hmac
import ipaddress
import os
import re
from collections.abc import Sequence

from starlette.requests import Request

from forecheck import OptionError
from forecheck.server.errors import ApiError
from forecheck.server.state.client import Client

KEY_VARIABLE = "FORECHECK_API_KEY"
# Hosts that no web site can own: an IP address, a name without a dot, or a name in a domain reserved for local use.
_LOCAL_HOST = re.compile(r"[\d.]+|[\da-f.]*:[\da-f:.]*|[^.]*|.*\.(localhost|local|internal|home\.arpa)")

# Pages that this machine serves, and desktop apps, whose schemes no site can claim. This is Ollama's list, with IPv6.
LOCAL_ORIGINS = (
    r"https?://(localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\])(:\d+)?|(app|file|tauri|vscode-webview|vscode-file)://.*"
)


def keys_from_environment() -> list[str]:
    """The space-separated keys in `KEY_VARIABLE`. A blank value gives an empty key, which `AccessControl` refuses."""
    return [] if KEY_VARIABLE not in os.environ else os.environ[KEY_VARIABLE].split() or [""]


class AccessControl:
    """The FastAPI dependency that admits a request and returns its `Client`. Only `/health` and the page skip it."""

    def __init__(
        self, api_keys: Sequence[str] = (), cors_origins: Sequence[str] = (), allowed_hosts: Sequence[str] = ()
    ) -> None:
        if not all(re.fullmatch("[!-~]+", key) for key in api_keys):
            raise OptionError("An API key must be printable ASCII without spaces, and not empty.")
        for origin in cors_origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*A-Z]+", origin):
                raise OptionError(f"A CORS origin is * or looks like https://example.com:8080, not {origin!r}.")
        for host in allowed_hosts:
            if not re.fullmatch(r"[\w.-]+(:\d+)?", host, re.ASCII):
                raise OptionError(f"An allowed host is a name such as llm.example.com, not {host!r}.")
        self.cors_origins = cors_origins
        self._allowed_hosts = set(map(_hostname, allowed_hosts))
        self._clients = {key: Client(key) for key in api_keys}
        self._keyless_client = None if api_keys else Client(None)

    async def __call__(self, request: Request) -> Client:
        if self._keyless_client is None:
            return self._authenticate(request)
        self._check_origin(request)
        self._check_host(request.headers.get("host", ""))
        return self._keyless_client

    def is_open_on(self, address: str) -> bool:
        """Whether other machines could use a server that listens on this address, without a key."""
        return self._keyless_client is not None and not _is_loopback(address)

    def _authenticate(self, request: Request) -> Client:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        for offered in (bearer.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")):
            for key, client in self._clients.items():
                if hmac.compare_digest(offered.encode(), key.encode()):
                    return client
        raise ApiError(
            "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.",
            status=401,
            code="invalid_api_key",
            headers={"WWW-Authenticate": "Bearer"},
        )

    def _check_origin(self, request: Request) -> None:
        """Refuses cross-site requests. CORS only hides the reply: any web page can still post to loopback.

        With DNS rebinding a page can pass as same-origin, so on loopback only local and allowed hosts count.
        """
        origin = request.headers.get("origin", "")
        scheme, _, host = origin.partition("://")
        # Editors and browser extensions have schemes of their own, which no page can claim.
        if scheme not in ("http", "https", "null") or origin in self.cors_origins or "*" in self.cors_origins:
            return
        if re.fullmatch(LOCAL_ORIGINS, origin):
            return
        address, _ = request.scope.get("server") or ("", 0)
        name = _hostname(host)
        is_rebound = _is_loopback(address) and not (_is_loopback(name) or name in ("0.0.0.0", *self._allowed_hosts))
        if is_rebound or host != request.headers.get("host"):
            raise ApiError(
                f"Pages from {origin!r:.100} may not use this server. Start it with --cors-origin or --api-key.",
                status=403,
                code="origin_not_allowed",
            )

    def _check_host(self, host: str) -> None:
        """Refuses DNS rebinding, in which a site's name resolves to this machine and only `Host` gives it away."""
        named = self._allowed_hosts | {_hostname(origin.partition("://")[2] or origin) for origin in self.cors_origins}
        if not (_LOCAL_HOST.fullmatch(_hostname(host)) or named & {_hostname(host), "*"}):
            raise ApiError(
                f"This server does not answer under the name {host!r:.100}. Use its address, "
                "or start it with --allowed-host or --api-key.",
                status=403,
                code="host_not_allowed",
            )


def _hostname(host: str) -> str:
    return re.sub(r":\d+$", "", host).strip("[]").lower()


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.removeprefix("::ffff:"))
    except ValueError:
        return host == "localhost"
    return address.is_loopback
