"""Decides who may use the model."""

import hmac
import ipaddress
import re
from collections.abc import Sequence

from starlette.requests import Request

from forecheck import OptionError
from forecheck.server.errors import ApiError

# What no site can own: an address, a name without a dot, or one in a domain that is kept for local use.
_LOCAL_HOST = re.compile(r"[\d.]+|[\da-f.]*:[\da-f:.]*|[^.]*|.*\.(localhost|local|internal|home\.arpa)")


class Guard:
    def __init__(self, api_key: str | None, origins: Sequence[str]) -> None:
        if api_key is not None and not re.fullmatch("[!-~]+", api_key):
            raise OptionError("The API key must be printable ASCII without spaces, and not empty.")
        for origin in origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*A-Z]+", origin):
                raise OptionError(f"A CORS origin is * or looks like https://example.com:8080, not {origin!r}.")
        self._key = api_key
        self._origins = origins

    async def __call__(self, request: Request) -> None:
        await self.under_any_host(request)
        if self._key is None and request.method in ("GET", "HEAD"):
            self._check_host(request.headers.get("host", ""))

    async def under_any_host(self, request: Request) -> None:
        """For the routes that keyless proxies read under their own names."""
        if self._key is None:
            self._check_origin(request)
            return
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        offered = [bearer.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
        if not any(hmac.compare_digest(key.encode(), self._key.encode()) for key in offered):
            raise ApiError(
                "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.",
                status=401,
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )

    def _check_origin(self, request: Request) -> None:
        """CORS only hides a reply: any web page can still post to loopback, so its request must be refused.

        A page can also point its own name at loopback, and pass as ours. So there, only our usual names count.
        """
        origin = request.headers.get("origin", "")
        scheme, _, host = origin.partition("://")
        # Editors and browser extensions have schemes of their own, which no page can claim.
        if scheme not in ("http", "https", "null") or origin in self._origins or "*" in self._origins:
            return
        address, _ = request.scope.get("server") or ("", 0)
        name = _name(host)
        is_rebound = is_loopback(address) and not (is_loopback(name) or name == "0.0.0.0")
        if is_rebound or host != request.headers.get("host"):
            raise ApiError(
                f"Pages from {origin!r:.100} may not use this server. Start it with --cors-origin or --api-key.",
                status=403,
                code="origin_not_allowed",
            )

    def _check_host(self, host: str) -> None:
        """A page that has pointed its own name at this machine sends a GET with no origin, and only the name tells."""
        named = {_name(origin.partition("://")[2] or origin) for origin in self._origins}
        if not (_LOCAL_HOST.fullmatch(_name(host)) or named & {_name(host), "*"}):
            raise ApiError(
                f"This route does not answer under the name {host!r:.100}. Use the server's address, "
                "or start it with --cors-origin or --api-key.",
                status=403,
                code="host_not_allowed",
            )


def _name(host: str) -> str:
    return re.sub(r":\d+$", "", host).strip("[]").lower()


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.removeprefix("::ffff:"))
    except ValueError:
        return host == "localhost"
    return address.is_loopback
