"""The state that is private to an API key: its stored responses and its prefix cache."""

import hashlib

from forecheck.server import limits
from forecheck.server.errors import ApiError
from forecheck.server.state.response_store import ResponseStore


class Client:
    """Everyone who sends one API key, or everyone who calls a server that has none."""

    def __init__(self, api_key: str | None) -> None:
        self._api_key = api_key
        self.store = ResponseStore(limits.STORE_BYTES)

    def cache_salt(self, requested: object) -> str:
        """The engine's `cache_salt`. The API key is hashed in, so no `requested` salt reaches another key's cache."""
        if requested is not None and not (isinstance(requested, str) and requested):
            raise ApiError("cache_salt must be a string that is not empty.", "cache_salt", code="invalid_value")
        return hashlib.sha256(ascii((self._api_key, requested)).encode()).hexdigest()
