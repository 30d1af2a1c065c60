"""What the server keeps apart for each API key."""

import hashlib

from forecheck.server import limits
from forecheck.server.errors import ApiError
from forecheck.server.store import Store


class Client:
    """Everyone who sends one API key, or everyone who calls a server that has none."""

    def __init__(self, api_key: str | None) -> None:
        self._api_key = api_key
        self.store = Store(limits.STORE_BYTES)

    def cache_salt(self, requested: object) -> str:
        """The engine's `cache_salt` for a request with this one. No choice of it reaches another key's cache."""
        if requested is not None and not (isinstance(requested, str) and requested):
            raise ApiError("cache_salt must be a string that is not empty.", "cache_salt", code="invalid_value")
        return hashlib.sha256(ascii((self._api_key, requested)).encode()).hexdigest()
