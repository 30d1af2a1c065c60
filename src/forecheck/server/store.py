"""Keeps responses and their items, for later requests to name."""

import threading
from collections import OrderedDict
from typing import Any

from pydantic_core import from_json, to_json

_ENTRY_BYTES = 256  # of Python's own, for each


class Store:
    """It is only in memory, and forgets what was used least recently. Any thread may use it."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._entries: OrderedDict[str, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def put(self, key: str, value: object) -> None:
        """The key must be new."""
        encoded = to_json(value, inf_nan_mode="null")
        with self._lock:
            self._entries[key] = encoded
            self._room -= len(encoded) + _ENTRY_BYTES
            while self._room < 0:
                self._room += len(self._entries.popitem(last=False)[1]) + _ENTRY_BYTES

    def get(self, key: str) -> Any:
        """None, if there is no such entry."""
        with self._lock:
            if (encoded := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
        return from_json(encoded, cache_strings=False)

    def size_of(self, key: str) -> int:
        return len(self._entries.get(key, b""))

    def remove(self, key: str) -> None:
        with self._lock:
            if (encoded := self._entries.pop(key, None)) is not None:
                self._room += len(encoded) + _ENTRY_BYTES
