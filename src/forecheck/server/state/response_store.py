"""Stores the Responses API's responses and items, so that later requests can refer to them by id."""

import threading
from contextlib import suppress
from typing import Any

from cachetools import LRUCache
from pydantic_core import from_json, to_json

_ENTRY_BYTES = 256  # Python's overhead for each entry


class ResponseStore:
    """A thread-safe LRU cache of JSON values in memory, with a capacity in bytes."""

    def __init__(self, capacity: int) -> None:
        self._entries: LRUCache[str, bytes] = LRUCache(capacity, lambda encoded: len(encoded) + _ENTRY_BYTES)
        self._lock = threading.Lock()

    def put(self, key: str, value: object) -> None:
        """A value that is larger than the whole store is not kept."""
        encoded = to_json(value, inf_nan_mode="null")
        with self._lock, suppress(ValueError):
            self._entries[key] = encoded

    def get(self, key: str) -> Any:
        """The stored value, or None if there is none."""
        return from_json(self._encoded(key) or b"null", cache_strings=False)

    def size_of(self, key: str) -> int:
        return len(self._encoded(key))

    def remove(self, key: str) -> None:
        with self._lock:
            self._entries.pop(key, None)

    def _encoded(self, key: str) -> bytes:
        with self._lock:
            return self._entries.get(key, b"")
