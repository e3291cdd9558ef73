"""Keeps answers in memory, so that a client can go on from one by its id."""

from __future__ import annotations

import threading
from collections import OrderedDict

HOME = "llamaloom.home"
"""A key of the ASGI scope: what the ids made by this one of several servers start with."""

# What a key, an entry and their places in the table take.
_OVERHEAD = 400


class Store:
    """Drops the least recently used entries past `limit` bytes. Any thread may `get`.

    An entry is found only under the salt that it was put with.
    """

    def __init__(self, limit: int) -> None:
        self.size = 0
        self._limit = limit
        self._entries: OrderedDict[tuple[str, str], bytes] = OrderedDict()
        self._lock = threading.RLock()

    def put(self, salt: str, name: str, data: bytes) -> bool:
        """Keep `data` under a new name, unless it alone is past the limit."""
        if (size := _size(salt, data)) > self._limit:
            return False
        with self._lock:
            while self.size + size > self._limit:
                self.remove(*next(iter(self._entries)))
            self._entries[salt, name] = data
            self.size += size
        return True

    def get(self, salt: str, name: str) -> bytes | None:
        """What was put, if it is still there."""
        with self._lock:
            if (data := self._entries.get((salt, name))) is not None:
                self._entries.move_to_end((salt, name))
        return data

    def remove(self, salt: str, name: str) -> bool:
        """Drop an entry, and say whether there was one."""
        with self._lock:
            if (data := self._entries.pop((salt, name), None)) is not None:
                self.size -= _size(salt, data)
        return data is not None


def _size(salt: str, data: bytes) -> int:
    return len(salt) + len(data) + _OVERHEAD
