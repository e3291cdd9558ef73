"""Keeps answers in memory, so that a client can go on from one by its id."""

from __future__ import annotations

import threading

from cachetools import LRUCache

HOME = "llamaloom.home"
"""A key of the ASGI scope: what the ids made by this one of several servers start with."""

# What a key, an entry and their places in the table take.
_OVERHEAD = 400


class Store:
    """Drops the least recently used entries past `limit` bytes. Any thread may `get`.

    An entry is found only under the salt that it was put with.
    """

    def __init__(self, limit: int) -> None:
        # Each entry is its data and its size, which counts the salt too.
        self._entries: LRUCache[tuple[str, str], tuple[bytes, int]] = LRUCache(
            limit, getsizeof=lambda entry: entry[1]
        )
        self._lock = threading.Lock()

    @property
    def size(self) -> float:
        """The bytes that it holds."""
        return self._entries.currsize

    def put(self, salt: str, name: str, data: bytes) -> bool:
        """Keep `data` under a new name, unless it alone is past the limit."""
        if (size := len(salt) + len(data) + _OVERHEAD) > self._entries.maxsize:
            return False
        with self._lock:
            self._entries[salt, name] = data, size
        return True

    def get(self, salt: str, name: str) -> bytes | None:
        """What was put, if it is still there."""
        with self._lock:
            entry = self._entries.get((salt, name))
        return entry[0] if entry else None

    def remove(self, salt: str, name: str) -> bool:
        """Drop an entry, and say whether there was one."""
        with self._lock:
            return self._entries.pop((salt, name), None) is not None
